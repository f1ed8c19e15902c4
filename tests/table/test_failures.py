"""Rows that fail: each gets its own message, and the others their right results."""

import errno
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import torchferry as ferry

pytestmark = pytest.mark.filterwarnings("ignore:.*rows failed:RuntimeWarning")


def doubled(numbers):
    if (numbers < 0).any():
        raise ArithmeticError(f"{numbers[numbers < 0][0].item()} is negative")
    return 2 * numbers


def lengths(texts):
    if any("!" in text for text in texts):
        raise LookupError("too loud")
    return torch.tensor([len(text) for text in texts])


@given(
    texts=st.lists(st.sampled_from([None, "!", "a!b", "c!", "x", "yy", "zzzz"]), max_size=14),
    batch_size=st.sampled_from([None, 1, 2, 3, 5]),
    threads=st.sampled_from([1, 2]),
    row_group=st.sampled_from([None, 2, 5]),
    out=st.sampled_from([None, "out.parquet", "out.jsonl", "out.csv"]),
)
def test_the_table_is_that_of_a_loop_over_single_rows(
    tmp_path_factory, texts, batch_size, threads, row_group, out
):
    def model(n):
        if (n == 1).any():
            raise ZeroDivisionError("too short")
        return 10 * n

    def alone(text):
        if text is None:
            return None, "ValueError: The text in 'text' is missing."
        try:
            return model(lengths([text])).item(), None
        except (LookupError, ZeroDivisionError) as error:
            return None, f"{type(error).__name__}: {error}"

    texts, folder = [*texts, "fine"], tmp_path_factory.mktemp("law")
    ids = [f"{row:03}" for row in range(len(texts))]
    data = pa.table({"id": ids, "text": texts})
    if row_group:
        pq.write_table(data, folder / "in.parquet", row_group)
        data = ferry.read.table(folder / "in.parquet")
    options = {"batch_size": batch_size, "threads": threads, "out": out and folder / out}
    result = ferry.predict_table(
        model, data, inputs="text", prepare=lengths, max_errors=len(texts), **options
    )
    outputs, errors = map(list, zip(*map(alone, texts), strict=True))
    table = result.to_arrow() if out else result
    assert table.to_pydict() == {"id": ids, "output": outputs, "error": errors}


def test_one_warning_gives_the_count_and_the_first():
    with pytest.warns(RuntimeWarning, match="2 of 4 rows failed.*row 1: Arith") as seen:
        ferry.predict_table(doubled, np.array([1, -1, 2, -2]), max_errors=2)
    assert [warning.filename for warning in seen] == [__file__]


def test_the_error_column_is_there_whenever_errors_are_allowed():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = ferry.predict_table(doubled, np.array([1, 2]), max_errors=0.5)
    assert result.to_pydict() == {"output": [2, 4], "error": [None, None]}


@pytest.mark.parametrize(("enough", "too_few"), [(29, 28), (0.29, 0.28), (29, 0)])
@pytest.mark.parametrize("wrap", [np.asarray, lambda x: iter([x[:50], x[50:]])])
def test_beyond_the_limit_the_first_error_is_raised(enough, too_few, wrap):
    numbers = np.concatenate([[1], -np.arange(1, 30), np.ones(70, int)])
    result = ferry.predict_table(doubled, wrap(numbers), max_errors=enough)
    assert result["output"].null_count == 29
    with pytest.raises(ArithmeticError, match=r"^-1 is negative"):
        ferry.predict_table(doubled, wrap(numbers), max_errors=too_few)


def test_a_job_in_which_nothing_works_stops_early():
    seen = set()

    def broken(numbers):
        seen.update(numbers.tolist())
        raise KeyError("weights")

    with pytest.raises(KeyError, match="weights") as caught:
        ferry.predict_table(broken, np.arange(100_000), max_errors=0.5, batch_size=100)
    assert "The first 1,000 rows" in caught.value.__notes__[-1]
    assert 1000 <= len(seen) <= 1002  # A probe tries two more.


def test_much_missing_text_is_not_a_job_in_which_nothing_works():
    result = ferry.predict_table(lengths, [None] * 3000 + ["ab"], max_errors=3000)
    assert result["output"].drop_null().to_pylist() == [2]


