"""`TableFile`: what all formats of table share, from a file's bytes to its typed columns."""

import bz2
import errno
import functools
import gzip
import itertools
import lzma
import re
import statistics
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

from torchferry._base.messages import option
from torchferry._formats import plain, suffix_of
from torchferry._formats.cells import Mixed, convert, from_python

PIECE_ROWS = 2**16
HEAD_ROWS = 200
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zX": lzma.open,
    b"\x28\xb5\x2f\xfd": functools.partial(pa.CompressedInputStream, compression="zstd"),
}
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_is_number = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*").fullmatch

Types = dict[str, Any]  # By name, an Arrow type or a kind of `Mixed`.


class Options(NamedTuple):
    """How the files are written."""

    separator: str | None = None
    decimal: str = "."
    skip_rows: int | None = None
    encoding: str = "utf-8"
    has_empty_rows: bool = False  # In a spreadsheet's file they are mostly padding.
    names: list[str] | None = None
    sheet: str | int | None = None
    quoted: bool | None = None


class Header(NamedTuple):
    names: list[str]
    above: int  # How many of the rows are no data.
    doubt: str = ""


class Run(NamedTuple):
    """Some rows, as their format has parsed them."""

    rows: int
    columns: Any  # By name, an Arrow array or a list of Python values.
    failures: Mapping[str, Any] = {}  # For each message, a mask of the rows that are unreadable.


class Piece(NamedTuple):
    """The rows of a run from the row `first` on, in the types that were asked for."""

    first: int
    inputs: pa.Table
    kept: pa.Table
    failures: Mapping[str, Any] = {}


