"""Spreadsheets. python-calamine reads a sheet whole, and XlsxWriter writes one row by row."""

import datetime as dt
import decimal
import functools
import itertools
import math
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from torchferry._base.messages import option
from torchferry._base.options import require
from torchferry._formats.cells import EXACT, as_text, rows_of, widened
from torchferry._formats.table_file import HEAD_ROWS, PIECE_ROWS, Run, TableFile

_MAX_BYTES = 2**31  # Of a workbook that is read, unpacked.
# Excel's own limits.
_MAX_ROWS = 2**20 - 1
_MAX_COLUMNS = 2**14
_MAX_CHARACTERS = 2**15 - 1
_MAX_DIGITS = 15
_TIME_FORMATS = {dt.date: "yyyy-mm-dd", dt.time: "hh:mm:ss", dt.timedelta: "[h]:mm:ss"}
_TIME_FORMATS[dt.datetime] = "yyyy-mm-dd hh:mm:ss"


class Sheet(TableFile):
    def runs(self, wanted: list[tuple[str, Any]], group: int) -> Iterator[Run]:
        places = {name: self.columns.index(name) for name, _ in wanted}
        body = [*self._filled_rows().values()][self._above :]
        for start in range(0, len(body), PIECE_ROWS):
            rows = body[start : start + PIECE_ROWS]
            yield Run(len(rows), {name: [row[at] for row in rows] for name, at in places.items()})

    @functools.cached_property
    def fields(self) -> list[tuple[str, Any]]:
        rows = self._filled_rows()
        head = itertools.islice(rows.items(), HEAD_ROWS)
        header = self.find_header({n: [as_text(cell) or "" for cell in row] for n, row in head})
        body = [*rows.values()][header.above :]
        types = [widened(pa.null(), [*column]) for column in zip(*body, strict=True)]
        width = len(header.names)
        self._above = header.above
        self.count = len(body)
        if header.doubt:
            raise ValueError(header.doubt)
        if 0 < len(types) < width or set(types[width:]) - {pa.null()}:
            raise ValueError(f"{self} has {len(types)} columns, and {width} names.")
        return list(zip(header.names, types or [pa.null()] * width, strict=False))

    def _filled_rows(self) -> dict[int, list[Any]]:
        """Return the rows that are not empty, by the number of rows above them."""
        calamine = require("python_calamine", "excel")
        with self.open() as file:
            members = zipfile.ZipFile(file).infolist() if zipfile.is_zipfile(file) else []
            if sum(member.file_size for member in members) > _MAX_BYTES:
                raise ValueError(f"{self} unpacks to more than the limit of 2 GB. Save it as CSV.")
            file.seek(0)
            try:
                above, cells = self._cells(calamine, calamine.load_workbook(file))
            except BaseException as error:  # A panic in Rust is no `Exception`.
                if type(error).__module__ not in ("python_calamine", "pyo3_runtime"):
                    raise
                raise ValueError(f"{self} cannot be read as a spreadsheet: {error}.") from None
        rows = ((n, [_value_of(cell) for cell in row]) for n, row in enumerate(cells, above))
        skip = self.options.skip_rows or 0
        keeps_empty = self.options.has_empty_rows
        return {n: r for n, r in rows if n >= skip and (keeps_empty or r.count(None) < len(r))}

    def _cells(self, calamine: Any, book: Any) -> tuple[int, list[list[Any]]]:
        """Return the number of empty rows above the chosen sheet's cells, and those."""
        loading = {"load_merged_cells": False}
        reading = {"preserve_errors": True}
        if not hasattr(calamine, "CellError"):  # The last release for Python 3.10.
            loading = reading = {}
        chosen = self.options.sheet
        visible = calamine.SheetVisibleEnum.Visible
        sheets = (
            book.get_sheet_by_index(n, **loading)
            for n, about in enumerate(book.sheets_metadata)
            if chosen in (n, about.name) or (chosen is None and about.visible == visible)
        )
        filled = list(itertools.islice((sheet for sheet in sheets if sheet.height), 2))
        if len(filled) != 1:
            raise ValueError(f"{self} has the sheets {book.sheet_names}. Pass {option('sheet')}.")
        return filled[0].start[0], filled[0].to_python(**reading)


def _value_of(cell: Any) -> Any:
    if type(cell) is float:  # A sheet has no other numbers.
        return int(cell) if cell.is_integer() and abs(cell) < EXACT else cell
    return None if cell == "" else getattr(cell, "value", cell)  # An error is its text: #DIV/0!


class _Exact(float):
    def __format__(self, spec: str) -> str:
        return repr(self)  # XlsxWriter asks for 16 digits, and some floats need 17.


def write_xlsx(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    options = {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True}
    with require("xlsxwriter", "excel").Workbook(path, options) as book:
        book.set_properties({"created": dt.datetime(2000, 1, 1)})  # Equal tables, equal files.
        formats = {cls: book.add_format({"num_format": f}) for cls, f in _TIME_FORMATS.items()}
        sheet = book.add_worksheet()
        sheet.set_column(0, len(schema) - 1, 18)  # In a narrower one, a time shows as ####.
        rows = (row for table in tables for row in rows_of(table))
        for number, row in enumerate(itertools.chain([schema.names], rows)):
            if number > _MAX_ROWS:
                check_fits_sheet(pa.table({}), number)
            for column, cell in enumerate(map(_cell_of, schema.names, row)):
                # `write` would make formulas and links of text.
                write = sheet.write_string if isinstance(cell, str) else sheet.write
                style = next((formats[cls] for cls in type(cell).mro() if cls in formats), None)
                write(number, column, cell, style)


def _cell_of(name: str, value: Any) -> Any:
    """Return the value if a cell can hold it exactly, and otherwise its text."""
    if isinstance(value, float):
        return _Exact(value) if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, int | decimal.Decimal):
        fits = len(decimal.Decimal(value).as_tuple().digits) <= _MAX_DIGITS
    elif isinstance(value, dt.date):
        fits = value.year > 1900 and getattr(value, "tzinfo", None) is None
    else:
        fits = value is None or isinstance(value, dt.time | dt.timedelta)
    if fits:
        return value
    if len(text := str(as_text(value))) > _MAX_CHARACTERS:
        raise ValueError(
            f"A sheet's cell holds {_MAX_CHARACTERS:,} characters, but the column {name!r} has a "
            f"value of {len(text):,}. Write Parquet, JSON Lines or CSV."
        )
    return text


def check_fits_sheet(table: pa.Table, rows: int) -> None:
    require("xlsxwriter", "excel")
    if rows > _MAX_ROWS or table.num_columns > _MAX_COLUMNS:
        raise ValueError(
            f"A sheet holds {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns, and this table has "
            "more. Write Parquet, JSON Lines or CSV."
        )
    for row in rows_of(table):
        list(map(_cell_of, table.column_names, row))
