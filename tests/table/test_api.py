"""`predict_table` in memory: what the model gets, what is kept, and the columns of the output."""

import os

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import torchferry as ferry

COLUMNS = {"id": ["007", "b", None], "a": [1.0, 2.0, 3.0], "b": [10.0, 20.0, 30.0]}
FRAMES = [pd.DataFrame, pl.DataFrame, pa.table]


def total(x):
    return x.sum(1)


def lengths(texts):
    return torch.tensor([len(text) for text in texts])


def as_dict(frame):
    return pa.table(frame).to_pydict()


@pytest.mark.parametrize("make", FRAMES)
def test_a_frame_gives_a_frame_of_its_library(make, size):
    frame = make(COLUMNS)
    result = ferry.predict_table(total, frame, inputs=["a", "b"], batch_size=size)
    assert type(result) is type(frame)
    assert list(as_dict(result).items()) == [("id", COLUMNS["id"]), ("output", [11, 22, 33])]


def test_pandas_keeps_its_index_and_dtypes():
    frame = pd.DataFrame(COLUMNS, index=[5, 5, 2]).assign(kind=pd.Categorical(["x", "y", "x"]))
    result = ferry.predict_table(lambda a: a + 1, frame, inputs="a")
    pd.testing.assert_frame_equal(result.drop(columns="output"), frame.drop(columns="a"))
    assert result["output"].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("inputs", "model", "kept"),
    [
        ("a", lambda a: 11 * a, ["id", "b"]),
        (["b", "a"], lambda x: x[:, 0] + x[:, 1], ["id"]),
        (("a", ["b"]), lambda a, b: a + b[:, 0], ["id"]),
        ({"x": "a", "y": "b"}, lambda y, x: x + y, ["id"]),
    ],
)
@pytest.mark.parametrize("kind", ["frame", "files", "dataset"])
def test_inputs_name_what_the_model_gets(inputs, model, kept, kind, tmp_path):
    data = pa.table(COLUMNS)
    if kind == "files":
        pq.write_table(data, tmp_path / "in.parquet")
        data = ferry.read.table(tmp_path / "in.parquet")
    elif kind == "dataset":
        data = datasets.Dataset(data).with_format("torch")
    result = ferry.predict_table(model, data, inputs=inputs)
    assert result.to_pydict() == {**{name: COLUMNS[name] for name in kept}, "output": [11, 22, 33]}


@pytest.mark.parametrize("make", FRAMES)
@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ([], {}),
        (["a", "id"], {"a": COLUMNS["a"], "id": COLUMNS["id"]}),
        (pd.DataFrame({"n": [7, 8, 9]}, index=[12, 11, 10]), {"n": [7, 8, 9]}),
    ],
)
def test_keep_is_names_or_a_frame(make, keep, kept):
    result = ferry.predict_table(lambda a: a, make(COLUMNS), inputs="a", keep=keep)
    assert list(as_dict(result).items()) == [*kept.items(), ("output", [1, 2, 3])]


@pytest.mark.parametrize(
    "data",
    [
        lambda x: x,
        lambda x: DataLoader(x, batch_size=2),
        lambda x: iter([x[:1], x[1:]]),
        lambda x: ferry.Rows(iter(x)),
    ],
)
def test_other_data_goes_beside_a_frame(data):
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    result = ferry.predict_table(total, data(x), keep=pl.DataFrame({"id": ["p", "q", "r"]}))
    assert result.to_pydict() == {"id": ["p", "q", "r"], "output": [1, 5, 9]}
    for rows in (2, 4):
        with pytest.raises(ValueError, match=f"keep has {rows} rows"):
            ferry.predict_table(total, data(x), keep=pl.DataFrame({"id": range(rows)}))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda n: (n, -n), {"output_0": [1, 2], "output_1": [-1, -2]}),
        (lambda n: {"p": n, "q": {"r": n}, "s": None}, {"p": [1, 2], "q_r": [1, 2]}),
        (lambda n: n[:, None].expand(-1, 2), {"output": [[1, 1], [2, 2]]}),
        (lambda n: n[:, None, None].expand(-1, 1, 2), {"output": [[[1, 1]], [[2, 2]]]}),
        (lambda n: n.bfloat16(), {"output": [1, 2]}),
        (lambda n: ["x" * i for i in n], {"output": ["x", "xx"]}),
        (lambda n: ferry.Ragged([torch.arange(i) for i in n]), {"output": [[0], [0, 1]]}),
        (
            lambda n: ferry.Ragged([torch.ones(i, i) for i in n]),
            {"output": [[[1]], [[1, 1], [1, 1]]]},
        ),
        (
            lambda n: ferry.Rows([{"label": str(i.item()), "score": i / 2} for i in n]),
            {"label": ["1", "2"], "score": [0.5, 1]},
        ),
        (
            lambda n: ferry.Rows([[{"at": 0}] * (i - 1) for i in n]),
            {"output": [[], [{"at": 0}]]},
        ),
        (lambda n: ferry.Rows([{"p": 1} if i > 1 else None for i in n]), {"p": [None, 1]}),
        (lambda n: ferry.Rows([1 if i < 2 else 0.5 for i in n]), {"output": [1, 0.5]}),
        (lambda n: ferry.Rows([None for _ in n]), {"output": [None, None]}),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 2])
