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
    (tmp_path / "out/torchferry.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(ValueError, match="Upgrade"):
        ferry.load_predictions(tmp_path / "out")


@pytest.mark.parametrize("ids", [[None, "b", "c"], ["a", "b", None], [2**60 + 1, None, 3]])
def test_ids_with_nulls_are_stored(tmp_path, ids):
    data = (x[:3], pa.array(ids))
    assert predict(Failing(), data, has_label=True, batch_size=1, out=tmp_path / "out")[1] == ids


@pytest.mark.parametrize(
    ("rows", "kind", "version"),
    [
        (["a", "b"], "text", 1),
        ([{"output": 1, "b": []}, {"output": 2, "b": [0.5]}], "records", 1),
        (["a", None], "values", 2),
        ([{"a": 1}, {"a": 0.5}], "values", 2),
    ],
)
@pytest.mark.parametrize("size", [1, 2])
def test_a_result_has_the_lowest_version_that_holds_it(tmp_path, rows, kind, version, size):
    predict(lambda v: [rows[i] for i in v], np.arange(2), batch_size=size, out=tmp_path / "out")
    manifest = json.loads((tmp_path / "out/torchferry.json").read_text())
    assert (manifest["tree"]["kind"], manifest["version"]) == (kind, version)
    assert (tmp_path / "out/output.values.npy").exists()
