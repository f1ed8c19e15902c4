import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from fitting import fit
from torch import nn

import torchferry as ferry

FRAMES = {
    "pandas": pd.DataFrame,
    "nullable pandas": lambda data: pd.DataFrame(data).convert_dtypes(),
    "arrow pandas": lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "record batch": pa.record_batch,
}
nan = np.nan


@pytest.fixture(params=FRAMES)
def frame(request):
    return FRAMES[request.param]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"a": [1.5, 2.5], "b": [True, False]}, [[1.5, 1], [2.5, 0]]),
        ({"a": [1, None], "b": [True, None], "c": [None, 0.5]}, [[1, 1, nan], [nan, nan, 0.5]]),
        ({"a": [2**60 + 1, 2], "b": [True, False]}, [[2**60 + 1, 1], [2, 0]]),
        ({"a": [[1.0, 2.0], [3.0, None]], "b": [5, 6]}, [[1, 2, 5], [3, nan, 6]]),
    ],
)
def test_a_frame_is_one_matrix(frame, data, expected):
    expected = np.array(expected)
    np.testing.assert_array_equal(ferry.to_tensor(frame(data)).numpy(), expected, strict=True)
    batched = ferry.predict(lambda x: x, frame(data), batch_size=1)
    np.testing.assert_array_equal(batched, expected, strict=True)


@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        (["x", "y"], TypeError, "text"),
        ([datetime.datetime(2020, 1, 1)] * 2, TypeError, "Datetime"),
        ([[1], [2, 3]], ValueError, "Ragged"),
        ([[1], None], ValueError, "missing list"),
    ],
)
def test_errors_name_the_column(frame, column, error, message):
    with pytest.raises(error, match=rf"data\['x'\] has the column 'bad'.*{message}"):
        ferry.to_tensor({"x": frame({"good": [1, 2], "bad": column})})


def test_a_write_never_reaches_the_frame(frame):
    table = frame({"a": [1.5, 2.5]})
    ferry.to_tensor(table).add_(1)
    ferry.to_tensor(table["a"]).add_(1)
    assert ferry.to_tensor(table["a"]).tolist() == [1.5, 2.5]


def test_list_columns_as_ragged(frame):
    rows = [[1, 2], [], [3]]
    assert ferry.Ragged(frame({"a": rows})["a"]).tolist() == rows


def test_rows_are_by_position():
    assert ferry.to_tensor(pd.Series([10, 20, 30], index=[2, 0, 1])).tolist() == [10, 20, 30]
    assert ferry.to_tensor(pd.DataFrame([[1, 2]], columns=["a", "a"])).tolist() == [[1, 2]]
    assert ferry.to_tensor(pd.DataFrame(np.eye(2, dtype="f4"))).dtype == torch.float32
    assert ferry.to_tensor(pd.Index([4, 5])).tolist() == [4, 5]
    assert ferry.to_tensor(pa.array([[1, 2], [3, 4], [5, 6]])[1:]).tolist() == [[3, 4], [5, 6]]
    assert ferry.to_tensor(pl.Series(np.eye(2))).tolist() == [[1, 0], [0, 1]]
    assert ferry.to_tensor(pl.Series([decimal.Decimal("1.5")])).tolist() == [1.5]


