import shutil
from pathlib import Path

import numpy as np
import pytest
from stored_results import PROBED, ROWS, VALUES, Failing, any_values, check_everything, everything

import torchferry as ferry
from torchferry import Ragged, predict


def test_stored_samples_of_version_1_open():
    samples = Path(__file__).parents[1] / "samples"
    check_everything(ferry.load_predictions(samples / "result-v1"))


@pytest.mark.parametrize("name", ["unfinished-v1", "unfinished-v1-witness"])
def test_an_unfinished_result_of_version_1_resumes(tmp_path, name):
    shutil.copytree(Path(__file__).parents[1] / f"samples/{name}.partial", tmp_path / "out.partial")
    model, rows = Failing(fn=everything), Ragged(ROWS)
    check_everything(
        predict(model, (rows, rows.mask()), out=tmp_path / "out", resume=True, batch_size=4)
    )
    assert model.seen <= 8 + 2 * PROBED


def test_samples_of_version_2_open_and_resume(tmp_path):
    samples, model = Path(__file__).parents[1] / "samples", Failing(fn=any_values)
    shutil.copytree(samples / "unfinished-v2.partial", tmp_path / "out.partial")
    resumed = predict(model, np.arange(12), out=tmp_path / "out", resume=True, batch_size=4)
    assert model.seen == 4 + PROBED
    for result in (resumed, ferry.load_predictions(samples / "result-v2")):
        assert (result[1.5].tolist(), result["1.5"]) == (list(range(12)), VALUES)
