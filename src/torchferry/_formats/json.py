"""JSON Lines, and JSON arrays of objects.

Any row may bring a new key or type, so a first pass reads them all. pyarrow parses each block
against the types known so far, and Python's `json` takes those that it refuses. pyarrow's own
inference would turn text into timestamps, round long integers and spend gigabytes on unused keys.
"""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from torchferry._base.messages import option
from torchferry._formats import cells, suffix_of
from torchferry._formats.table_file import Run, TableFile
from torchferry._formats.text import blocks, end_of_lines

_FIRST_BYTES = 2**15  # Python parses so many, to learn the types.
_MAX_BYTES = 2**28  # Of a line, or of an array, which is parsed whole.
_FEW_KEYS = 32
_ON_THREADS = pa.json.ReadOptions(block_size=2**18)
_is_array = re.compile(rb"\s*\[").match


class JsonFile(TableFile):
    may_lack_columns = True

    def runs(self, wanted: list[tuple[str, Any]], group: int) -> Iterator[Run]:
        types = {name: self.types[name] for name, _ in wanted}
        is_as_stored = all(kind == types[name] for name, kind in wanted)
        for line, text in self._blocks():
            if types and is_as_stored and (table := _parse_typed(text, types, "ignore")):
                yield Run(len(table), table)
            else:
                rows = self._parse(line, text)
                yield Run(len(rows), {name: [row.get(name) for row in rows] for name in types})

    @functools.cached_property
    def fields(self) -> list[tuple[str, Any]]:
        types: dict[str, Any] = {}
        count = 0
        for line, text in self._blocks():
            if not types and not _is_array(text):
                cells.widen(types, self._parse(line, text[: text.find(b"\n", _FIRST_BYTES) + 1]))
            if (rows := _parse_typed(text, types, "error")) is None:
                cells.widen(types, rows := self._parse(line, text))
            count += len(rows)
        self.count = count
        may_be_whole = suffix_of(str(self)) == ".json" and "part-" not in self.path.name
        is_one = may_be_whole and self.count == 1 and not _is_array(text)
        if is_one and any(map(cells.is_nested, types.values())):
            raise ValueError(
                f"{self} is one object, and not rows. Save a list of objects, as pandas does with "
                "orient='records'. If it is one row, name the file .jsonl."
            )
        return list(types.items())

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        def cut(text: bytearray, is_last: bool) -> int:
            return 0 if _is_array(text) and not is_last else end_of_lines(text)

        advice = "Save it as JSON Lines or Parquet."
        return blocks(self, self.options.skip_rows or 0, self.sizes, cut, advice, _MAX_BYTES)

    def _parse(self, first_line: int, text: bytes) -> list[dict[str, Any]]:
        objects = list[Any]()
        is_array = _is_array(text)
        for line, row in enumerate([text] if is_array else text.splitlines(), first_line):
            try:
                found = json.loads(row) if is_array else [json.loads(row)] if row.strip() else []
                if others := [item for item in found if not isinstance(item, dict)]:
                    raise ValueError(f"it has {others[0]!r:.40}")
            except (ValueError, RecursionError) as error:
                raise ValueError(
                    f"{self}, line {line + getattr(error, 'lineno', 1) - 1} is not a JSON object: "
                    f"{getattr(error, 'msg', error)}. Write one whole object on each line, or one "
                    f"array of them. {option('skip_rows')} passes over lines at the top."
                ) from None
            objects += found
        return objects


def _parse_typed(text: bytes, types: dict[str, Any], other_keys: str) -> pa.Table | None:
    """Return a block's table, or `None` unless it has nothing but objects of these types."""
    is_mixed = any(isinstance(kind, cells.Mixed) for kind in types.values())
    may_crash = pa.cpp_version_info.major < 27 and b"\nnull" in text  # On a line that is null.
    # pyarrow fills in each key that a row lacks, so many rare keys would take gigabytes.
    keys = sum(str(kind).count(":") + 1 for kind in types.values())
    is_sparse = keys > _FEW_KEYS and keys * text.count(b"\n") > len(text)
    if text.startswith(b"{") and not (is_mixed or is_sparse or may_crash):
        with suppress(*cells.REFUSALS):
            options = pa.json.ParseOptions(pa.schema(types), unexpected_field_behavior=other_keys)
            table = pa.json.read_json(pa.py_buffer(text), _ON_THREADS, options)
            return table if all(map(_is_exact, table.columns)) else None
    return None


def _is_exact(column: Any) -> bool:
    """Whether no float in this column may be a rounded integer."""
    if pa.types.is_list(column.type):
        return _is_exact(pc.list_flatten(column))
    if pa.types.is_struct(column.type):
        return all(map(_is_exact, column.flatten()))
    return column.type != pa.float64() or not cells.has_long(column)


def write_json_lines(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for row in (row for table in tables for row in cells.rows_of(table)):
            file.write(cells.as_json(dict(zip(schema.names, row, strict=True))) + "\n")
