"""Write a table, piece by piece, as Parquet, JSON Lines, CSV or TSV."""

import base64
import datetime
import functools
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from torchferry import read
from torchferry.read._csv import CsvFile
from torchferry.read._table import Table
from torchferry.read._table_file import Options

Writer = Callable[[Path, pa.Schema, Iterable[pa.Table]], None]

_PYTHON_ROWS = 1024  # As many at a time as become Python objects.
_READS_NULL_VECTORS = int(pa.__version__.partition(".")[0]) >= 26  # Of a fixed size, in Parquet.
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA = r"^[=+\-@\t\r]"
_NUMBER = r"^[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def _write_parquet(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    if not _READS_NULL_VECTORS and schema.names[-1].endswith("error"):
        schema = pa.schema([field.with_type(_of_any_size(field.type)) for field in schema])
    # On floats and vectors a dictionary, compression and statistics take time and save nothing.
    is_text = (pa.types.is_string, pa.types.is_large_string, pa.types.is_dictionary)
    texts = [field.name for field in schema if any(check(field.type) for check in is_text)]
    leaves = _leaves(schema)
    options = {
        "use_dictionary": texts,
        "compression": {path: "none" if is_vector else "snappy" for path, is_vector in leaves},
        "write_statistics": [path for path, is_vector in leaves if not is_vector],
    }
    with pa.parquet.ParquetWriter(path, schema, **options) as writer:
        for table in tables:  # Each is one row group.
            writer.write_table(table.cast(schema), row_group_size=len(table))


def _leaves(schema: pa.Schema) -> list[tuple[str, bool]]:
    """Each of Parquet's columns, and whether it holds the floats of a list."""
    file = pa.BufferOutputStream()
    pa.parquet.write_metadata(schema, file)
    columns = pa.parquet.read_metadata(pa.BufferReader(file.getvalue())).schema
    return [(c.path, c.max_repetition_level > 0 and c.physical_type == "FLOAT") for c in columns]


@functools.lru_cache(maxsize=16)
def check_writable(suffix: str, schema: pa.Schema) -> None:
    """Refuse at the first batch what would fail after the last."""
    for field in schema if suffix == ".parquet" else ():
        try:
            pa.parquet.ParquetWriter(pa.MockOutputStream(), pa.schema([field])).close()
        except pa.ArrowException as error:
            raise TypeError(
                f"Parquet cannot hold the column {field.name!r}: {error}. "
                "Leave it out of keep=, or write JSON Lines."
            ) from None


def _of_any_size(kind: pa.DataType) -> pa.DataType:
    return pa.list_(kind.value_type) if pa.types.is_fixed_size_list(kind) else kind


def _write_json_lines(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for table in tables:
            for batch in table.to_batches(_PYTHON_ROWS):
                file.writelines(f"{_json(row)}\n" for row in batch.to_pylist())


def _json(value: Any) -> str:
    options: dict[str, Any] = {"ensure_ascii": False, "allow_nan": False, "default": _as_text}
    try:
        return json.dumps(value, **options)
    except ValueError:
        return json.dumps(_finite(value), **options)


def _finite(value: Any) -> Any:
    """JSON has neither NaN nor infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _write_csv(separator: str, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    flat = _for_spreadsheets(schema.empty_table()).schema
    options = pa.csv.WriteOptions(delimiter=separator)
    with pa.csv.CSVWriter(str(path), flat, write_options=options) as writer:
        for table in tables:
            writer.write_table(_for_spreadsheets(table))


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    columns = [_cells(column) for column in table.columns]
    if len(columns) == 1:  # A null would be a blank line, which readers skip.
        columns = [columns[0].cast(pa.large_string()).fill_null("")]
    return pa.table(columns, _as_plain_text(pa.array(table.column_names, pa.string())).to_pylist())


def _cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind, types = column.type, pa.types
    if types.is_dictionary(kind):
        return _cells(column.cast(kind.value_type))
    if types.is_float16(kind):
        return column.cast(pa.float32())
    is_plain = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
    if is_plain or types.is_boolean(kind) or types.is_timestamp(kind) or types.is_date(kind):
        return column
    if not (types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)):
        spell = _json if types.is_nested(kind) else _as_text
        cells = (value.as_py() for value in column)
        column = pa.array((None if cell is None else spell(cell) for cell in cells), pa.string())
    return _as_plain_text(column.cast(pa.large_string()))


def _as_plain_text(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """A leading quote keeps a spreadsheet from running a cell as a formula."""
    is_formula = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER)
    )
    return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def reopened(path: Path, suffix: str, schema: pa.Schema) -> Table:
    """A written table. Nothing is inferred of a CSV's layout, and its text stays text."""
    if suffix not in _SEPARATORS:
        return read.table(path)
    flat = _for_spreadsheets(schema.empty_table()).column_names
    kinds = (_cells(column).type for column in schema.empty_table().columns)
    types = {
        n: pa.string() if k == pa.large_string() else k for n, k in zip(flat, kinds, strict=True)
    }
    options = Options(_SEPARATORS[suffix], ".", 0, "utf-8", has_empty_rows=True)
    return Table([CsvFile(path.absolute(), options)], None, types, is_text=True)


WRITERS: dict[str, Writer] = {
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    **{suffix: functools.partial(_write_csv, mark) for suffix, mark in _SEPARATORS.items()},
}
