"""A table on disk: resume, its refusals, and what is left after an error."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import finish, limit_file_size
from PIL import Image
from torch import nn

import torchferry as ferry

pytestmark = pytest.mark.filterwarnings("ignore:.*rows failed:RuntimeWarning")

SAMPLES = Path(__file__).parents[1] / "samples"


class Scaled(nn.Module):
    """It is interrupted at the number `stop`, and fails on multiples of `bad`."""

    def __init__(self, scale=2.0, stop=None, bad=None):
        super().__init__()
        self.scale, self.bad = nn.Parameter(torch.tensor(scale)), bad
        self.watch = threading.Event()  # Which is no part of a job.
        self.watch.stop, self.watch.seen = stop, set()

    @property
    def seen(self):
        return self.watch.seen

    def forward(self, n):
        if self.watch.stop in n.tolist():
            raise KeyboardInterrupt
        if self.bad and (n % self.bad == self.bad - 1).any():
            raise ValueError("bad")
        self.seen.update(n.tolist())
        return self.scale * n


def numbers(rows=40):
    return pa.table({"id": [f"r{row}" for row in range(rows)], "n": np.arange(rows)})


def run(model, data, out, **options):
    options = {"inputs": "n", "resume": True, "batch_size": 4, **options}
    return ferry.predict_table(model, data, out=out, **options).to_arrow()


def interrupt(data, out, stop=21, bad=None, **options):
    with pytest.raises(KeyboardInterrupt):
        run(Scaled(stop=stop, bad=bad), data, out, **options)
    assert not out.exists()


def stored(table, path):
    if path.suffix == ".csv":
        pa.csv.write_csv(table, path)
    else:
        pq.write_table(table, path, row_group_size=7)
    return ferry.read.table(path)


@given(
    stops=st.lists(st.integers(2, 39), min_size=1, max_size=3, unique=True).map(sorted),
    bad=st.sampled_from([None, 3, 11]),
    source=st.sampled_from([None, "in.csv", "in.parquet"]),
    batch_size=st.integers(1, 9),
)
@pytest.mark.slow
def test_a_resumed_run_equals_the_unbroken_one(tmp_path_factory, stops, bad, source, batch_size):
    folder, options = tmp_path_factory.mktemp("law"), {"max_errors": 20, "batch_size": batch_size}
    data = stored(numbers(), folder / source) if source else numbers()
    for stop in stops:
        interrupt(data, folder / "out.parquet", stop, bad, **options)
    model = Scaled(bad=bad)
    resumed = run(model, data, folder / "out.parquet", **options)
    assert resumed == run(Scaled(bad=bad), data, folder / "whole.parquet", **options)
    assert len(model.seen & set(range(stops[-1] - batch_size))) <= 2 + 2 * len(stops) + 2
    assert not (folder / "out.parquet.partial").exists()


def test_the_limit_holds_over_resumes_and_loses_no_finished_row(tmp_path):
    out = tmp_path / "out.jsonl"
    interrupt(numbers(), out, bad=10, max_errors=3)
    with pytest.raises(ValueError, match="bad"):
        run(Scaled(bad=10), numbers(), out, max_errors=3)
    model = Scaled(bad=10)
    assert run(model, numbers(), out, max_errors=4)["output"].null_count == 4
    assert len(model.seen) <= 6  # Two of each run show that the model is the same.


def test_a_repaired_file_is_tried_again(tmp_path):
    def mean(pixels):
        return pixels.float().mean((1, 2, 3))

    for shade in range(6):
        Image.new("L", (4, 4), shade).save(tmp_path / f"{shade}.png")
    good = (tmp_path / "4.png").read_bytes()
    (tmp_path / "4.png").write_bytes(good[:20])
    options = {"out": tmp_path / "out.csv", "resume": True, "batch_size": 2}
    with pytest.raises((OSError, ValueError), match=r"4\.png"):
        ferry.predict_table(mean, ferry.read.images(tmp_path), **options)
    (tmp_path / "4.png").write_bytes(good)
    result = ferry.predict_table(mean, ferry.read.images(tmp_path), **options)
    assert result.to_arrow()["output"].to_pylist() == list(range(6))


def test_an_edit_in_the_middle_of_a_csv_is_followed(tmp_path):
    path, out = tmp_path / "in.csv", tmp_path / "out.csv"
    interrupt(stored(numbers(20_000), path), out, stop=15_000, batch_size=1000)
    path.write_text(path.read_text().replace('"r10001",10001', '"R10001",-7'))
    model = Scaled()
    result = run(model, ferry.read.table(path), out, batch_size=1000)
    assert result.slice(10_001, 1).to_pylist() == [{"id": "R10001", "output": -14}]
    assert len(model.seen) <= 5001 + 4


def test_what_a_kill_tore_off_the_log_is_computed_again(tmp_path):
    out = tmp_path / "out.parquet"
    interrupt(numbers(), out)
    [log] = tmp_path.glob("*.partial/parts/*")
    log.write_bytes(log.read_bytes()[:-9])
    assert run(Scaled(), numbers(), out)["output"].to_pylist() == list(range(0, 80, 2))


def test_unfinished_work_is_private(tmp_path):
    interrupt(numbers(), tmp_path / "out.csv")
    assert (tmp_path / "out.csv.partial").stat().st_mode & 0o777 == 0o700


def test_an_earlier_result_stays_until_the_new_one_is_whole(tmp_path):
    out = tmp_path / "out.csv"
    out.write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        run(Scaled(stop=21), numbers(), out)
    assert out.read_text() == "earlier"


def test_the_input_is_not_overwritten(tmp_path):
    data = stored(numbers(), tmp_path / "in.parquet")
    with pytest.raises(ValueError, match="one of the input's files"):
        run(Scaled(), data, tmp_path / "." / "in.parquet")


def fill_the_disk(out):
    limit_file_size(3000)
    with pytest.raises(OSError, match="too large"):
        run(Scaled(), numbers(1000), out, max_errors=1000)


@pytest.mark.slow
def test_a_full_disk_raises_and_the_run_can_be_finished(tmp_path):
    assert finish(fill_the_disk, tmp_path / "out.csv") == 0
    result = run(Scaled(), numbers(1000), tmp_path / "out.csv")
    assert result["output"].to_pylist() == list(range(0, 2000, 2))


@pytest.mark.parametrize("index", [None, "named"])
def test_a_stored_unfinished_table_is_finished(tmp_path, index):
    frame = numbers().to_pandas().rename_axis(index)
    shutil.copytree(SAMPLES / "unfinished-table-v1.parquet.partial", tmp_path / "a.parquet.partial")
    model = Scaled(bad=10)
    result = run(model, frame, tmp_path / "a.parquet", max_errors=4)
    assert result["output"].to_pylist() == [None if n % 10 == 9 else 2 * n for n in range(40)]
    assert 10 not in model.seen
