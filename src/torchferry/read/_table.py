"""`table`, a lazy table over files. The modules that need pyarrow are imported on first use."""

import codecs
import functools
import glob
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torchferry._base.extras import require
from torchferry._base.messages import option, printable
from torchferry._base.options import optional_integer
from torchferry.read._table_file import (
    PIECE_BYTES,
    PIECE_ROWS,
    Column,
    Options,
    Run,
    TableFile,
    plain,
)

if TYPE_CHECKING:
    import numpy as np

    from torchferry._data.iterable import Windows
    from torchferry._data.source import Reading

_FORMATS = {
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".csv": "CSV",
    ".tsv": "CSV",
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
}
_LOOSE_FORMATS = {".txt": "CSV", ".json": "JSON Lines"}  # In a folder these are notes and settings.


def table(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    separator: str | None = None,
    decimal: str = ".",
    skip_rows: int | None = None,
    encoding: str = "utf-8",
) -> "Table":
    """A lazy table over a file, a folder or a glob of Parquet, CSV, TSV or JSON Lines.

    `predict`, `fit`, `evaluate` and `Batches` read it as they would a frame, in bounded memory. It
    has `.columns` and `.to_arrow()`, and iterating gives Arrow record batches. It needs the
    `tables` extra.

    `columns` picks and orders the columns, whatever their case and spaces in the file. `types` maps
    names to `str`, `int`, `float`, `bool` or an Arrow type. `skip_rows` is the number of lines
    above the header; it and `separator` are found from the first lines if they are not given.
    """
    require("pyarrow", "tables")
    from torchferry.read import _cells, _csv, _jsonl, _parquet

    if columns is not None and (
        isinstance(columns, str) or not all(isinstance(name, str) for name in columns)
    ):
        raise TypeError(f"columns must be a list of names, not {columns!r}.")
    if columns is not None and not 0 < len(set(columns)) == len(columns):
        raise ValueError(f"columns must name at least one column, and each once, not {columns!r}.")
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(f"separator must be one character, such as ';', not {separator!r}.")
    if decimal not in (".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    try:
        encoding = codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"encoding must be a name such as 'cp1252', not {encoding!r}.") from None
    skip_rows = optional_integer("skip_rows", skip_rows, least=0)
    options = Options(separator, decimal, skip_rows, encoding)
    declared = {name: _cells.arrow_type(name, kind) for name, kind in (types or {}).items()}
    kind, paths = _find(os.path.expanduser(path))
    file = {"Parquet": _parquet.ParquetFile, "CSV": _csv.CsvFile}.get(kind, _jsonl.JsonLinesFile)
    files = [file(found.absolute(), options) for found in paths]
    return Table(files, None if columns is None else list(columns), declared, kind == "CSV")


def _find(path: str) -> tuple[str, list[Path]]:
    """The files that a path stands for, sorted, and their one format."""
    roots = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    if not roots:
        raise FileNotFoundError(f"No file or folder matches {path!r}.")
    found: dict[Path, str] = {}
    for root in map(Path, roots):
        is_folder = root.is_dir()
        is_named = not is_folder and not path.endswith("*")
        formats = _FORMATS | _LOOSE_FORMATS if is_named else _FORMATS
        for file in _walk(root) if is_folder else [root]:
            if kind := formats.get(Path(file.name.lower().removesuffix(".gz")).suffix):
                found[file] = kind
    if not found:
        error = ValueError if os.path.isfile(path) else FileNotFoundError
        raise error(f"Found no table in {path!r}. A table's name ends in {', '.join(_FORMATS)}.")
    examples = {kind: str(file) for file, kind in sorted(found.items())}
    if len(examples) > 1:
        raise ValueError(
            f"{path!r} holds several formats: {examples}. Pick one with a glob such as '*.csv'."
        )
    return next(iter(examples)), sorted(found)


def _walk(folder: Path) -> Iterator[Path]:
    """All files, less hidden ones and the folders in which writers keep unfinished work."""
    for path in folder.iterdir():
        if not path.name.startswith((".", "~$")):
            if not path.is_dir():
                yield path
            elif not path.name.startswith("_"):
                yield from _walk(path)


class Piece(NamedTuple):
    """Some rows. `read` gives their inputs and their kept columns, until the next is asked for."""

    rows: int
    read: Callable[[], tuple[Any, Any]]