def test_the_output_names_and_types_the_columns(model, expected, batch_size):
    result = ferry.predict_table(model, np.array([1, 2]), batch_size=batch_size)
    assert result.to_pydict() == expected


def test_a_vector_is_a_fixed_size_list_of_its_dtype():
    result = ferry.predict_table(lambda x: x, np.ones((3, 4), np.float32))
    assert result.schema == pa.schema({"output": pa.list_(pa.float32(), 4)})


def test_a_model_that_reuses_its_buffer_gives_each_batch_its_own_values():
    buffer = torch.zeros(2, dtype=torch.int64)
    result = ferry.predict_table(lambda n: buffer[: len(n)].copy_(n), np.arange(6), batch_size=2)
    assert result["output"].to_pylist() == list(range(6))


@pytest.mark.parametrize("make", FRAMES)
def test_no_rows_give_the_columns(make):
    result = ferry.predict_table(lambda a: {"p": a}, make(COLUMNS)[:0], inputs="a")
    assert as_dict(result) == {"id": [], "b": [], "p": []}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inputs": "c"}, ValueError, r"no column 'c'. There are \['id', 'a', 'b'\]"),
        ({"keep": ["c"]}, ValueError, "no column 'c'"),
        ({"keep": "id"}, TypeError, r"keep=\['id'\]"),
        ({"inputs": []}, ValueError, "names no column"),
        ({"inputs": "b", "prefix": ""}, ValueError, "column 'a' has the name of another"),
        ({"keep": pa.table({"a": [1] * 3, "predicted_a": [1] * 3})}, ValueError, "'predicted_a'"),
        ({"resume": "yes", "out": "a.csv"}, ValueError, "resume must be"),
        ({"resume": True}, ValueError, "needs out="),
        ({"out": "result.xls"}, ValueError, "must end in one of .parquet"),
        ({"max_errors": 1.5}, ValueError, "a count of rows, or a fraction"),
        ({"max_errors": True}, ValueError, "a count of rows, or a fraction"),
        ({"max_errors": float("nan")}, ValueError, "a count of rows, or a fraction"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ferry.predict_table(lambda x: {"a": x}, pa.table(COLUMNS), **{"inputs": "a", **options})


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"inputs": "b"}, ["id", "a", "predicted_a", "predicted_c"]),
        (
            {"keep": "*", "max_errors": 1},
            [*COLUMNS, "predicted_a", "predicted_c", "predicted_error"],
        ),
        ({"prefix": "new_"}, ["id", "b", "new_a", "new_c"]),
    ],
)
def test_outputs_that_clash_get_a_prefix(options, names):
    options = {"inputs": "a", **options}
    result = ferry.predict_table(lambda x: {"a": x, "c": x}, pa.table(COLUMNS), **options)
    assert result.column_names == names


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_the_first_good_row_decides_a_type_and_others_fail(batch_size):
    values = [None, 5, "about 5", 0.5, [1, "a"]]
    with pytest.warns(RuntimeWarning, match="2 of 5 rows failed"):
        result = ferry.predict_table(
            lambda n: ferry.Rows([{"amount": values[i]} for i in n]),
            np.arange(5),
            batch_size=batch_size,
            max_errors=2,
        )
    assert result["amount"].to_pylist() == [None, 5, None, 0.5, None]
    assert result["error"].is_valid().to_pylist() == [False, False, True, False, True]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_an_output_of_two_types_is_refused(batch_size):
    def model(n):
        return ferry.Rows([1 if i else "none" for i in n])

    with pytest.raises(TypeError, match="type"):
        ferry.predict_table(model, np.arange(2), batch_size=batch_size)


