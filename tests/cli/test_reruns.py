"""Running the command again: after it has finished, failed, been interrupted or been killed."""

import random
import re
import time
from pathlib import Path

import jobs
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import torchferry as ferry
from torchferry._cli import main

FRAGILE = "models.py:fragile long.csv out.csv --inputs x --batch-size 10"
EXPECTED = ["output", *(str(2 * x) for x in range(40))]


def written():
    return Path("out.csv").read_text().replace('"', "").splitlines()


def interrupt(predict, flag=""):
    Path("interrupt").touch()
    said = predict(f"{FRAGILE} {flag}", 130)
    Path("interrupt").unlink()
    return said


def test_only_what_changed_is_computed(predict):
    assert "Wrote out.csv: 40 rows (0 reused, 40 computed, 0 failed)" in predict(FRAGILE)
    assert "out.csv is up to date: 40 rows (40 reused, 0 computed, 0 failed)" in predict(FRAGILE)
    Path("long.csv").write_text(Path("long.csv").read_text().replace("\n7\n", "\n70\n71\n"))
    assert "41 rows (39 reused, 2 computed, 0 failed)" in predict(FRAGILE)
    assert written() == [*EXPECTED[:8], "140", "142", *EXPECTED[9:]]


@pytest.mark.parametrize("content", ["old", ""])
def test_an_output_that_is_not_ours_is_refused(predict, content):
    Path("out.csv").write_text(content)
    assert "not written by this command" in predict(FRAGILE, 1)
    assert Path("out.csv").read_text() == content and not Path("out.csv.partial").exists()
    predict(f"{FRAGILE} --overwrite")
    assert written() == EXPECTED
    Path("out.csv").write_text(Path("out.csv").read_text() + "3\n")
    assert "has been changed since. Pass --overwrite" in predict(FRAGILE, 1)


@pytest.mark.parametrize("is_finished", [False, True])
def test_another_model_is_refused_unless_forced(predict, is_finished):
    predict(FRAGILE) if is_finished else interrupt(predict)
    Path("models.py").write_text(
        Path("models.py").read_text().replace("return 2 * x", "return 30 * x")
    )
    said = predict(FRAGILE, 1)
    assert "the code of fragile" in said.replace("models.", "")
    assert "Pass --overwrite to start afresh, or --force-resume if the stored rows" in said
    predict(f"{FRAGILE} --force-resume")
    assert written()[30:32] == ["58", "60" if is_finished else "900"]
    assert "up to date" in predict(FRAGILE)


def test_an_input_of_another_name_must_hold_most_of_the_rows(predict):
    predict(FRAGILE)
    Path("other.csv").write_text("x\n1\n100\n")
    Path("tomorrow.csv").write_text(Path("long.csv").read_text() + "100\n")
    for _ in range(2):
        assert "another name" in predict(FRAGILE.replace("long", "other"), 1)
    assert written() == EXPECTED
    assert "40 reused, 1 computed" in predict(FRAGILE.replace("long", "tomorrow"))


def test_an_empty_result_has_no_rows_for_another_input_to_lose(predict):
    pq.write_table(pa.table({"x": pa.array([], pa.int64())}), "empty.parquet")
    predict(FRAGILE.replace("long.csv", "empty.parquet"))
    assert "40 computed" in predict(FRAGILE)


def try_out(arguments, capsys):
    assert main(["predict", *arguments.split(), "--limit", "5"]) == 0
    return capsys.readouterr().err


def test_a_trial_takes_the_place_of_a_deleted_output(predict, capsys):
    predict(FRAGILE)
    assert "Left out.csv as it is" in try_out(FRAGILE, capsys)
    Path("out.csv").unlink()
    try_out(FRAGILE, capsys)
    assert written() == EXPECTED[:6]
    assert "5 reused, 35 computed" in predict(FRAGILE)


def test_a_trial_never_blocks_the_job(predict, monkeypatch, capsys):
    Path("scaled.py").write_text("import os\nmodel = lambda x: x * int(os.environ['FACTOR'])")
    monkeypatch.setenv("FACTOR", "3")
    try_out("scaled.py:model long.csv out.csv --inputs x", capsys)
    monkeypatch.setenv("FACTOR", "2")
    assert "0 reused, 40 computed" in predict("scaled.py:model long.csv out.csv --inputs x")
    assert written() == EXPECTED


def test_an_interrupted_run_resumes(predict):
    assert interrupt(predict) == "Interrupted. Run it again to resume.\n"
    assert "30 reused, 10 computed" in predict(FRAGILE)
    assert written() == EXPECTED


def test_overwrite_starts_afresh(predict):
    interrupt(predict)
    assert "0 reused, 40 computed" in predict(f"{FRAGILE} --overwrite")


def test_an_unfinished_overwrite_keeps_the_old_output_and_resumes(predict):
    Path("out.csv").write_text("old")
    assert "without --overwrite" in interrupt(predict, "--overwrite")
    assert written() == ["old"]
    assert "30 reused, 10 computed" in predict(FRAGILE)
    assert written() == EXPECTED


def test_a_run_that_finished_no_row_does_not_block_its_correction(predict):
    predict("models.py:net in.csv out.csv --inputs id x", 1)
    assert "3 computed" in predict("models.py:net in.csv out.csv --inputs x y")


def damaged_photos(rows):
    Path("photos").mkdir()
    for row in range(rows):
        path = Path(f"photos/{row:04}.png")
        Image.new("RGB", (8, 8), (row % 256, row // 256, 0)).save(path)
        if row % 37 == 5:
            path.write_bytes(path.read_bytes()[:45])
    return "models.py:slow_brightness photos {} --max-errors 0.1"


def damaged_texts(rows):
    texts = [{0: "", 9: "poison"}.get(row % 37, "a" * (1 + row * 7 % 50)) for row in range(rows)]
    Path("in.csv").write_text("id,text\n" + "".join(f"{n:04},{t}\n" for n, t in enumerate(texts)))
    return "models.py:slow_length in.csv {} --inputs text --max-errors 0.1"


@pytest.mark.filterwarnings("default::RuntimeWarning")
@pytest.mark.parametrize(
    ("make", "suffix"), [(damaged_photos, ".csv"), (damaged_texts, ".parquet")]
)
@pytest.mark.slow
def test_kills_do_not_change_the_output(predict, make, suffix):
    command, draw = make(330) + " --batch-size 8", random.Random(0)
    arguments = ["predict", *command.format(f"killed{suffix}").split()]

    def journals():
        return {p for p in Path().glob("killed*/parts/*") if p.stat().st_size}

    Path("slow").touch()
    for kill in range(3):
        before, process = journals(), jobs.start(main, arguments)
        if kill == 1:  # So that at least one run leaves rows behind.
            jobs.wait_for(lambda: journals() - before, process)  # noqa: B023
        time.sleep(draw.uniform(0, 0.8))
        process.kill()
        process.join()
    Path("slow").unlink()
    said = predict(command.format(f"killed{suffix}"))
    assert int(re.search(r"(\d+) computed", said)[1]) < 300
    predict(command.format(f"whole{suffix}"))
    killed, whole = (ferry.read.table(name + suffix).to_arrow() for name in ("killed", "whole"))
    assert killed.equals(whole) and 0 < len(whole["error"].drop_null()) < 33