def test_categories_become_codes():
    for series in (
        pd.Series(pd.Categorical(["b", "a"], ["a", "b"])),
        pl.Series(["b", "a"], dtype=pl.Enum(["a", "b"])),
    ):
        torch.testing.assert_close(ferry.to_tensor(series), torch.tensor([1, 0]))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"c": pd.Categorical(["a"]), "x": [0.5]}), r"'c'.*df\[numbers\], df\[categ"),
        (pd.DataFrame({"c": pd.Categorical(["a", None])}), "'c' with a missing category"),
        (pl.DataFrame({"c": pl.Series(["a"], dtype=pl.Categorical)}), r"'c'.*pl\.Enum"),
        (pa.table({"c": pa.array(["a"]).dictionary_encode()}), "'c'.*index_in"),
        (pl.LazyFrame({"c": [1]}), "collect"),
    ],
)
def test_categories_that_would_mislead(table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ferry.to_tensor(table)


def test_batches_must_have_the_same_columns_and_categories():
    table = pd.DataFrame({"a": [1.0], "b": [2.0]})
    one, other = (pd.Series(list(names), dtype="category") for names in ("xy", "yz"))
    for pieces in ([table, table[["b", "a"]]], [one, other]):
        with pytest.raises(ValueError, match="other columns or categories"):
            ferry.predict(abs, iter(pieces))


def test_valid_must_have_the_training_categories():
    one, other = (pd.Series(list(names), dtype="category") for names in ("xy", "yz"))
    model = torch.nn.Embedding(2, 2)
    options = {
        "loss": torch.nn.CrossEntropyLoss(),
        "optimizer": torch.optim.SGD(model.parameters()),
    }
    with pytest.raises(ValueError, match="than in the training data"):
        ferry.fit(model, (one, [0, 1]), valid=(other, [0, 1]), epochs=1, **options)


def test_nulls_cannot_become_integers():
    with pytest.raises(ValueError, match="missing values"):
        ferry.to_tensor(pd.Series([1, None], dtype="Int64"), dtype="int64")


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_large_integers_are_not_rounded_unasked(make):
    frame = make({"id": [2**53 + 1, 2], "x": [0.5, 1.0]})
    with pytest.raises(ValueError, match=r"data\['a'\] holds integers beyond"):
        ferry.to_tensor({"a": frame})
    assert ferry.to_tensor(frame, dtype="float64").tolist() == [[2.0**53, 0.5], [2, 1]]
    assert ferry.to_tensor(frame["id"]).tolist() == [2**53 + 1, 2]


@pytest.mark.parametrize(
    "run",
    [
        lambda data: ferry.predict(abs, data),
        lambda data: ferry.predict(abs, iter([data])),
        lambda data: ferry.predict(abs, data, prepare=lambda rows: rows),
        lambda data: ferry.predict_table(abs, data),
        lambda data: ferry.Predictor(abs)(data),
        lambda data: list(ferry.Batches(data)),
    ],
)
@pytest.mark.parametrize("ids", [[2**53 + 1, 2], [[1], [-(2**53) - 1]]])
def test_large_integers_beside_floats_are_no_input(frame, ids, run):
    with pytest.raises(ValueError, match="would be rounded"):
        run(frame({"id": ids, "x": [0.5, 1.0]}))
    run(frame({"id": [2**53, 2], "x": [0.5, 1e20]}))


def test_other_categories_in_valid_are_refused_under_prepare():
    train, valid = (
        pd.DataFrame({"c": pd.Categorical(c), "y": [0, 1]}) for c in (["a", "b"], ["b", "c"])
    )
    with pytest.raises(ValueError, match=r"data\['c'\] has other columns or categories"):
        fit(nn.Embedding(2, 2), train, valid=valid, prepare=ferry.prepare_batch("c", "y"))


def test_text_and_ids_in_predict(frame):
    table = frame({"text": ["ccc", "a", "bb", "dddd"], "id": [7, 8, 9, 10]})

    def lengths(texts):
        assert type(texts) is list
        return torch.tensor([len(text) for text in texts])

    result, ids = ferry.predict(lengths, (table["text"], table["id"]), has_label=True)
    assert (result.tolist(), ids.tolist()) == ([3, 1, 2, 4], [7, 8, 9, 10])
    pick = ferry.prepare_batch("text", "id")
    for data in (table, iter([table, table[:0]])):
        result, ids = ferry.predict(lengths, data, prepare=pick, has_label=True)
        assert (result.tolist(), ids.tolist()) == ([3, 1, 2, 4], [7, 8, 9, 10])
    with pytest.raises(ValueError, match="no text in row 1"):
        ferry.predict(lengths, frame({"text": ["a", None]})["text"])


def test_prepare_gets_a_frame_whatever_it_holds(frame):
    table, pick = frame({"a": [1.5, 2.5, 3.5], "id": [5, 6, 7]}), ferry.prepare_batch("a", "id")
    result, ids = ferry.predict(torch.neg, table, prepare=pick, has_label=True)
    assert (result.tolist(), ids.tolist(), ids.dtype) == ([-1.5, -2.5, -3.5], [5, 6, 7], np.int64)
    assert ferry.predict(torch.neg, table[:0], prepare=pick, has_label=True)[0].shape == (0,)
