"""`TableFile`, which each format of table implements."""

import bz2
import errno
import functools
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

from torchferry._base.messages import option

PIECE_ROWS = 2**16
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zX": lzma.open,
    b"\x28\xb5\x2f\xfd": functools.partial(pa.CompressedInputStream, compression="zstd"),
}
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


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


class Run(NamedTuple):
    """Rows of a file from its row `first` on, which can be read until the next run is asked for."""

    first: int
    rows: int
    read: Callable[..., Any]  # Takes a name and a type, and gives a column that converts to that.
    failures: Mapping[str, Any] = {}  # For each message, a mask of the rows that are unreadable.


class TableFile:
    """One file, or a `member` of a zip file. `partition` has the `name=value` of its folders."""

    fields: Any  # Each column's name, and its Arrow type or a kind of `Mixed`. Found on first use.
    count: int | None = None  # The rows, once they are known.
    text_column: str | None = None  # Of documents: the default input, which is kept too.
    may_lack_columns = False  # Whether a column that only other files have is null here.

    def __init__(self, path: str | Path, options: Options, member: str = "") -> None:
        self.path = Path(path).absolute()
        self.options = options
        self.member = member
        self.partition: dict[str, str | None] = {}
        self.sizes: dict[int, Any] = {}  # Of the blocks of a text file that have been read.
        self._stat = self.path.stat()

    def __str__(self) -> str:
        return str(self.path / self.member)

    def paths(self) -> list[Path]:
        return [self.path]

    @functools.cached_property
    def columns(self) -> list[str]:
        return [name for name, _ in self.fields]

    @functools.cached_property
    def types(self) -> dict[str, Any]:
        return dict(self.fields)

    def runs(self, names: list[str], group: int) -> Iterator[Run]:
        """Yield the rows of one group, cut in the same places whichever columns will be read."""
        raise NotImplementedError

    def groups(self) -> int:
        """Return how many parts can be read without the others."""
        return 1

    def index(self) -> list[str]:
        """Return the names that a frame's index has, if pandas has stored one."""
        return ["Unnamed: 0"]

    def find(self, name: str) -> str | None:
        """Return the file's own spelling of a column's name, if it has that column."""
        alike = self._spellings.get(plain(name), [])
        if len(found := [own for own in alike if own == name] or alike) > 1:
            raise ValueError(
                f"{self} has several columns named {name!r}. "
                f"Rename them, or pick the others with {option('columns')}."
            )
        return found[0] if found else None

    def is_partition(self, name: str) -> bool:
        return name in self.partition and name not in self.columns

    @functools.cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.columns:
            spellings.setdefault(plain(name), []).append(name)
        return {plain(name): [name] for name in self.partition} | spellings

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


def plain(name: str) -> str:
    """Return a name without its case and spaces."""
    return "".join(name.split()).casefold()


def runs_of(first: int, rows: int, read: Callable[[slice, str, Any], Any]) -> Iterator[Run]:
    """Cut rows that are read together into runs, each of which gives `read` its own slice."""
    for start in range(0, rows, PIECE_ROWS):
        stop = min(start + PIECE_ROWS, rows)
        yield Run(first + start, stop - start, functools.partial(read, slice(start, stop)))


def slice_of(table: pa.Table, rows: slice, name: str, wanted: Any) -> Any:
    return table[name][rows]
