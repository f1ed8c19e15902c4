"""Spreadsheets in and out. openpyxl is the other program."""

import datetime as dt
import decimal
import time
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import torchferry as ferry
from torchferry.read import table

CELLS = {
    "n": [1, 2, 3],
    "id": ["007", "12345678901234567890", None],
    "price": [2.5, -3.25, 1e-300],
    "day": [dt.datetime(2024, 2, 29), None, dt.datetime(9999, 12, 31)],
    "when": [dt.datetime(2024, 1, 2, 3, 4, 5), dt.datetime(2024, 1, 3), None],
    "at": [dt.time(9, 30), None, None],
    "took": [dt.timedelta(hours=30), None, None],
    "paid": [True, False, None],
    "mixed": [12, "12", dt.datetime(2024, 1, 2, 3)],
}


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "in.xlsx")
        return tmp_path / "in.xlsx"

    return save


def columns_in(path):
    return {
        name: cells
        for name, *cells in zip(*openpyxl.load_workbook(path).active.values, strict=True)
    }


def written(path, keep):
    ferry.predict_table(lambda n: n, np.arange(len(keep)), keep=keep, out=path)
    return columns_in(path)


def test_a_sheet_comes_out_as_it_went_in(workbook, tmp_path):
    path = workbook(data=[["Report"], [], list(CELLS), *zip(*CELLS.values(), strict=True), []])
    out = tmp_path / "out.xlsx"
    result = ferry.predict_table(lambda n: 2 * n, table(path), inputs="n", keep="*", out=out)
    assert repr(columns_in(out)) == repr(CELLS | {"output": [2, 4, 6]})
    assert result.to_arrow()["mixed"].to_pylist() == ["12", "12", "2024-01-02T03:00:00"]


@pytest.mark.parametrize("name", ["orders.xlsx", "orders.xls", "orders.ods"])
def test_what_libreoffice_writes(name, tmp_path):
    data = table(Path(__file__).parents[1] / "samples/libreoffice" / name)
    ferry.predict_table(lambda n: -n, data, inputs="total", keep="*", out=tmp_path / "out.xlsx")
    assert columns_in(tmp_path / "out.xlsx") == {
        "id": ["007", 1234567890123],
        "day": [dt.datetime(2024, 2, 29), dt.datetime(1999, 12, 31)],
        "price": [2.5, -3],
        "total": [5, -6],  # Formulas.
        "output": [-5, 6],
    }


def test_what_pandas_writes(tmp_path):
    frame = pd.DataFrame({"a": [1.5, None], "b": ["x", "y"], "c": [3, 4]})
    frame.to_excel(tmp_path / "a.xlsx", index=False, engine="openpyxl")
    pd.testing.assert_frame_equal(table(tmp_path).to_pandas(), frame)


def test_an_input_of_mixed_cells_is_typed_by_its_text(workbook):
    path = workbook(
        data=[["x", "text", "bad"], [1, "Good", 1], ["2.5", 10, 2], ["n/a", "Ok", "six"]]
    )
    found = table(path, columns=["x", "text"]).to_arrow().to_pydict()
    assert found == {"x": [1, 2.5, None], "text": ["Good", "10", "Ok"]}
    with pytest.raises(ValueError, match="row 3 has 'six' in the column 'bad'"):
        table(path).to_arrow()


def test_several_filled_sheets_need_a_choice(workbook):
    path = workbook(first=[["a"], [1]], second=[[2], [3]])
    for sheet in (None, "third"):
        with pytest.raises(ValueError, match=r"'first', 'second'\].*sheet="):
            len(table(path, sheet=sheet))
    assert table(path, sheet=1).to_arrow().to_pydict() == {"a": [1]}
    assert table(path, sheet="second", names=["b"]).to_arrow().to_pydict() == {"b": [2, 3]}


def test_a_file_that_is_no_workbook_is_named(tmp_path):
    (tmp_path / "a.xls").write_text("<table><tr><td>An export</td></tr></table>")
    with pytest.raises(ValueError, match=r"a\.xls cannot be read as a spreadsheet"):
        len(table(tmp_path))


def test_text_stays_text(tmp_path):
    texts = ["=1+1", "{=A1}", "-2,5", "007", "http://a.example", "<r>&</r>", " two\nlines ", "é😀"]
    out = tmp_path / "out.xlsx"
    assert written(out, pa.table({"=a": texts}))["=a"] == texts
    cells = [row[0] for row in openpyxl.load_workbook(out).active.rows]
    assert {(cell.data_type, cell.hyperlink) for cell in cells} == {("s", None)}


def test_what_a_cell_would_round_is_written_as_text(tmp_path):
    keep = {
        "id": [10**15 - 1, 2**62],
        "price": [decimal.Decimal("1.10"), decimal.Decimal("12345678901234.56")],
        "real": [0.1 + 0.2, float("nan")],
        "day": [dt.date(1950, 1, 1), dt.date(1850, 1, 1)],
        "zoned": [dt.datetime(2020, 1, 2, tzinfo=dt.timezone.utc), None],
    }
    assert written(tmp_path / "out.xlsx", pa.table(keep)) == {
        "id": [10**15 - 1, str(2**62)],
        "price": [1.1, "12345678901234.56"],
        "real": [0.1 + 0.2, None],
        "day": [dt.datetime(1950, 1, 1), "1850-01-01"],
        "zoned": ["2020-01-02T00:00:00+00:00", None],
        "output": [0, 1],
    }


@pytest.mark.slow
def test_equal_tables_give_equal_files(tmp_path):
    written(tmp_path / "1.xlsx", pa.table({"a": ["x"]}))
    time.sleep(2)  # A zip file's times are that coarse.
    written(tmp_path / "2.xlsx", pa.table({"a": ["x"]}))
    assert (tmp_path / "1.xlsx").read_bytes() == (tmp_path / "2.xlsx").read_bytes()


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"n": np.arange(2**20)}, "1,048,575 rows"), ({"n": [1, 2], "a": ["", "x" * 2**15]}, "'a'")],
)
def test_what_a_sheet_cannot_hold_is_refused_before_the_work(columns, message, tmp_path):
    with pytest.raises(ValueError, match=f"{message}.*Write Parquet"):
        ferry.predict_table(lambda n: 1 / 0, pa.table(columns), inputs="n", out=tmp_path / "a.xlsx")