def test_files_keep_their_paths_in_any_script(tmp_path):
    names = ["=cmd.png", "写真.PNG", os.fsdecode(b"\xff.png")]
    for shade, name in enumerate(names):
        Image.new("L", (4, 4), shade).save(tmp_path / name, "PNG")
    result = ferry.predict_table(lambda x: x[:, 0, 0, 0], ferry.read.images(tmp_path))
    paths = [f"{tmp_path}/{name}" for name in (*names[:2], "\\udcff.png")]
    assert result.to_pydict() == {"path": paths, "output": [0, 1, 2]}


def test_a_shuffled_dataset_keeps_its_rows_together():
    texts = ["x" * (i % 7) for i in range(50)]
    data = datasets.Dataset.from_dict({"n": range(50), "text": texts}).shuffle(seed=0)
    result = ferry.predict_table(lambda n: n, data, inputs="text", prepare=lengths)
    assert result["n"].to_pylist() == list(data["n"])
    assert result["output"].to_pylist() == [n % 7 for n in data["n"]]


def test_a_dataset_decodes_its_images():
    images = [Image.new("L", (2, 2), shade) for shade in (3, 5)]
    data = datasets.Dataset.from_dict({"id": ["p", "q"], "image": images})

    def prepare(rows):
        return np.stack([np.asarray(image) for image in rows])

    result = ferry.predict_table(lambda x: x[:, 0, 0], data, inputs="image", prepare=prepare)
    assert result.to_pydict() == {"id": ["p", "q"], "output": [3, 5]}


def test_a_dataset_without_inputs_goes_to_the_model_as_in_predict():
    data = datasets.Dataset.from_dict(COLUMNS).with_format("torch", columns=["a", "b"])
    result = ferry.predict_table(lambda a, b: a + b, data)
    assert result.to_pydict() == {"id": COLUMNS["id"], "output": [11, 22, 33]}


def test_pandas_columns_may_be_numbered_and_sliced():
    frame = pd.DataFrame(np.arange(6).reshape(2, 3))
    assert ferry.predict_table(total, frame).to_dict("list") == {"output": [3, 12]}
    result = ferry.predict_table(total, frame, inputs=frame.columns[1:], keep=frame.columns[:1])
    assert result.to_dict("list") == {0: [0, 3], "output": [3, 9]}


def test_a_pandas_frame_to_keep_has_its_dtypes_in_the_result():
    keep = pd.DataFrame(
        {"flag": pd.array([True, None]), "month": pd.period_range("2020", periods=2)}
    )
    result = ferry.predict_table(total, pd.DataFrame({"a": [1, 2]}), keep=keep)
    pd.testing.assert_frame_equal(result[["flag", "month"]], keep)


@pytest.mark.parametrize(
    "keep",
    [
        pd.DataFrame({"odd": pd.period_range("2020-01", periods=2, freq="M")}),
        pd.DataFrame({"odd": pd.cut([1, 5], 2)}),
        pd.DataFrame({"odd": [1, "a"]}),
        pl.DataFrame({"odd": pl.Series([object(), object()], dtype=pl.Object)}),
    ],
)
def test_a_column_that_arrow_would_change_is_refused(keep):
    with pytest.raises(TypeError, match="'odd' cannot be kept"):
        ferry.predict_table(lambda n: n, np.arange(2), keep=keep)


def test_categories_may_differ_between_files(tmp_path):
    for part in range(3):
        names = pd.Categorical([f"{part}-{n}" for n in range(100)])
        pd.DataFrame({"name": names, "n": range(100)}).to_parquet(tmp_path / f"{part}.parquet")
    result = ferry.predict_table(lambda n: n, ferry.read.table(tmp_path), inputs="n")
    assert result["name"].to_pylist() == [f"{part}-{n}" for part in range(3) for n in range(100)]


def test_views_are_kept_beside_sorted_text():
    keep = pa.table({"id": pa.array(list("abcd"), pa.string_view())})
    result = ferry.predict_table(lengths, ["x", "xxxx", "xx", "xxx"], keep=keep)
    assert result.to_pydict() == {"id": list("abcd"), "output": [1, 4, 2, 3]}


def test_an_integer_is_not_rounded_to_join_a_column_of_floats():
    def model(x):
        return ferry.Rows([{"n": 2**60 + 1 if row else 0.5} for row in x.tolist()])

    with pytest.raises(ValueError, match="'n' has floats, and an integer that they would round"):
        ferry.predict_table(model, [0, 1])
