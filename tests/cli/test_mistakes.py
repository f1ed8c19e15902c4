"""A mistake gets one line, which the fixture checks, and a non-zero exit status."""

import os
from pathlib import Path

import pytest
from PIL import Image

from torchferry._cli import main

TWICE = "models.py:twice in.csv out.csv"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("models.py:twice in.csv", "required: OUTPUT"),
        (f"{TWICE} --input x", "unrecognized arguments"),
        (f"{TWICE} --max-errors 1.5", "a count, or a fraction"),
        (f"{TWICE} --types x=date", "COLUMN=str"),
        (f"{TWICE} --task embed --option truncation", "KEY=VALUE"),
        (f"{TWICE} --batch-size 0", "--batch-size: '0' is not"),
        (f"{TWICE} --decimal x", "--decimal: invalid choice"),
        (f"{TWICE} --overwrite --force-resume", "not allowed with"),
        (f"{TWICE} --option a=1", "is for a Hugging Face model"),
        (f"{TWICE} --task x --fields a=date", "NAME=str"),
    ],
)
def test_bad_usage(predict, arguments, message):
    assert message in predict(arguments, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("models.py:twice absent.csv out.csv", "No file or folder matches 'absent.csv'"),
        ("models.py:twice absent out.csv --size 8", "No file or folder matches 'absent'"),
        ("models.py:twice empty out.csv", "Found no table in 'empty'"),
        ("models.py:twice in.csv out.txt", "OUTPUT out.txt must end in"),
        ("models.py:twice in.csv ./in.csv --overwrite", "would be read as INPUT"),
        ("models.py:twice . in.csv --overwrite --inputs x", "would be read as INPUT"),
        (f"{TWICE} --inputs z", "no column 'z'. Its columns are ['id', 'x', 'y', 'text']"),
        (f"{TWICE} --inputs x --keep z", "no column 'z'"),
        ("models.py:net in.csv out.csv --inputs id x", "because one holds text"),
        (f"{TWICE} --inputs x --size 8", "--size does not apply"),
        (f"{TWICE} --read table --chunk 9", "--chunk does not apply"),
        (f"{TWICE} --inputs x --device gpu", "--device gpu is not a device"),
        (f"{TWICE} --task embed", "with --inputs"),
        ("./absent in.csv out.csv --task embed --inputs text", "no folder './absent'"),
        ("models.py in.csv out.csv", "file.py:name or module:name"),
        ("absent.py:net in.csv out.csv", "no file 'absent.py'"),
        ("absent:net in.csv out.csv", "No module named 'absent'"),
        ("models.py:absent in.csv out.csv", "defines no 'absent'"),
        ("models.py:number in.csv out.csv", "not a module, a function or a Predictor"),
        ("torch.nn:Linear in.csv out.csv", "Pass an instance"),
    ],
)
def test_a_mistake_writes_no_output(predict, arguments, message):
    Path("empty").mkdir()
    Path("long.csv").unlink()
    assert message in predict(arguments, 1)
    assert not Path("out.csv").exists()


@pytest.mark.parametrize(
    ("content", "fix"),
    [
        (b"id;x\na;1,5\nb;2,5\n", "pass --decimal ,"),
        (b"x\n1\n2\nthree\n", "pass --types x=str"),
        (b"x\n\xe9\n", "--encoding cp1252"),
        (b"x,twice,predicted_twice\n1,2,3\n", "out of --keep,"),
        (b"x,y\n1,2\n3,4\n5,6,7\n", "--separator, --skip-rows or --names."),
        (b'x,y\n1,"Good" film\n', "pass --no-quoted"),
    ],
)
def test_the_fix_is_a_flag(predict, content, fix):
    Path("in.csv").write_bytes(content)
    assert fix in predict(f"{TWICE} --inputs x", 1)


def test_an_error_in_the_model_offers_its_traceback(predict):
    Path("fail").touch()
    arguments = "models.py:fragile long.csv out.csv --inputs x"
    assert "ArithmeticError: Thirty is unlucky." in (said := predict(arguments, 1))
    assert "--traceback" in said
    with pytest.raises(ArithmeticError):
        main(["predict", *arguments.split(), "--traceback"])


def test_too_many_errors_name_the_flag(predict):
    Path("in.csv").write_text("id,text\n1,\n2,\n3,a\n")
    said = predict("models.py:slow_length in.csv out.csv --inputs text --max-errors 1", 1)
    assert "the limit is --max-errors 1. This is the error of row 0, counting from 0." in said


@pytest.mark.slow
def test_a_missing_library_is_named(python):
    Image.new("RGB", (4, 4)).save("a.png")
    Path("without.py").write_text(
        "import sys\n"
        "from torchferry._cli import main\n"
        "for module, arguments in [\n"
        "    ('pyarrow', 'models.py:twice in.csv out.csv'),\n"
        "    ('PIL.Image', 'models.py:shape a.png out.csv'),\n"
        "    ('sentence_transformers', '. in.csv out.csv --task embed --inputs text'),\n"
        "]:\n"
        "    sys.modules[module] = None\n"
        "    assert main(['predict', *arguments.split()]) == 1\n"
        "    del sys.modules[module]\n"
    )
    run = python("without.py")
    fixes = ["torchferry[tables]", "torchferry[images]", "torchferry[tasks]"]
    assert run.returncode == 0 and not os.path.exists("out.csv"), run.stderr
    for line, fix in zip(run.stderr.splitlines(), fixes, strict=True):
        assert fix in line
