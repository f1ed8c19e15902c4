"""`TableFile`, which each format of table implements, and what the formats share."""

import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torchferry._base.messages import option

PIECE_ROWS, PIECE_BYTES = 2**16, 2**24
MAX_LINE = 2**24

Row = TypeVar("Row")


class Options(NamedTuple):
    """How text files are written."""

    separator: str | None
    decimal: str
    skip_rows: int | None
    encoding: str
    has_empty_rows: bool = False  # In a spreadsheet's file they are mostly padding.


class Column(NamedTuple):
    """A column under the caller's spelling, and its Arrow type, which `types` may have declared."""

    name: str
    type: Any
    is_declared: bool = False


class Run(NamedTuple):
    """Some rows of one file. `read(name in the file, column)` is valid until the next run."""

    rows: int
    read: Callable[[str, Column], Any]


@dataclass
class TableFile:
    """One file. Making it reads nothing."""

    path: Path
    options: Options

    def columns(self) -> list[str]:
        raise NotImplementedError

    def type_of(self, name: str) -> Any:
        """The Arrow type in which a column is stored."""
        raise NotImplementedError

    def runs(self, names: list[str], group: int) -> Iterator[Run]:
        """The rows of one group, cut in the same places whichever columns will be read."""
        raise NotImplementedError

    def groups(self) -> int:
        """How many parts can be read without the others."""
        return 1

    def rows(self) -> int | None:
        return None

    def advice(self, names: list[str]) -> str:
        """What may help to find these missing columns."""
        return ""

    def match(self, names: list[str]) -> list[str]:
        """The file's own spelling of each name. A file with nothing in it has any column."""
        columns = self.columns()
        exact, found = set(columns), []
        if len(exact) < len(columns):
            for name in columns:
                if columns.count(name) > 1 and plain(name) in map(plain, names):
                    raise ValueError(
                        f"{self.path} has several columns named {name!r}. "
                        f"Rename them, or pick the others with {option('columns')}."
                    )
        for name in names:
            is_exact = name in exact or not columns
            alike = [name] if is_exact else [c for c in columns if plain(c) == plain(name)]
            if len(alike) != 1:
                raise ValueError(
                    f"{self.path} has no column {name!r}. Its columns are {columns!r:.2000}. "
                    f"Name those that you need, as with {option('columns')}.{self.advice(names)}"
                )
            found += alike
        return found

    def lines(self) -> Iterator[str]:
        """The lines of a text file, with their ends as written."""
        with self.path.open("rb") as raw:
            opener: Any = gzip.open if raw.read(2) == b"\x1f\x8b" else open
        number, encoding = 0, self.options.encoding
        try:
            with opener(self.path, "rt", encoding=encoding, newline="") as file:
                while line := file.readline(MAX_LINE + 1):
                    if "\0" in line and not number:  # UTF-16 with no mark is valid UTF-8.
                        raise UnicodeError
                    number += 1
                    if len(line) > MAX_LINE:
                        raise ValueError(
                            f"{self.path}, line {number} is longer than the limit of "
                            f"{MAX_LINE:,} characters. Store such values in Parquet."
                        )
                    yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object[: error.start].count(b"\n")
            raise ValueError(
                f"{self.path}, line {number + 1} is not {encoding} text. Pass the file's encoding, "
                f"such as {option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}."
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{self.path} is damaged after line {number}: {error}.") from None


def plain(name: str) -> str:
    """A name without its case and spaces."""
    return "".join(name.split()).casefold()


def in_pieces(rows: Iterable[tuple[int, int, Row]]) -> Iterator[tuple[list[int], list[Row]]]:
    """Group (line number, size, row) triples into the line numbers and rows of each piece."""
    numbers, piece, total = [], [], 0
    for number, size, row in rows:
        numbers.append(number)
        piece.append(row)
        total += size
        if len(piece) == PIECE_ROWS or total >= PIECE_BYTES:
            yield numbers, piece
            numbers, piece, total = [], [], 0
    if piece:
        yield numbers, piece
