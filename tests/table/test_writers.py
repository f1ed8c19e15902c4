"""What is written is read by pandas, Polars and DuckDB."""

import csv
import datetime
import decimal
import json

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import torchferry as ferry
from torchferry._formats.tables import WRITERS

pytestmark = pytest.mark.filterwarnings("ignore:.*rows failed:RuntimeWarning")

IDS = ["a,b", 'say "hi"\nagain', "名前\t😀"]
READERS = {
    "pandas": {
        ".parquet": pd.read_parquet,
        ".jsonl": lambda path: pd.read_json(path, lines=True),
        ".csv": pd.read_csv,
        ".tsv": lambda path: pd.read_csv(path, sep="\t"),
    },
    "polars": {
        ".parquet": pl.read_parquet,
        ".jsonl": pl.read_ndjson,
        ".csv": pl.read_csv,
        ".tsv": lambda path: pl.read_csv(path, separator="\t"),
    },
}


def read_with(library, path):
    if library != "duckdb":
        return pa.table(READERS[library][path.suffix](path)).to_pydict()
    offline = {"autoinstall_known_extensions": False}
    with duckdb.connect(config=offline) as connection:
        return pa.table(connection.sql(f"select * from '{path}'")).to_pydict()


def model(n):
    if (n == 1).any():
        raise ValueError("no,\nnot one")
    entities = ferry.Rows([[{"word": "é", "at": 3}] * (i // 2) for i in n.tolist()])
    return {"score": n / 4, "vector": torch.stack([n, -n], 1).float(), "entities": entities}


@pytest.mark.parametrize("library", ["pandas", "polars", "duckdb"])
@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv", ".tsv"])
def test_other_libraries_read_the_result(tmp_path, library, suffix):
    out, data = tmp_path / f"out{suffix}", pa.table({"id": IDS, "n": [0, 1, 2]})
    ferry.predict_table(model, data, inputs="n", out=out, max_errors=1, batch_size=1)
    found = read_with(library, out)
    if suffix in (".csv", ".tsv"):
        for name in ("vector", "entities"):
            found[name] = [cell and json.loads(cell) for cell in found[name]]
    assert list(found.items()) == [
        ("id", IDS),
        ("score", [0, None, 0.5]),
        ("vector", [[0, 0], None, [2, -2]]),
        ("entities", [[], None, [{"word": "é", "at": 3}]]),
        ("error", [None, "ValueError: no,\nnot one", None]),
    ]
    assert [path.name for path in tmp_path.iterdir()] == [out.name]


KEPT = pa.table(
    {
        "big": pa.array([2**63 + 1, None], pa.uint64()),
        "real": [float("nan"), 0.1],
        "day": [datetime.date(2020, 2, 29), None],
        "when": pa.array([datetime.datetime(2020, 1, 2, 3, 4, 5), None], pa.timestamp("us", "UTC")),
        "bytes": [b"\xff\x00", None],
        "price": [decimal.Decimal("1.10"), None],
        "kind": pa.array(["x", "y"]).dictionary_encode(),
        "nested": [{"p": [float("inf")]}, None],
    }
)


def written(path, keep, rows=2):
    return ferry.predict_table(lambda n: n, np.arange(rows), keep=keep, out=path, batch_size=1)


def test_parquet_is_exact(tmp_path):
    written(tmp_path / "out.parquet", KEPT)
    found = pq.read_table(tmp_path / "out.parquet").drop_columns("output")
    assert found.schema == KEPT.schema and str(found.to_pydict()) == str(KEPT.to_pydict())


def test_json_lines_has_null_for_nan_and_text_for_dates_and_bytes(tmp_path):
    written(tmp_path / "out.jsonl", KEPT)
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0]) == {
        "big": 2**63 + 1,
        "real": None,
        "day": "2020-02-29",
        "when": "2020-01-02T03:04:05+00:00",
        "bytes": "/wA=",
        "price": "1.10",
        "kind": "x",
        "nested": {"p": [None]},
        "output": 0,
    }


def test_a_csv_of_any_types_is_read_back(tmp_path):
    found = written(tmp_path / "out.csv", KEPT).to_arrow()
    plain = ["big", "day", "when", "price"]
    assert found.select(plain).to_pydict() == KEPT.select(plain).to_pydict()
    assert found["nested"].to_pylist() == ['{"p": [null]}', None]


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    formulas, plain = ["=1+1", "+x", "-x", "@a", "\tq", "\rq", "-1+1"], ["-2,5", "+3e2", "a=b"]
    written(tmp_path / "out.csv", pa.table({"=name": formulas + plain}), rows=10)
    with (tmp_path / "out.csv").open(newline="") as file:
        cells = [row[0] for row in csv.reader(file)]
    assert cells == [f"'{text}" for text in ["=name", *formulas]] + plain


def test_kept_cells_of_a_csv_come_through_unchanged(tmp_path):
    (tmp_path / "in.csv").write_text("zip;size;n\n007;1.50;1\nNA;1e3;2\n")
    data, out = ferry.read.table(tmp_path / "in.csv"), tmp_path / "out.csv"
    result = ferry.predict_table(lambda n: n, data, inputs="n", out=out).to_arrow()
    assert result.to_pydict() == {"zip": ["007", "NA"], "size": ["1.50", "1e3"], "output": [1, 2]}


def test_a_csv_of_one_column_loses_no_row(tmp_path):
    def sometimes(n):
        return ferry.Rows([i or None for i in n.tolist()])

    result = ferry.predict_table(sometimes, np.array([1, 0, 2]), out=tmp_path / "out.csv")
    assert len(pd.read_csv(tmp_path / "out.csv")) == 3
    assert result.to_arrow()["output"].to_pylist() == [1, None, 2]


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".CSV"])
def test_no_rows_give_an_empty_table(tmp_path, suffix):
    result = written(tmp_path / f"out{suffix}", KEPT.select(["big"])[:0], rows=0)
    assert len(result.to_arrow()) == 0


