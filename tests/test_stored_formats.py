"""What the second release stored opens whole, and its unfinished work goes on."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sample_jobs as jobs
import torch
from stored_results import VALUES, check_everything

import torchferry as ferry
from torchferry._cli import main

CHECKED_ROWS = 10  # At most, by the probes.
LENGTHS = [len(text) for text in jobs.TEXTS]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "samples/second-release", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def resumed(name, rows_left=8):
    model, result = jobs.UNFINISHED[name]()
    assert rows_left <= model.seen <= rows_left + CHECKED_ROWS
    assert not Path(f"{name}.partial").exists()
    return result


def test_finished_results_and_array_files():
    check_everything(ferry.load_predictions("result"))
    values = ferry.load_predictions("result-of-values")
    assert (values[1.5].tolist(), values["1.5"]) == (list(range(12)), VALUES)
    np.testing.assert_array_equal(ferry.io.load_array("array.h5"), jobs.X)


def test_unfinished_arrays():
    np.testing.assert_array_equal(resumed("module.npy"), 2 * np.arange(40).reshape(20, 2))
    np.testing.assert_array_equal(resumed("stream.npy"), 2 * np.arange(20))
    check_everything(resumed("tree"))


@pytest.mark.parametrize("name", ["from-csv.csv", "from-parquet.jsonl"])
def test_unfinished_table_of_files(name):
    wanted = {"id": [f"{number:03}" for number in range(20)], "length": LENGTHS}
    assert resumed(name).to_arrow().to_pydict() == wanted


def test_unfinished_table_with_a_failed_row():
    with pytest.warns(RuntimeWarning, match="1 of 20 rows failed"):
        table = resumed("frame.parquet", rows_left=4).to_arrow()
    assert table["id"].to_pylist() == list(range(20))
    assert table["length"].to_pylist() == [*LENGTHS[:2], None, *LENGTHS[3:]]


def test_unfinished_table_of_photos():
    table = resumed("photos.parquet").to_arrow()
    assert table["output"].to_pylist() == [4 * number for number in range(20)]
    assert table["path"].to_pylist() == [f"photos/{number:02}.png" for number in range(20)]


def test_unfinished_table_of_other_data_is_refused():
    Path("texts.csv").write_text(Path("texts.csv").read_text().replace("word 5", "ward 5"))
    with pytest.raises(ValueError, match="differ"):
        jobs.UNFINISHED["from-csv.csv"]()
    assert Path("from-csv.csv.partial").exists()


def test_unfinished_task_of_the_command(capsys):
    from transformers import pipeline

    assert main(jobs.COMMAND) == 0
    assert "12 reused" in capsys.readouterr().err
    wanted = pd.DataFrame(pipeline("text-classification", "./classifier")(jobs.TEXTS))
    pd.testing.assert_frame_equal(pd.read_csv("task.csv")[["label", "score"]], wanted, atol=1e-5)


def test_checkpoint_resumes_to_the_weights_of_the_release():
    (model, state), whole = jobs.train("checkpoints"), torch.load("whole.pt")
    torch.testing.assert_close(model.state_dict(), whole["weights"])  # Machines round apart.
    assert state.history == [pytest.approx(row) for row in whole["history"]]


def test_seeded_run_gives_the_weights_of_the_release():
    model, _ = jobs.train("fresh")
    torch.testing.assert_close(model.state_dict(), torch.load("whole.pt")["weights"])


def test_trainable_only_checkpoint_resumes():
    steps = []

    class Counting:
        def on_batch_end(self, state):
            steps.append(state.steps_done)

    model, _ = jobs.train("trainable-only", trainable_only=True, extra=[Counting()])
    wanted, _ = jobs.train("fresh", trainable_only=True)
    assert steps == list(range(8, 16))
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())