class Table:
    """What `table` returns."""

    def __init__(
        self,
        files: list[TableFile],
        columns: list[str] | None,
        types: dict[str, Any],
        is_text: bool,
    ) -> None:
        self._files, self._chosen, self._types, self._is_text = files, columns, types, is_text
        self._inferred: dict[str, Any] = {}

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return self._others([])

    def to_arrow(self) -> Any:
        """All rows, as a `pyarrow.Table`."""
        return require("pyarrow", "tables").concat_tables(self._tables())

    def to_pandas(self) -> Any:
        """All rows, as a `pandas.DataFrame`."""
        return self.to_arrow().to_pandas()

    def __len__(self) -> int:
        rows = self._rows()
        return sum(piece.rows for piece in self._pieces([], [])) if rows is None else rows

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        import pyarrow as pa

        reader = pa.RecordBatchReader.from_batches(next(self._tables()).schema, iter(self))
        return reader.__arrow_c_stream__(requested_schema)

    def __iter__(self) -> Iterator[Any]:
        return (batch for piece in self._tables() for batch in piece.to_batches())

    def __repr__(self) -> str:
        head = next(self._pieces([], self.columns)).read()[1][:5].to_pydict()
        columns = [[printable(str(v))[:30] for v in (n, *cells)] for n, cells in head.items()]
        padded = [[cell.ljust(max(map(len, cells))) for cell in cells] for cells in columns]
        return "\n".join([self._name(), *("  ".join(row) for row in zip(*padded, strict=True))])

    def _name(self) -> str:
        more = f" and {len(self._files) - 1} more" * (len(self._files) > 1)
        return f"<table of {self._files[0].path}{more}>"

    def _ferry_windows(self, reading: "Reading") -> "Windows":
        from torchferry.read._table_windows import TableWindows

        return TableWindows(self._tables, reading, self._rows(), self._fingerprint())

    def _tables(self, random: "np.random.RandomState | None" = None) -> Iterator[Any]:
        return (piece.read()[0] for piece in self._pieces(self.columns, [], random))

    def _pieces(
        self, inputs: list[str], keep: list[str], random: "np.random.RandomState | None" = None
    ) -> Iterator[Piece]:
        """All rows, in at least one piece. With `random`, groups of rows come in a drawn order."""
        import pyarrow as pa

        self._check([*inputs, *keep])
        wanted = self._typed(inputs), self._typed(keep, is_kept=True)

        def read(run: Run, spelling: dict[str, str]) -> tuple[Any, Any]:
            # A table remembers its number of rows only if it once had a column.
            first, second = (
                pa.table(
                    [*(run.read(spelling[c.name], c) for c in columns), pa.nulls(run.rows)],
                    names=[*(column.name for column in columns), ""],
                ).select(range(len(columns)))
                for columns in wanted
            )
            return first, second

        def pieces() -> Iterator[Piece]:
            names, run = [*inputs, *keep], None
            for run, spelling in self._runs(names, random):
                yield Piece(run.rows, functools.partial(read, run, spelling))
            if run is None:
                empty = Run(0, lambda _, column: pa.nulls(0, column.type))
                yield Piece(0, functools.partial(read, empty, {name: name for name in names}))

        return pieces()

    def _others(self, inputs: list[str]) -> list[str]:
        """The columns that these names do not match."""
        self._check(inputs)
        first = next((file for file in self._files if file.columns()), self._files[0])
        if self._chosen is None:
            for file in self._files:
                self._check_alike(first, file)
                self._check_alike(file, first)
        used = set(first.match(inputs))
        names = self._chosen or first.columns()
        pairs = zip(names, first.match(names), strict=True)
        spelled = {plain(name): name for name in self._types if name not in names}
        return [spelled.get(plain(name), name) for name, own in pairs if own not in used]

    def _rows(self) -> int | None:
        """The number of rows, if that is known without reading them."""
        counts = [file.rows() for file in self._files]
        return None if None in counts else sum(filter(None, counts))

    def _fingerprint(self, whole_text: bool = False) -> str:
        """A digest of the options, and of each file's name, size, start and end.

        `whole_text` reads all of a text file, in which an edit leaves no other trace.
        """
        types = sorted((name, str(kind)) for name, kind in self._types.items())
        digest = hashlib.sha256(repr((self._chosen, types, *self._files[0].options)).encode())
        for file in self._files:
            size = file.path.stat().st_size
            with file.path.open("rb") as raw:
                digest.update(os.fsencode(f"{file.path.name}/{size}/") + raw.read(2**15))
                if not whole_text or file.rows() is not None:
                    raw.seek(max(size - 2**15, 0))
                while data := raw.read(2**20):
                    digest.update(data)
        return digest.hexdigest()

    def _reads(self, path: str | os.PathLike[str]) -> bool:
        return os.path.exists(path) and any(file.path.samefile(path) for file in self._files)

    def _check(self, names: list[str]) -> None:
        chosen = set(map(plain, self._chosen or names))
        for name in names:
            if plain(name) not in chosen:
                raise ValueError(f"There is no column {name!r}, as columns={self._chosen}.")
        for file in self._files:
            file.match([*names, *(self._chosen or []), *self._types])

    @staticmethod
    def _check_alike(file: TableFile, other: TableFile) -> None:
        present = set(map(plain, other.columns()))
        if present and (extra := [name for name in file.columns() if plain(name) not in present]):
            raise ValueError(
                f"{other.path} has no column {extra[0]!r}, but {file.path} has. "
                f"Pick those that all files have with {option('columns')}."
            )

    def _runs(
        self, names: list[str], random: "np.random.RandomState | None" = None
    ) -> Iterator[tuple[Run, dict[str, str]]]:
        """Each run of rows, with its file's spelling of the names."""
        groups = [(file, group) for file in self._files for group in range(file.groups())]
        if random is not None:
            groups = [groups[n] for n in random.permutation(len(groups))]
        for file, group in groups:
            spelling = dict(zip(names, file.match(names), strict=True))
            for run in file.runs(list(dict.fromkeys(spelling.values())), group):
                yield run, spelling

    def _typed(self, names: list[str], is_kept: bool = False) -> list[Column]:
        import pyarrow as pa

        if self._is_text and is_kept:
            return [Column(name, pa.string()) for name in names]
        declared = {plain(name): kind for name, kind in self._types.items()}
        unknown = [n for n in names if plain(n) not in declared and n not in self._inferred]
        if unknown:
            types_of = self._sampled_types if self._is_text else self._stored_types
            self._inferred |= types_of(unknown)
        return [
            Column(name, self._types.get(name, declared[plain(name)]), True)
            if plain(name) in declared
            else Column(name, self._inferred[name])
            for name in names
        ]

    def _stored_types(self, names: list[str]) -> dict[str, Any]:
        import pyarrow as pa

        from torchferry.read._cells import REFUSALS, common_type

        types = dict.fromkeys(names, pa.null())
        for file in (file for file in self._files if file.columns()):
            for name, own in zip(names, file.match(names), strict=True):
                try:
                    types[name] = common_type(types[name], file.type_of(own))
                except REFUSALS:
                    raise ValueError(
                        f"{file.path} has {file.type_of(own)} in the column {name!r}, but the "
                        f"files before it have {types[name]}. Settle it, as with "
                        f"{option('types', {name: str})}."
                    ) from None
        return types

    def _sampled_types(self, names: list[str]) -> dict[str, Any]:
        """The types of text columns, each from about a piece's worth of its first values."""
        import pyarrow as pa

        from torchferry.read._cells import infer

        samples: dict[str, list[Any]] = {name: [] for name in names}
        types, rows, size = {}, 0, 0

        def settle() -> None:
            for name, sample in list(samples.items()):
                if (kind := infer(pa.chunked_array(sample, pa.string()))) is not None:
                    types[name] = kind
                    del samples[name]
                sample.clear()

        for run, spelling in self._runs(names):
            for name, sample in samples.items():
                sample.append(run.read(spelling[name], Column(name, pa.string())))
            rows, size = rows + run.rows, size + run.rows * len(spelling) * 16
            size += sum(sample[-1].nbytes for sample in samples.values())
            if rows >= PIECE_ROWS or size >= PIECE_BYTES:
                settle()
                rows = size = 0
            if not samples:
                break
        settle()
        return types | dict.fromkeys(samples, pa.float64())
