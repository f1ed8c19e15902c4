"""CSV and TSV. pyarrow would join rows at a stray quote, silently, so the quotes are checked."""

import collections
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchferry._base.messages import option
from torchferry._data.ordered_map import ordered_map
from torchferry._formats import suffix_of
from torchferry._formats.cells import Mixed, as_text, rows_of
from torchferry._formats.table_file import HEAD_ROWS, Header, Run, TableFile, width_of
from torchferry._formats.text import Sizes, UnfinishedRowError, blocks, end_of_lines

_HEAD_BYTES = 2**20
_UNIT_SEPARATOR = "\x1f"  # No text has it.


class _Layout(NamedTuple):
    fit: int  # How many of the first rows are as wide as the header.
    header: Header
    separator: str
    spaces: str  # A pattern for those that follow every separator.
    skip: int  # The lines above the data.
    cells: int  # In a row, with the empty ones at its end.
    is_quoted: bool

    def cut(self, text: bytearray, is_last: bool) -> int:
        """Return where the last whole row ends, before any that is malformed."""
        end = end_of_lines(text)
        if not self.is_quoted or b'"' not in text:
            return end
        # If all quotes pair up at the ends of cells, the slower check of the grammar is spared.
        data = np.frombuffer(text, np.uint8, end)
        quotes = np.flatnonzero(data == ord('"'))
        outside = data[quotes[::2] - 1].tobytes() + data[quotes[1::2] + 1].tobytes()
        if len(quotes) % 2 == 0 and not outside.translate(None, f'"\r\n{self.separator}'.encode()):
            return end
        mark = "".join(f"\\x{byte:02x}" for byte in self.separator.encode())
        cell = rf'{self.spaces}(?:"(?:[^"]|"")*"|[^"{mark}{self.spaces[:1]}\r\n][^{mark}\r\n]*)?'
        rows = rf"\A(?:{cell}(?:{mark}{cell})*[\r\n])*"
        return end - len(pc.replace_substring_regex(bytes(text[:end]), rows, "").as_py())


class CsvFile(TableFile):
    @functools.cached_property
    def fields(self) -> list[tuple[str, Any]]:
        return [(name, Mixed.CELLS) for name in self._layout.header.names]

    def runs(self, wanted: list[tuple[str, Any]], group: int) -> Iterator[Run]:
        found = self._blocks(self._layout, self.sizes) if self.columns else ()
        rows = 0
        threads = min(pa.cpu_count(), 4)
        for table in ordered_map(self._parse, found, ThreadPoolExecutor(threads), threads):
            yield Run(len(table), table)
            rows += len(table)
        self.count = rows

    def _blocks(self, layout: _Layout, sizes: Sizes) -> Iterator[tuple[int, bytes]]:
        advice = "A cell that starts with a quote must end with one, and double those inside. "
        advice += f"If quotes are mere text, pass {option('quoted', False)}."
        return blocks(self, layout.skip, sizes, layout.cut, advice)

    def _parse(self, block: tuple[int, bytes]) -> pa.Table:
        line, text = block
        layout = self._layout
        width = len(self.columns)
        separator = layout.separator
        quote = layout.is_quoted and b'"' in text
        misfits = []
        if layout.spaces or not separator.isascii():  # pyarrow knows neither.
            marks = f'("[^"]*")|{re.escape(separator)}{layout.spaces}'.encode()
            text = re.sub(marks, lambda found: found[1] or b"\x1f", text)
            separator = _UNIT_SEPARATOR

        def skip_if_blank(row: Any) -> str:
            misfits.append(row)
            return "error" if row.text.strip(f' \t"{separator}') else "skip"

        names = [str(number) for number in range(layout.cells)]
        reading = pa.csv.ReadOptions(use_threads=False, block_size=len(text), column_names=names)
        parsing = pa.csv.ParseOptions(delimiter=separator, quote_char=quote and '"')
        types = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        parsing.invalid_row_handler = skip_if_blank
        types.check_utf8 = False
        types.null_values = [""]
        # Writers mark a missing value that is alone in its row with quotes.
        types.strings_can_be_null = True
        types.quoted_strings_can_be_null = width == 1
        try:
            table = pa.csv.read_csv(pa.py_buffer(text), reading, parsing, types)
        except pa.ArrowInvalid:
            line += (b"\n" + text).partition(f"\n{misfits[-1].text}".encode())[0].count(b"\n")
            raise self._misfit(f"line {line} has {misfits[-1].actual_columns:,} cells") from None
        if any(pc.any(_is_filled(column)).as_py() for column in table.columns[width:]):
            raise self._misfit(f"in line {line} or below, has a row of {layout.cells} cells")
        if quote and separator == "\t" and self.options.quoted is None and width > 1:
            self._check_spans_no_rows(table)
        table = table.select(range(width)).rename_columns(self.columns)
        return table if self.options.has_empty_rows else _without_empty_rows(table)

    def _misfit(self, found: str) -> ValueError:
        return ValueError(
            f"{self}, {found}, but the header has {len(self.columns)}. Correct the row, and quote "
            f"cells that hold {self._layout.separator!r}. If the header is wrong, pass "
            f"{option('separator')}, {option('skip_rows')} or {option('names')}."
        )

    def _check_spans_no_rows(self, table: pa.Table) -> None:
        for column in table.columns:
            for cell in column.filter(pc.match_substring(column, "\t")).to_pylist():
                if cell.count("\t") == cell.count("\n") * (table.num_columns - 1):
                    raise ValueError(
                        f"{self} has whole rows between two quotes: {cell!r:.100}. Pass "
                        f"{option('quoted', False)}, or {option('quoted', True)} if it is one cell."
                    )

    @functools.cached_property
    def _layout(self) -> _Layout:
        options = self.options
        skip = options.skip_rows or 0
        separators = "\t,;|" if suffix_of(str(self)) == ".tsv" else ",;\t|"
        if options.names and len(options.names) == 1:
            separators = _UNIT_SEPARATOR
        text = next(blocks(self, skip, {}), (0, b""))[1]
        head = text[: end_of_lines(text[:_HEAD_BYTES])].decode()
        layouts = (self._layout_with(mark, head) for mark in options.separator or separators)
        layout = max(layouts, key=lambda layout: (layout.fit, len(layout.header.names)))
        if layout.header.doubt:
            raise ValueError(layout.header.doubt)
        if not layout.header.names and text.strip(b" \t\r\n,;|"):
            raise ValueError(f"{self}'s header is misquoted, or over 1 MB.")
        try:  # Many programs write a TSV with no quoting, which a malformed quote gives away.
            if layout.separator == "\t" and options.quoted is None:
                collections.deque(self._blocks(layout, {}), 0)
        except UnfinishedRowError:
            return layout._replace(is_quoted=False)
        return layout

    def _layout_with(self, separator: str, head: str, spaces: str = "") -> _Layout:
        is_quoted = self.options.quoted is not False and separator != _UNIT_SEPARATOR
        dialect: Any = {"skipinitialspace": bool(spaces), "quotechar": '"' if is_quoted else None}
        reader = csv.reader(io.StringIO(head, ""), delimiter=separator, strict=True, **dialect)
        skip = line = self.options.skip_rows or 0
        rows = {}
        ends = [skip]
        with suppress(csv.Error):  # It is reported when that row is read.
            for row in itertools.islice(reader, HEAD_ROWS):
                start = line
                line = skip + reader.line_num
                if "".join(row).strip(" \t,;|"):
                    rows[start] = row
                    ends.append(line)
        header = self.find_header(rows)
        below = [*rows.values()][max(header.above - 1, 0) :]
        width = len(header.names)
        fitting = [row for row in below if width_of(row) <= width <= len(row) > 1]
        has_spaces = fitting and all(row[1].startswith(" ") for row in fitting)
        if has_spaces and not (spaces or header.doubt):
            return self._layout_with(separator, head, " *")
        skip = ends[header.above]
        cells = len(fitting[-1]) if fitting else width
        return _Layout(len(fitting), header, separator, spaces, skip, cells, is_quoted)


