"""CSV and TSV files.

The standard library reads them, because its strict mode refuses a stray quote. pyarrow's reader
would join that row with the following ones, silently.
"""

import contextlib
import csv
import functools
import itertools
import re
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from torchferry._base.messages import option
from torchferry.read._cells import convert
from torchferry.read._table_file import Column, Run, TableFile, in_pieces, plain

_HEAD_LINES = 200
_is_number = re.compile(r"\s*[-+]?\d*[.,]?\d+([eE][-+]?\d+)?\s*").fullmatch


class _Layout(NamedTuple):
    separator: str
    header: list[str]
    start: int = 0  # The lines above the header.
    is_spaced: bool = False  # A space follows every separator.
    fit: int = 0  # How many of the first rows are as wide as the header.


class CsvFile(TableFile):
    def columns(self) -> list[str]:
        header = self._layout.header
        return [name.strip() or f"Unnamed: {n}" for n, name in enumerate(header[: _reach(header)])]

    def type_of(self, name: str) -> Any:
        return pa.string()

    def advice(self, names: list[str]) -> str:
        for separator in self._separators():
            for start, row in self._head(separator, 0):
                if set(map(plain, names)) <= set(map(plain, row)):
                    return (
                        f" If line {start + 1} is the header, pass {option('skip_rows', start)} "
                        f"and {option('separator', separator)}."
                    )
        return f" If that is not the header, pass {option('skip_rows')} or {option('separator')}."

    def runs(self, names: list[str], group: int) -> Iterator[Run]:
        positions = {name: position for position, name in enumerate(self.columns())}

        def read(numbers: list[int], rows: list[tuple[str, ...]], name: str, column: Column) -> Any:
            position = positions[name]
            text = pa.array([row[position] or None for row in rows], pa.string())
            return convert(
                text, column, lambda row: f"{self.path}, line {numbers[row]}", self.options.decimal
            )

        for numbers, rows in in_pieces(self._records()):
            yield Run(len(rows), functools.partial(read, numbers, rows))

    def _records(self) -> Iterator[tuple[int, int, tuple[str, ...]]]:
        separator, header, start, is_spaced, _ = self._layout
        lines, width = itertools.islice(self.lines(), start, None), _reach(header)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
        number = start + 1
        try:
            next(reader, None)
            number = start + reader.line_num + 1
            for row in reader:
                text = "".join(row)
                # Writers mark an empty cell that is alone in its row with quotes.
                if text.strip() or (width == 1 and row == [""]) or self.options.has_empty_rows:
                    if len(row) != width and (len(row) < width or _reach(row) > width):
                        raise ValueError(
                            f"{self.path}, line {number} has {len(row)} cells, but the header in "
                            f"line {start + 1} has {width}. Correct the row, and quote cells that "
                            f"hold {separator!r}. If the header is wrong, pass "
                            f"{option('separator')} or {option('skip_rows')}."
                        )
                    # The garbage collector stops visiting a tuple of text, but never a list.
                    yield number, len(text) + 16 * width, tuple(row)
                number = start + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{self.path}, line {number} cannot be read: {error}. A cell that starts with a "
                "quote must end with one, and double those inside. A cell may hold "
                f"{csv.field_size_limit():,} characters, or more after csv.field_size_limit(n)."
            ) from None

    @functools.cached_property
    def _layout(self) -> _Layout:
        layouts = map(self._layout_with, self._separators())
        layout = max(layouts, key=lambda layout: (layout.fit, len(layout.header)))
        header = layout.header
        is_numbered = header == [str(n) for n in range(len(header))]  # As pandas writes an array.
        if self.options.skip_rows is None and not is_numbered and all(map(_is_number, header)):
            raise ValueError(
                f"{self.path} has no header: line {layout.start + 1} holds only numbers. Add one, "
                f"or pass {option('skip_rows', layout.start)} if these are the columns' names."
            )
        return layout

    def _separators(self) -> str:
        return self.options.separator or ("\t,;|" if ".tsv" in self.path.name.lower() else ",;\t|")

    def _layout_with(self, separator: str) -> _Layout:
        head = self._head(separator, self.options.skip_rows or 0)
        if not head:
            return _Layout(separator, [], self.options.skip_rows or 0)
        if self.options.skip_rows is None:
            head = head[_title_rows([row for _, row in head]) :]
        start, header = head[0]
        width = _reach(header)
        fit = sum(_reach(row) <= width <= len(row) for _, row in head) if len(header) > 1 else 0
        is_spaced = len(header) > 1 and all(
            len(row) < 2 or row[1].startswith(" ") for _, row in head
        )
        return _Layout(separator, header, start, is_spaced, fit)

    def _head(self, separator: str, skip: int) -> list[tuple[int, list[str]]]:
        """The first rows that are not blank, each with the number of lines above it."""
        lines = itertools.islice(self.lines(), skip, skip + _HEAD_LINES)
        reader = csv.reader(lines, delimiter=separator)
        rows, start = [], skip
        with contextlib.suppress(csv.Error):  # It is reported when that row is read.
            for row in reader:
                if "".join(row).strip(" \t,;|"):
                    rows.append((start, row))
                start = skip + reader.line_num
        return rows


def _reach(row: list[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    return next((n for n in range(len(row), 0, -1) if row[n - 1].strip()), 0)


def _title_rows(rows: list[list[str]]) -> int:
    """How many rows are comments or narrower than the table, if what follows them is a header."""
    body = rows[len(rows) // 2 :]
    width = max(statistics.multimode(map(len, body)))
    reach = max(*statistics.multimode(map(_reach, body)), min(width, 2))
    for number, row in enumerate(rows):
        if _reach(row) >= reach and not row[0].startswith("# "):
            is_data = any(_is_number(cell) or cell.startswith(" ") for cell in row)
            return 0 if is_data else number
    return 0
