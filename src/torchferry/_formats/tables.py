"""The reader and the writer of each format of table."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from torchferry._formats import format_of
from torchferry._formats.csv import CsvFile, write_csv
from torchferry._formats.excel import Sheet, check_fits_sheet, write_xlsx
from torchferry._formats.json import JsonFile, write_json_lines
from torchferry._formats.parquet import ParquetFile, check_fits_parquet, write_parquet
from torchferry._formats.search import Found, members_of
from torchferry._formats.table_file import Options, TableFile

SEPARATORS = {".csv": ",", ".tsv": "\t"}
READERS: dict[str, type[TableFile]] = {
    "Parquet": ParquetFile,
    "CSV": CsvFile,
    "text": CsvFile,
    "JSON": JsonFile,
    "spreadsheet": Sheet,
}
WRITERS: dict[str, Callable[[Path, pa.Schema, Iterable[pa.Table]], None]] = {
    ".parquet": write_parquet,
    ".jsonl": write_json_lines,
    **{suffix: functools.partial(write_csv, mark) for suffix, mark in SEPARATORS.items()},
    ".xlsx": write_xlsx,
}
# In these folders only a log says which files are part of the table.
_LOGS = {"_delta_log": "Delta", "metadata/*.metadata.json": "Iceberg", ".hoodie": "Hudi"}


def check_writable(suffix: str, table: pa.Table | None, rows: int | None = None) -> None:
    """Refuse now what would fail after the work. `table` is a part of a result of `rows` rows."""
    table = pa.table({}) if table is None else table
    if suffix == ".parquet":
        check_fits_parquet(table.schema)
    elif suffix == ".xlsx":
        check_fits_sheet(table, rows or 0)


def open_files(found: Found, options: Options) -> list[TableFile]:
    paths = found.require("table")
    members = [(path, member) for path in paths for member in members_of(path)]
    examples = {(format_of(path), format_of(member)): member or path for path, member in members}
    if len(examples) > 1:  # Two formats are often one table, saved twice.
        fix = "Pick one with a glob such as '*.csv'."
        raise ValueError(f"{found.place!r} holds several formats: {[*examples.values()]}. {fix}")
    folders = {folder for path in paths for folder in Path(path).absolute().parents}
    for folder in () if found.is_file else folders:
        if name := next((name for log, name in _LOGS.items() if any(folder.glob(log))), None):
            raise ValueError(
                f"{folder} is a table of {name}, whose files also hold deleted rows. "
                f"Read it with a library for {name}, and pass the frame or export it."
            )
    files = []
    for path, member in members:
        files.append(READERS[format_of(member or path)](path, options, member))
        files[-1].partition = _partition([*found.parts(path)[:-1], *member.split("/")[:-1]])
    return files


def _partition(folders: list[str]) -> dict[str, str | None]:
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:])
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}
