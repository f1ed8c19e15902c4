"""`Table`, a lazy table over files: which columns it has, their types, and its rows in pieces."""

import copy
import hashlib
import os
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from torchferry._base.files import PathLike
from torchferry._base.messages import option, printable
from torchferry._batch.encoding import Encoding
from torchferry._data.columns import Columns
from torchferry._data.iterable import Windows
from torchferry._data.source import IndexedSource, Reading
from torchferry._formats import format_of, plain
from torchferry._formats.cells import TAGGED, Mixed, common_type, rows_of, traits_of, type_with
from torchferry._formats.csv import flattened
from torchferry._formats.excel import Sheet
from torchferry._formats.json import JsonFile
from torchferry._formats.parquet import ParquetFile
from torchferry._formats.table_file import PIECE_ROWS, Options, Piece, TableFile, Types
from torchferry._formats.tables import READERS, SEPARATORS

_WINDOW_ROWS, _WINDOW_BYTES = 2**16, 2**26
_SHUFFLE_ROWS, _SHUFFLE_BYTES = 2**22, 2**28
_SHOWN_ROWS, _SHOWN_COLUMNS, _SHOWN_WIDTH = 5, 10, 32

Random = np.random.RandomState | None
Groups = Container[int] | None  # The numbers of some of the parts that `_group_rows` lists.


