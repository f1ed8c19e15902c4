"""Running the command again: after it has finished, failed, been interrupted or been killed."""

import random
import re
import shutil
import time
from pathlib import Path

import jobs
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


def test_a_finished_output_is_kept_without_loading_the_model(predict):
    Path("out.csv").write_text("old")
    assert "is kept. Pass --overwrite" in predict("absent.py:net in.csv out.csv")
    assert written() == ["old"]
    predict(f"{FRAGILE} --overwrite")
    assert written() == EXPECTED


def test_an_interrupted_run_resumes(predict):
    assert interrupt(predict) == "Interrupted. Run it again to resume.\n"
    assert "40 rows (10 in this run)" in predict(FRAGILE)
    assert written() == EXPECTED


def test_overwrite_starts_afresh(predict):
    interrupt(predict)
    assert "40 rows, 0 errors" in predict(f"{FRAGILE} --overwrite")


def test_an_unfinished_overwrite_keeps_the_old_output_and_resumes(predict):
    Path("out.csv").write_text("old")
    assert "without --overwrite" in interrupt(predict, "--overwrite")
    assert written() == ["old"]
    assert "10 in this run" in predict(FRAGILE)
    assert written() == EXPECTED


def test_other_data_is_not_resumed(predict):
    interrupt(predict)
    Path("long.csv").write_text("x\n5\n")
    assert "pass --overwrite to start again" in predict(FRAGILE, 1)


def test_a_run_that_finished_no_row_does_not_block_its_correction(predict):
    predict("models.py:net in.csv out.csv --inputs id x", 1)
    assert "3 rows, 0 errors" in predict("models.py:net in.csv out.csv --inputs x y")


@pytest.mark.parametrize("also_gone", [[], ["run.json"]])
def test_a_kill_after_the_last_rename_is_cleaned_up(predict, also_gone):
    interrupt(predict)
    shutil.move("out.csv.partial/result/table", "out.csv")
    for name in also_gone:
        Path("out.csv.partial", name).unlink()
    assert "is kept" in predict(FRAGILE)
    assert not Path("out.csv.partial").exists()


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
def test_kills_do_not_change_the_output(predict, make, suffix):
    command, draw = make(330) + " --batch-size 8", random.Random(0)
    arguments = ["predict", *command.format(f"killed{suffix}").split()]

    def journals():
        return {p for p in Path().glob("killed*/scratch/*.journal") if p.stat().st_size}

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
    assert int(re.search(r"(\d+) in this run", said)[1]) < 300
    predict(command.format(f"whole{suffix}"))
    killed, whole = (ferry.read.table(name + suffix).to_arrow() for name in ("killed", "whole"))
    assert killed.equals(whole) and 0 < len(whole["error"].drop_null()) < 33