class TableFile:
    """One file, or a `member` of a zip file. A format implements `fields` and `runs`."""

    fields: Any  # The pairs of each column's name and type. Found on first use.
    group_starts: Sequence[int] = (0,)  # The first row of each part that can be read alone.
    count: int | None = None  # The rows, once they are known.
    text_column: str | None = None  # Of documents: the default input, which is kept too.
    may_lack_columns = False  # Whether a column that only other files have is null here.

    def __init__(self, path: str | Path, options: Options, member: str = "") -> None:
        self.path = Path(path).absolute()
        self.options = options
        self.member = member
        self.partition: dict[str, str | None] = {}  # The `name=value` of its folders.
        self.sizes: dict[int, Any] = {}  # Of the blocks of a text file that have been read.
        self._stat = self.path.stat()

    def __str__(self) -> str:
        return str(self.path / self.member)

    def paths(self) -> list[Path]:
        return [self.path]

    def index(self) -> list[str]:
        """Return the names that a frame's index has, if pandas has stored one."""
        return ["Unnamed: 0"]

    def runs(self, wanted: list[tuple[str, Any]], group: int) -> Iterator[Run]:
        """Yield the rows of one group, with columns that can be converted to the wanted types."""
        raise NotImplementedError

    def pieces(self, inputs: Types, kept: Types, group: int) -> Iterator[Piece]:
        """Yield the rows of one group, with the columns in these types."""
        pairs = [(self.find(name), kind) for name, kind in [*inputs.items(), *kept.items()]]
        wanted = [(own, kind) for own, kind in pairs if own is not None and own in self.types]
        first = self.group_starts[group]
        for run in (run for run in self.runs(wanted, group) if run.rows):
            self.check_unchanged()
            typed_inputs = self._typed(run, inputs, first)
            yield Piece(first, typed_inputs, self._typed(run, kept, first), run.failures)
            first += run.rows

    def _typed(self, run: Run, types: Types, first: int) -> pa.Table:
        columns = []
        file = str(self)
        for name, kind in types.items():
            own = self.find(name)
            if own is None or own not in self.types:
                cell = from_python([self.partition.get(own or "")], Mixed.CELLS, kind)[0]
                values = pa.repeat(cell, run.rows) if cell.is_valid else pa.nulls(run.rows, kind)
            elif isinstance(values := run.columns[own], list):
                values = from_python(values, self.types[own], kind)
            columns.append(convert(values, name, kind, self.options.decimal, file, first))
        # A table remembers its number of rows only if it once had a column.
        return pa.table([*columns, pa.nulls(run.rows)], [*types, ""]).select(range(len(types)))

    def group_rows(self) -> list[int]:
        """Return the rows of each group. A format whose `fields` do not tell is read through."""
        if self.fields and self.count is None:
            self.count = sum(run.rows for run in self.runs([], 0))
        bounds = itertools.pairwise([*self.group_starts, self.count or 0])
        return [stop - start for start, stop in bounds]

    @functools.cached_property
    def columns(self) -> list[str]:
        return [name for name, _ in self.fields]

    @functools.cached_property
    def types(self) -> Types:
        return dict(self.fields)

    def find(self, name: str) -> str | None:
        """Return the file's own spelling of a name, if it has such a column or partition."""
        alike = self._spellings.get(plain(name), [])
        if len(found := [own for own in alike if own == name] or alike) > 1:
            raise ValueError(
                f"{self} has several columns named {name!r}. "
                f"Rename them, or pick the others with {option('columns')}."
            )
        return found[0] if found else None

    @functools.cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.columns:
            spellings.setdefault(plain(name), []).append(name)
        return {plain(name): [name] for name in self.partition} | spellings

    def find_header(self, rows: dict[int, list[str]]) -> Header:
        """Take the first row that is as wide as the table and no comment, unless it has numbers.

        `rows` has the first rows that are not blank, by the number of lines above them.
        """
        if self.options.names or not rows:
            return Header(list(self.options.names or ()), 0)
        lines = list(rows)
        cells = list(rows.values())
        is_given = self.options.skip_rows is not None
        body = cells[len(cells) // 2 :]
        width = max(*statistics.multimode(map(width_of, body)), min(len(body[-1]), 2))
        at = next(
            (n for n, row in enumerate(cells) if width_of(row) >= width and row[0][:2] != "# "), 0
        )
        if is_given or any(_is_number(cell) or cell.startswith(" ") for cell in cells[at]):
            at = 0
        header = cells[at][: max(map(width_of, cells[at:]))]
        names = [name.strip() or f"Unnamed: {n}" for n, name in enumerate(header)]
        # pandas numbers the columns of an array.
        is_data = all(map(_is_number, names)) and names != [str(n) for n in range(len(names))]
        is_prose = suffix_of(str(self)) == ".txt" and (len(names) == 1 or header[1].startswith(" "))
        # Only a blank line, or numbers below the names, show that the lines above them are a title.
        has_numbers = any(all(map(_is_number, c)) for c in zip(*cells[at + 1 :], strict=False))
        is_below_row = at and lines[at] == lines[at - 1] + 1 and not has_numbers
        is_below_hint = at == 1 and cells[0][0].startswith("sep=")  # For Excel.
        if is_given or not (is_data or is_prose or (is_below_row and not is_below_hint)):
            return Header(names, at + 1)
        fix = f"Pass {option('skip_rows', lines[at])} if it has, or else {option('names')}."
        return Header(names, at + 1, f"{self} may have no header in line {lines[at] + 1}. {fix}")

    def check_unchanged(self) -> None:
        now = self.path.stat()
        if (now.st_size, now.st_mtime_ns) != (self._stat.st_size, self._stat.st_mtime_ns):
            raise ValueError(f"{self.path} has changed since the table was opened. Start again.")

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes. What a decoder raises in the block is reported as damage."""
        self.check_unchanged()
        try:
            with ExitStack() as stack:
                file: Any = stack.enter_context(self.path.open("rb"))
                if self.member:
                    file = stack.enter_context(zipfile.ZipFile(file).open(self.member))
                for magic in [magic for magic in _DECOMPRESSORS if file.peek(4).startswith(magic)]:
                    file = stack.enter_context(_DECOMPRESSORS[magic](file))
                yield file
        except (*_DAMAGE, pa.ArrowInvalid) as error:
            if getattr(error, "errno", None) not in (None, errno.EINVAL):  # A seek to nowhere.
                raise
            raise ValueError(f"{self} is damaged, or not what its name says: {error}") from None


def width_of(row: list[str]) -> int:
    """Count the cells, less the empty ones at the end."""
    return next((n for n in range(len(row), 0, -1) if row[n - 1].strip()), 0)