class Table:
    """What `table` returns."""

    _is_result = False  # We wrote it, so a mixed column is as good as any.
    _mixed_kept = pa.string()  # The type of a kept column whose cells have no one type.

    def __init__(self, files: list[TableFile], columns: Any = None, types: Any = None) -> None:
        self._files = files
        self._chosen = columns
        self._types = types or {}
        self._inferred: dict[str, Any] = {}

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return self._others([])

    def to_arrow(self) -> Any:
        """All rows, as a `pyarrow.Table`."""
        return pa.concat_tables(self._tables())

    def to_pandas(self) -> Any:
        """All rows, as a `pandas.DataFrame`."""
        return self.to_arrow().to_pandas()

    def __len__(self) -> int:
        return sum(self._group_rows())

    def __iter__(self) -> Iterator[Any]:
        return (batch for piece in self._tables() for batch in piece.to_batches())

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        reader = pa.RecordBatchReader.from_batches(next(self._tables()).schema, iter(self))
        return reader.__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        more = f" and {len(self._files) - 1} more" if len(self._files) > 1 else ""
        rows = []
        with suppress(ValueError, OSError):  # Reading it will tell why.
            head = next(self._pieces([], self.columns[:_SHOWN_COLUMNS])).kept[:_SHOWN_ROWS]
            rows = [[*map(_shown, row)] for row in [head.column_names, *rows_of(head)]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([printable(f"<table of {self._files[0]}{more}>"), *lines])

    def _ferry_windows(self, reading: Reading) -> Windows:
        return _TableWindows(self, reading)

    def _tables(self) -> Iterator[Any]:
        if self._is_result:
            return (piece.kept for piece in self._pieces([], self.columns))
        return (piece.inputs for piece in self._pieces(self.columns, []))

    def _default_inputs(self) -> Any:
        """Return the `inputs` of a job that names none."""
        index = {name for file in self._files for name in file.index() if not self._chosen}
        return self._files[0].text_column or [name for name in self.columns if name not in index]

    def _others(self, inputs: list[str]) -> list[str]:
        """Return the columns that are kept beside these inputs by default."""
        self._check(inputs)
        spelled = {plain(name): name for name in self._types}
        others: list[str] = []
        for file in self._files:
            seen = {*map(plain, others)}
            used = {*map(file.find, inputs)} - {None, file.text_column}
            own = [*file.columns, *(name for name in file.partition if name not in file.types)]
            pairs = [(n, file.find(n)) for n in self._chosen or ()] or zip(own, own, strict=True)
            others += [name for name, own in pairs if plain(name) not in seen and own not in used]
        return [name if name in self._types else spelled.get(plain(name), name) for name in others]

    def _pieces(
        self, inputs: list[str], keep: list[str], random: Random = None, groups: Groups = None
    ) -> Iterator[Piece]:
        """Yield all rows, in one piece or more. With `random`, row groups come in a drawn order."""
        self._check(keep)
        stored = {name: self._stored_type(name) for name in keep}
        kept = {n: self._mixed_kept if isinstance(t, Mixed) else t for n, t in stored.items()}
        types = self._input_types(inputs)
        pieces = self._read(types, kept, random, groups)
        no_rows = [pa.Table.from_batches([], pa.schema(each)) for each in (types, kept)]
        yield next(pieces, Piece(0, *no_rows))
        yield from pieces

    def _read(
        self, inputs: Types, kept: Types, random: Random = None, groups: Groups = None
    ) -> Iterator[Piece]:
        """A piece's `first` counts the rows before it, those that `groups` leaves out included."""
        every = [(file, group) for file in self._files for group in range(len(file.group_starts))]
        sizes = [] if groups is None else self._group_rows()
        first = 0
        for number in range(len(every)) if random is None else random.permutation(len(every)):
            file, group = every[number]
            if groups is not None and number not in groups:
                first += sizes[number]
                continue
            for piece in file.pieces(inputs, kept, group):
                yield piece._replace(first=first)
                first += len(piece.inputs)

    def _rows(self, inputs: list[str]) -> int | None:
        """Count the rows, in the pass that settles the types of `inputs`. Documents take long."""
        self._input_types(inputs)
        return None if self._files[0].text_column else len(self)

    def _group_rows(self) -> list[int]:
        """Return the rows of each part that can be read alone: a row group, or a file."""
        return [rows for file in self._files for rows in file.group_rows()]

    def _check(self, names: list[str]) -> None:
        chosen = set(map(plain, self._chosen or names))
        if unknown := [name for name in names if plain(name) not in chosen]:
            raise ValueError(f"There is no column {unknown[0]!r}, as columns={self._chosen}.")
        files = [file for file in self._files if file.columns]
        for name in [*names, *(self._chosen or []), *self._types]:
            lacking = [file for file in files if file.find(name) is None]
            if lacking and (len(lacking) == len(files) or not lacking[0].may_lack_columns):
                raise ValueError(
                    f"{lacking[0]} has no column {name!r}. Its columns are "
                    f"{lacking[0].columns!r:.2000}. Name those that you need, as with "
                    f"{option('columns')}. For another header, pass {option('skip_rows')}, "
                    f"{option('separator')} or {option('names')}."
                )

    def _stored_type(self, name: str) -> Any:
        """Return the type that is declared, or else the one that holds those of all files."""
        for declared in sorted(self._types, key=name.__ne__):
            if plain(declared) == plain(name):
                return self._types[declared]
        kind = pa.null()
        for file in self._files:
            if (own := file.find(name)) is not None:
                found = file.types.get(own, Mixed.CELLS)  # A partition is text.
                before = kind
                kind = common_type(kind, found)
                if isinstance(kind, Mixed) and isinstance(file, ParquetFile) and found != kind:
                    raise ValueError(
                        f"{file} has {found} in the column {name!r}, but the files before it have "
                        f"{before}. Settle it, as with {option('types', {name: str})}."
                    )
        return kind

    def _input_types(self, names: list[str]) -> dict[str, Any]:
        self._check(names)
        types = {name: self._stored_type(name) for name in names if name not in self._inferred}
        if nested := [name for name, kind in types.items() if kind is Mixed.NESTED]:
            name = nested[0]
            raise ValueError(
                f"The column {name!r} of {self._files[0]} has lists or mappings that fit no one "
                f"type. Correct them, or pass {option('types', {name: str})} for their JSON."
            )
        traits = {name: set[str]() for name, kind in types.items() if kind is Mixed.CELLS}
        for piece in self._read(dict.fromkeys(traits, pa.string()), {}) if traits else ():
            traits = {name: traits_of(piece.inputs[name], known) for name, known in traits.items()}
            if all("text" in known for known in traits.values()):
                break
        self._inferred |= types | {name: type_with(known) for name, known in traits.items()}
        return {name: self._inferred[name] for name in names}

    def _with_text(self, inputs: list[str]) -> "Table":
        """Return this table with these inputs as written, unless they have a type."""
        self._check(inputs)
        untyped = [name for name in inputs if self._stored_type(name) is Mixed.CELLS]
        table = copy.copy(self)
        table._inferred = self._inferred | dict.fromkeys(untyped, pa.string())
        return table

    def _written_as(self, suffix: str) -> "Table":
        """Return this table for a result with this suffix. In its own format, no cell changes."""
        table = copy.copy(self)
        if type(self._files[0]) is {".jsonl": JsonFile, ".xlsx": Sheet}.get(suffix):
            table._mixed_kept = TAGGED
        return table

    def _paths(self) -> list[Path]:
        return [path for file in self._files for path in file.paths()]

    def _reads(self, path: PathLike) -> bool:
        return os.path.exists(path) and any(own.samefile(path) for own in self._paths())

    def _fingerprint(self, whole_text: bool = False) -> str:
        """Digest the options, and each file's name, size, start and end. Checkpoints hold this.

        `whole_text` reads all of a text file, in which an edit leaves no other trace.
        """
        types = sorted((name, str(kind)) for name, kind in self._types.items())
        options: Any = self._files[0].options
        options = options if options[5:] != (None,) * 3 else options[:5]  # As before they existed.
        digest = hashlib.sha256(repr((self._chosen, types, *options)).encode())
        for path in self._paths():
            size = path.stat().st_size
            with path.open("rb") as raw:
                digest.update(os.fsencode(f"{path.name}/{size}/") + raw.read(2**15))
                if not whole_text or isinstance(self._files[0], ParquetFile):
                    raw.seek(max(size - 2**15, 0))
                while data := raw.read(2**20):
                    digest.update(data)
        return digest.hexdigest()


def _shown(cell: object) -> str:
    text = printable(str(cell)[: _SHOWN_WIDTH + 1])
    return text if len(text) <= _SHOWN_WIDTH else text[: _SHOWN_WIDTH - 3] + "..."


def reopened(path: Path, suffix: str, schema: pa.Schema) -> Table:
    """Return a table that we wrote. Nothing is inferred of its layout, and text stays text."""
    options = Options()
    types = {}
    if suffix in (*SEPARATORS, ".xlsx"):
        options = Options(SEPARATORS.get(suffix), skip_rows=0, has_empty_rows=True)
    if suffix in SEPARATORS:
        fields = flattened(pa.Table.from_batches([], schema), fills=False).schema
        types = {f.name: pa.string() if f.type == pa.large_string() else f.type for f in fields}
    paths = sorted(path.iterdir()) if path.is_dir() else [path]
    table = Table([READERS[format_of(f"_{suffix}")](one, options) for one in paths], None, types)
    table._is_result = True
    return table


class _TableWindows(Windows):
    """The source for `predict`, `fit`, `evaluate` and `Batches`. Each window is one frame."""

    def __init__(self, table: Table, reading: Reading) -> None:
        self._table = table
        self._inputs = table._default_inputs()
        self._names = [self._inputs] if isinstance(self._inputs, str) else self._inputs
        rows = table._rows(self._names)
        super().__init__((), reading, is_length_exact=False, resumes="replay", expected_rows=rows)

    def windows(self, multiple: int | None, random: Random = None) -> Iterator[IndexedSource]:
        most_rows, most_bytes = _WINDOW_ROWS, _WINDOW_BYTES
        if random is not None:
            most_rows, most_bytes = _SHUFFLE_ROWS, _SHUFFLE_BYTES
        held: list[Any] = []
        rows = size = 0
        for piece in self._slices(random):
            held.append(piece)
            rows = rows + len(piece)
            size = size + piece.nbytes
            whole = rows - rows % (multiple or 1)
            if whole and (rows >= most_rows or size >= most_bytes):
                joined = pa.concat_tables(held)
                held = [joined[whole:]] if whole < rows else []
                rows = rows - whole
                size = 0
                yield self._window(joined[:whole])
        if held:
            yield self._window(pa.concat_tables(held))

    def _slices(self, random: Random) -> Iterator[Any]:
        """Where these end decides the windows, and so the order that a checkpoint resumes."""
        for piece in self._table._pieces(self._names, [], random):
            if piece.failures:
                raise ValueError(next(iter(piece.failures)))
            starts = range(0, len(piece.inputs) or 1, PIECE_ROWS)
            yield from (piece.inputs.slice(start, PIECE_ROWS) for start in starts)

    def _window(self, table: Any) -> Columns:
        data = table[self._inputs] if isinstance(self._inputs, str) else table.combine_chunks()
        return Columns(data, self.reading)

    def encoding(self) -> Encoding:
        return self._window(next(self._table._pieces(self._names, [])).inputs[:1]).encoding()

    def fingerprint(self) -> str:
        return self._table._fingerprint()
