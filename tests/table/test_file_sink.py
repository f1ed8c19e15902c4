"""A table on disk: resume, its refusals, and what is left after an error."""

import shutil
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
        self.scale, self.stop, self.bad = nn.Parameter(torch.tensor(scale)), stop, bad
        self.seen = set()

    def forward(self, n):
        if self.stop in n.tolist():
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
def test_a_resumed_run_equals_the_unbroken_one(tmp_path_factory, stops, bad, source, batch_size):
    folder, options = tmp_path_factory.mktemp("law"), {"max_errors": 20, "batch_size": batch_size}
    data = stored(numbers(), folder / source) if source else numbers()
    for stop in stops:
        interrupt(data, folder / "out.parquet", stop, bad, **options)
    model = Scaled(bad=bad)
    resumed = run(model, data, folder / "out.parquet", **options)
    assert resumed == run(Scaled(bad=bad), data, folder / "whole.parquet", **options)
    assert not model.seen & set(range(2, stops[-1] - batch_size))
    assert not (folder / "out.parquet.partial").exists()


def test_the_limit_holds_over_resumes_and_loses_no_finished_row(tmp_path):
    out = tmp_path / "out.jsonl"
    interrupt(numbers(), out, bad=10, max_errors=3)
    with pytest.raises(ValueError, match="bad"):
        run(Scaled(bad=10), numbers(), out, max_errors=3)
    model = Scaled(bad=10)
    assert run(model, numbers(), out, max_errors=4)["output"].null_count == 4
    assert model.seen <= {0, 1}  # They show that the model is the same.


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


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model": Scaled(3.0)}, "weights differ"),
        ({"data": numbers(41)}, "it had 40 rows"),
        ({"data": numbers().take(np.arange(40)[::-1])}, "row 0 of the data differs"),
        ({"data": numbers().set_column(0, "id", [["x"] * 40])}, "the data, the columns"),
        (
            {"data": numbers().set_column(0, "id", [[f"r{n + (n == 13)}" for n in range(40)]])},
            "the data",
        ),
        ({"keep": []}, "the columns in use"),
    ],
)
def test_another_job_is_not_mixed_in(tmp_path, change, reason):
    out = tmp_path / "out.parquet"
    interrupt(numbers(), out)
    with pytest.raises(ValueError, match=f"cannot be resumed: .*{reason}"):
        run(**{"model": Scaled(), "data": numbers(), "out": out} | change)
    model = Scaled()
    assert run(model, numbers(), out)["output"].to_pylist() == list(range(0, 80, 2))
    assert 10 not in model.seen


def test_an_edit_in_the_middle_of_a_csv_is_noticed(tmp_path):
    path, out = tmp_path / "in.csv", tmp_path / "out.csv"
    interrupt(stored(numbers(20_000), path), out, stop=15_000, batch_size=1000)
    path.write_text(path.read_text().replace('"r10001"', '"R10001"'))
    with pytest.raises(ValueError, match="cannot be resumed: the data"):
        run(Scaled(), ferry.read.table(path), out)


def test_a_resume_does_not_read_the_row_groups_that_are_done(tmp_path):
    path, out = tmp_path / "in.parquet", tmp_path / "out.parquet"
    pq.write_table(numbers(50_000), path, row_group_size=10_000)
    interrupt(ferry.read.table(path), out, stop=45_000, batch_size=1000)
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(2).column(1).data_page_offset)
        file.write(b"\xff" * 64)
    with pytest.raises(ValueError, match="damaged"):
        ferry.read.table(path).to_arrow()
    result = run(Scaled(), ferry.read.table(path), out, batch_size=1000)
    assert result["output"].to_pylist() == list(range(0, 100_000, 2))


def test_what_a_kill_tore_off_the_log_is_left_out(tmp_path):
    out = tmp_path / "out.parquet"
    interrupt(numbers(), out)
    [log] = tmp_path.glob("*.partial/scratch/*.parts")
    whole = log.read_bytes()
    log.write_bytes(whole[:-9])
    with pytest.raises(OSError, match="cut short"):
        run(Scaled(), numbers(), out)
    log.write_bytes(whole + whole[:100])
    assert run(Scaled(), numbers(), out)["output"].to_pylist() == list(range(0, 80, 2))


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


def test_a_full_disk_raises_and_the_run_can_be_finished(tmp_path):
    assert finish(fill_the_disk, tmp_path / "out.csv") == 0
    result = run(Scaled(), numbers(1000), tmp_path / "out.csv")
    assert result["output"].to_pylist() == list(range(0, 2000, 2))


def test_a_stored_unfinished_table_is_finished(tmp_path):
    shutil.copytree(SAMPLES / "unfinished-table-v1.parquet.partial", tmp_path / "a.parquet.partial")
    model = Scaled(bad=10)
    result = run(model, numbers(), tmp_path / "a.parquet", max_errors=4)
    assert result["output"].to_pylist() == [None if n % 10 == 9 else 2 * n for n in range(40)]
    assert 10 not in model.seen


@pytest.mark.parametrize(
    ("other", "reason"),
    [(lambda n: n.float(), "other values"), (lambda n: {"p": 2.0 * n}, "other keys")],
)
def test_another_model_is_noticed_although_the_first_rows_fail(tmp_path, other, reason):
    def failing_at_first(model, stop=None):
        def call(n):
            if stop in n.tolist():
                raise KeyboardInterrupt
            return model(n) if n.min() > 2 else 1 / 0

        return call

    out = tmp_path / "out.parquet"
    with pytest.raises(KeyboardInterrupt):
        run(failing_at_first(lambda n: 2.0 * n, stop=21), numbers(), out, max_errors=3)
    with pytest.raises(ValueError, match=reason):
        run(failing_at_first(other), numbers(), out, max_errors=3)