@pytest.mark.parametrize(
    "texts",
    [
        ["ab", None, "c"],
        ["ab", float("nan"), "c"],
        pd.Series(["ab", None, "c"]),
        pd.Series(["ab", None, "c"], dtype=object),
        pl.Series(["ab", None, "c"]),
        pa.array(["ab", None, "c"]),
    ],
)
def test_missing_text_is_a_rows_error(texts):
    result = pa.table(ferry.predict_table(lengths, texts, max_errors=1))
    assert result["output"].to_pylist() == [2, None, 1]
    with pytest.raises(ValueError, match=r"text in 'data' is missing") as caught:
        ferry.predict_table(lengths, texts)
    assert "row 1" in caught.value.__notes__[-1]


def test_pandas_keeps_large_integers_beside_a_failed_row():
    frame = pd.DataFrame({"n": [2**60 + 1, -1]})
    result = ferry.predict_table(doubled, frame, inputs="n", max_errors=1)
    assert result["output"].iloc[0] == 2**61 + 2 and pd.isna(result["output"].iloc[1])


@pytest.mark.parametrize(
    "error",
    [
        KeyboardInterrupt(),
        OSError(errno.ENOSPC, "No space left on device"),
        torch.AcceleratorError("an illegal memory access was encountered"),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"),
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_some_errors_are_never_a_rows(error, threads):
    def model(numbers):
        if (numbers == 7).any():
            raise error
        return numbers

    with pytest.raises(type(error)):
        ferry.predict_table(model, np.arange(9), max_errors=9, batch_size=2, threads=threads)


def test_a_row_that_alone_runs_out_of_memory_fails_alone():
    def model(numbers):
        if (numbers == 3).any():
            raise torch.OutOfMemoryError("out of memory")
        return numbers

    result = ferry.predict_table(model, np.arange(6), max_errors=1, batch_size=4)
    assert result["output"].to_pylist() == [0, 1, 2, None, 4, 5]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("damaged", [0, 3])
def test_a_damaged_file_has_its_error_and_leaves_the_batch_size(tmp_path, workers, damaged):
    sizes = []

    def model(pixels):
        sizes.append(len(pixels))
        return pixels.float().mean((1, 2, 3))

    for shade in range(100):
        Image.new("L", (8, 8), shade).save(tmp_path / f"{shade:02}.png")
    (tmp_path / f"{damaged:02}.png").write_bytes(b"not an image")
    images = ferry.read.images(tmp_path, workers=workers)
    result = ferry.predict_table(model, images, max_errors=1).to_pydict()
    assert result["output"] == [None if shade == damaged else shade for shade in range(100)]
    assert f"{damaged:02}.png" in result["error"][damaged]
    assert max(sizes) == 50  # One batch of all was halved.


@pytest.mark.parametrize(
    "make", [pa.table, pl.DataFrame, lambda c: pd.DataFrame(c).convert_dtypes()]
)
@pytest.mark.parametrize("inputs", ["x", ["x"]])
@pytest.mark.parametrize("values", [[1, None, 2], [[1, 0], None, [1, 1]]])
def test_a_gap_that_cannot_be_nan_fails_its_row_alone(make, inputs, values):
    def model(x):
        return torch.arange(3)[x.reshape(len(x), -1).sum(1)]  # A float is no index.

    result = pa.table(ferry.predict_table(model, make({"x": values}), inputs=inputs, max_errors=1))
    assert result["output"].to_pylist() == [1, None, 2]
    assert result["error"][1].as_py() == "ValueError: The value in 'x' is missing."


def test_a_gap_among_floats_or_before_prepare_goes_on():
    table = pa.table({"n": [1, None], "x": [None, 2.0]})
    assert ferry.predict_table(lambda x: x.nansum(1), table)["output"].to_pylist() == [1, 2]
    options = {"inputs": ["n"], "keep": [], "prepare": lambda rows: rows["n"].fill_null(7)}
    assert ferry.predict_table(lambda n: n, table, **options)["output"].to_pylist() == [1, 7]


def test_a_model_that_fails_on_no_rows_raises_its_own_error():
    with pytest.raises(ZeroDivisionError):
        ferry.predict_table(lambda x: 1 / 0, np.zeros((0, 2)), max_errors=5)