def test_the_returned_csv_has_every_row_and_tells_cases_apart(tmp_path):
    def model(n):
        return ferry.Rows([{"label": i or None} for i in n.tolist()])

    keep, out = pa.table({"Label": ["p", None]}), tmp_path / "out.csv"
    result = ferry.predict_table(model, np.array([1, 0]), keep=keep, out=out)
    assert result.to_arrow().to_pydict() == {"Label": ["p", None], "label": [1, None]}


def test_what_parquet_cannot_hold_is_refused_before_the_work(tmp_path):
    seen = []
    with pytest.raises(TypeError, match="cannot hold the column 'meta'"):
        ferry.predict_table(
            lambda n: seen.extend(n.tolist()) or n,
            pa.table({"meta": [{}] * 50, "n": range(50)}),
            inputs="n",
            out=tmp_path / "out.parquet",
            batch_size=5,
        )
    assert not seen


@pytest.mark.parametrize("suffix", WRITERS)
def test_odd_types_do_not_lose_a_finished_job(tmp_path, suffix):
    never = pa.array([253402300799 * 10**6] * 2, pa.timestamp("us", "Europe/Berlin"))
    odd = {
        "until": never,
        "periods": pa.StructArray.from_arrays([never], ["end"]),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2), np.float32)),
        "tags": pa.array([["x"]] * 2, pa.large_list(pa.string_view())),
        "counts": pa.array([[("likes", 3)]] * 2, pa.map_(pa.string(), pa.int64())),
    }
    path = tmp_path / f"out{suffix}"
    assert written(path, pa.table(odd)).columns == [*odd, "output"]
    found = ferry.read.table(path, columns=["tags", "output"]).to_arrow()
    assert found["output"].to_pylist() == [0, 1] and found["tags"][0].as_py() in (["x"], '["x"]')


def test_kept_json_values_come_through_whatever_their_types(tmp_path):
    deep = json.loads("[" * 70 + "]" * 70)
    kept = [{"id": 1, "v": [[0, 3, "PER"]]}, {"id": "1", "v": deep}, {"id": None, "v": {"a": 1}}]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(row | {"n": 1}) for row in kept))
    data, out = ferry.read.table(tmp_path / "in.jsonl"), tmp_path / "out.jsonl"
    assert len(ferry.predict_table(lambda n: n, data, inputs="n", out=out).to_arrow()) == 3
    assert [*map(json.loads, out.read_text().splitlines())] == [r | {"output": 1} for r in kept]
    found = ferry.predict_table(lambda n: n, data, inputs="n")
    assert found["v"].to_pylist() == [json.dumps(row["v"]) for row in kept]
