import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from stored_results import Failing, interrupt, x

import torchferry as ferry
from torchferry import Ragged, predict


def test_a_torn_journal_costs_only_time(tmp_path):
    interrupt(Failing(18), x, tmp_path / "y.npy")
    (journal,) = tmp_path.rglob("*.journal")
    journal.write_bytes(journal.read_bytes().replace(b"12]", b"20]"))
    np.testing.assert_array_equal(predict(Failing(), x, out=tmp_path / "y.npy", resume=True), 2 * x)


def test_zero_rows_are_stored(tmp_path):
    result = predict(
        lambda v: (v, Ragged(v), [""] * len(v)), torch.ones(0, 3), out=tmp_path / "out"
    )
    assert (result[0].shape, len(result[1]), len(result[2])) == ((0, 3), 0, 0)


def test_a_newer_format_is_refused(tmp_path):
    predict(lambda v: (v, Ragged(v), [""] * len(v)), torch.ones(0, 3), out=tmp_path / "out")
    (tmp_path / "out/torchferry.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ValueError, match="Upgrade"):
        ferry.load_predictions(tmp_path / "out")


@pytest.mark.parametrize("ids", [[None, "b", "c"], ["a", "b", None], [2**60 + 1, None, 3]])
def test_ids_with_nulls_are_named_as_the_fault(tmp_path, ids):
    with pytest.raises(ValueError, match=r"data\[1\] has missing values"):
        predict(Failing(0), (x[:3], pa.array(ids)), has_label=True, out=tmp_path / "out")
    with pytest.raises(ValueError, match="output has missing values"):
        predict(lambda v: [None, "b"], iter([x[:2]]), out=tmp_path / "out")
