"""What the command reads, what it gives the model, and what it writes."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import torchferry as ferry


def rows(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def column(name):
    return [row[name] for row in rows()]


@pytest.fixture
def photos():
    Path("photos/more").mkdir(parents=True)
    for name in ("a.png", "more/b.JPG"):
        Image.new("RGB", (16, 8)).save(f"photos/{name}")
    Path("photos/boxes.json").write_text("{}")


def test_help_imports_no_torch(python):
    run = python("-X importtime -m torchferry predict --help")
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert run.returncode == 0 and "MODEL INPUT OUTPUT" in run.stdout
    assert "torchferry._cli" in imported and not imported & {"torch", "numpy", "pyarrow"}


@pytest.mark.parametrize("model", ["models.py:twice", "models:twice", "models:twice.__call__"])
def test_one_input_is_that_column_and_the_others_are_kept(predict, model):
    said = predict(f"{model} in.csv out.jsonl --inputs x")
    assert re.fullmatch(
        r"Wrote out.jsonl: 3 rows \(0 reused, 3 computed, 0 failed\) in [\d.]+ s.\n", said
    )
    assert rows()[0] == {"id": "007", "y": "0.5", "text": "a b", "twice": 2}
    assert not Path("out.jsonl.partial").exists()


def test_a_model_file_imports_its_neighbours(predict):
    Path("code").mkdir()
    Path("code/factor_of_mine.py").write_text("FACTOR = 5")
    Path("code/mine.py").write_text("from factor_of_mine import FACTOR\nf = lambda x: FACTOR * x")
    predict("code/mine.py:f in.csv out.jsonl --inputs x --keep")
    assert rows() == [{"output": 5}, {"output": 10}, {"output": 15}]


def test_several_inputs_are_a_matrix(predict):
    predict("models.py:net in.csv out.jsonl --inputs x y --keep id")
    assert rows()[1] == {"id": "008", "output": [17.0]}


def test_without_inputs_all_columns_are_a_matrix(predict):
    Path("in.csv").write_text("x,y\n1,0.5\n")
    predict("models.py:net in.csv out.jsonl")
    assert rows() == [{"output": [6.0]}]


def test_several_inputs_with_text_are_separate_arguments(predict):
    predict("models.py:joined in.csv out.jsonl --inputs text --inputs x --types x=str")
    assert column("output") == ["a b+1", "c+2", "d a b+3"]


def test_the_options_of_a_table(predict):
    Path("in.csv").write_bytes("a:b\nsé:x\né:1,5\n".encode("cp1252"))
    options = "--separator : --decimal , --skip-rows 1 --encoding cp1252"
    predict(f"models.py:twice in.csv out.jsonl --inputs x {options}")
    assert rows() == [{"sé": "é", "twice": 3.0}]


@pytest.mark.parametrize(("flag", "size"), [("", 2), ("--batch-size 5", 5)])
def test_a_predictor_keeps_its_options_unless_a_flag_is_given(predict, flag, size):
    predict(f"models.py:batch long.csv out.jsonl --inputs x {flag}")
    assert max(Path().glob("size-*")).name == f"size-{size}"


@pytest.mark.parametrize(
    ("flag", "size"), [("", (8, 16)), ("--size 4", (4, 8)), ("--size 6 2", (6, 2))]
)
def test_images_are_read_and_the_other_files_counted(predict, photos, flag, size):
    Path("photos/README").touch()
    said = predict(f"models.py:shape photos out.jsonl {flag}")
    assert said.endswith(" Other files, not read: 1 .json, 1 other.\n")
    assert column("path") == ["photos/a.png", "photos/more/b.JPG"]
    assert set(zip(column("height"), column("width"), strict=True)) == {size}


def test_a_named_file_that_is_read_is_not_counted_as_left_out(predict, photos):
    Path("photos/a.png").rename("scan")
    assert "not read" not in predict("models.py:shape scan out.jsonl --read images")
    assert column("path") == ["scan"]


@pytest.mark.parametrize("flag", ["--inputs x", "--read table"])
def test_a_table_beside_images_needs_a_choice(predict, photos, flag):
    Path("photos/labels.csv").write_text("x\n4\n")
    assert "table and images. Pick one with --read" in predict("models.py:shape photos o.csv", 1)
    assert "1 .jpg, 1 .json, 1 .png" in predict(f"models.py:twice photos out.jsonl {flag}")
    assert column("twice") in ([8], [[8]])


def test_an_output_inside_the_input_is_no_input(predict):
    Path("in").mkdir()
    Path("in/a.csv").write_text("x\n4\n")
    for out in ("in/out.jsonl", "in/out.jsonl"):
        assert "Other files" not in predict(f"models.py:twice in {out} --inputs x")
        assert rows(out) == [{"twice": 8}]


def test_only_the_columns_in_use_need_agree(predict):
    Path("in").mkdir()
    Path("in/a.csv").write_text("id,x,note,note\n1,4,a,b\n")
    Path("in/b.csv").write_text("x,id\n5,2\n")
    predict("models.py:twice in out.jsonl --inputs x --keep id --types id=int")
    assert rows() == [{"id": 1, "twice": 8}, {"id": 2, "twice": 10}]


def test_lines_of_text_and_documents(predict):
    Path("notes").mkdir()
    Path("notes/a.txt").write_text('"One" fish.\nTwo, too.\n')
    predict("models.py:slow_length notes/a.txt out.jsonl --names text --inputs text")
    assert column("output") == [11, 9]
    predict("models.py:slow_length notes out.jsonl --overwrite")
    assert column("output") == [22]
    predict("models.py:slow_length notes out.jsonl --overwrite --chunk 12")
    row = {"path": "notes/a.txt", "page": None, "start": 12, "text": "Two, too.", "output": 9}
    assert rows()[1:] == [row]


@pytest.mark.parametrize("name", ["long.csv", "long.jsonl"])
def test_progress_has_a_total_for_text_files(capsys, name):
    Path("long.jsonl").write_text('{"x": 1}\n' * 40)
    ferry.predict_table(lambda x: x, ferry.read.table(name), inputs="x", progress=True)
    assert "/40" in capsys.readouterr().err


def test_images_beside_sound_need_a_choice(predict, photos):
    soundfile.write("photos/c.wav", np.zeros(800), 8000)
    assert "images and audio" in predict("models.py:samples photos out.jsonl", 1)
    predict("models.py:samples photos out.jsonl --sample-rate 4000 --workers 1")
    assert rows() == [{"path": "photos/c.wav", "output": 400}]
    predict("models.py:samples photos/*.wav out.jsonl --overwrite")
    assert column("output") == [1600]


@pytest.mark.filterwarnings("default::RuntimeWarning")
@pytest.mark.parametrize("limit", ["1", "0.5"])
def test_a_damaged_file_gets_an_error(predict, photos, limit):
    Path("photos/bad.png").write_text("no image")
    assert "Pass --max-errors" in predict("models.py:shape photos out.jsonl", 1)
    warning, last = predict(f"models.py:shape photos out.jsonl --max-errors {limit}").splitlines()
    assert warning.startswith("torchferry: warning: 1 of 3") and "2 computed, 1 failed" in last
    assert column("height") == [8, None, 8] and "bad.png" in column("error")[1]


@pytest.mark.slow
def test_two_ranks_write_one_table_and_one_line(python):
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    Path("ranked.py").write_text("import os\nf = lambda x: (x, x * 0 + int(os.environ['RANK']))")
    command = "-m torchferry predict ranked.py:f long.csv out.jsonl --inputs x --batch-size 4"
    run = python(f"{launch} {command}")
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("Wrote") == run.stderr.count("40 computed") == 1
    assert column("output_0") == list(range(40)) and set(column("output_1")) == {0, 1}
    assert not os.path.exists("out.jsonl.partial")