def _without_empty_rows(table: pa.Table) -> pa.Table:
    is_row = False
    for column in table.columns:
        is_row = pc.or_(is_row, _is_filled(column).fill_null(table.num_columns == 1))
        if pc.all(is_row).as_py():
            return table
    return table.filter(is_row)


def _is_filled(cells: Any) -> Any:
    return pc.and_not(pc.not_equal(cells, ""), pc.utf8_is_space(cells))


def write_csv(separator: str, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    empty = flattened(pa.Table.from_batches([], schema))
    options = pa.csv.WriteOptions(delimiter=separator)
    with pa.csv.CSVWriter(str(path), empty.schema, write_options=options) as writer:
        for table in tables:
            writer.write_table(flattened(table))


def flattened(table: pa.Table, *, fills: bool = True) -> pa.Table:
    """Return the table as it is written: numbers, flags, times, and all else as harmless text."""
    columns = [_flat(column) for column in table.columns]
    if fills and len(columns) == 1:  # A null would be a blank line, which readers skip.
        columns = [columns[0].cast(pa.large_string()).fill_null("")]
    return pa.table(columns, _as_plain_text(pa.array(table.column_names, pa.string())).to_pylist())


def _flat(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = column.type
    if pa.types.is_dictionary(kind) or kind == pa.float16():
        return _flat(column.cast(getattr(kind, "value_type", pa.float32())))
    if re.match("u?int|float|double|decimal|bool|timestamp|date", str(kind)):
        return column
    if kind not in (pa.string(), pa.large_string(), pa.string_view()):
        cells = rows_of(pa.table({"": column}))
        column = pa.array((as_text(cell) for (cell,) in cells), pa.string())
    return _as_plain_text(column.cast(pa.large_string()))


def _as_plain_text(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """A leading quote keeps a spreadsheet from running a cell as a formula."""
    is_number = pc.match_substring_regex(texts, r"^[+-][\d.,]*\d[.,]?([eE][+-]?\d+)?%?$")
    is_formula = pc.and_not(pc.match_substring_regex(texts, r"^[=+\-@\t\r]"), is_number)
    return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)
