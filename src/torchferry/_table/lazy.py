"""`LazyData`, the data of a `predict_table` over a table in files."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from torchferry._batch.encoding import Encoding, SameEncoding
from torchferry._batch.index import Index
from torchferry._convert import frames
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block
from torchferry._data.open import open_source
from torchferry._data.source import IndexedSource, Reading, StreamSource
from torchferry._data.windows import Windows
from torchferry._table.columns import Inputs, Kept, Missing, joinable, names_in, select
from torchferry._table.data import OtherData, TableData
from torchferry.read._table import Piece, Table
from torchferry.read._table_file import PIECE_ROWS

_PIECES_A_RANK = 4  # With fewer, dealing out whole pieces would leave ranks idle.


class _Read(NamedTuple):
    source: IndexedSource
    kept: Kept
    missing: Missing


class LazyData(TableData):
    """A table in files. A piece that is done, or that another rank has, is not read."""

    is_lazy = True

    def __init__(
        self, table: Table, inputs: Inputs, keep: Any, is_prepared: bool, ranks: int
    ) -> None:
        self._is_prepared = is_prepared
        self._table, self._inputs = table, list(table.columns) if inputs is None else inputs
        self._used, self.rows, self.data = names_in(self._inputs), table._rows(), self
        self._beside = OtherData(None, keep if frames.is_tabular(keep) else None)
        others = table._others(self._used)
        self._keep = [] if frames.is_tabular(keep) else list(others if keep is None else keep)
        self.kept_names = self._beside.kept_names or self._keep
        self._is_large = (self.rows or 0) >= _PIECES_A_RANK * PIECE_ROWS * ranks
        if self._beside.rows is not None:
            if self.rows not in (None, self._beside.rows):
                raise ValueError(f"keep has {self._beside.rows} rows, but data has {self.rows}.")
            self.rows = self._beside.rows

    def identity(self) -> object:
        files = self._table._fingerprint(whole_text=True)
        return [repr(self._inputs), self._keep, self._beside.identity(), files]

    def kept(self, block: Block) -> Kept:
        return self._beside.kept(block) or _piece_of(block).read.kept

    def missing(self, block: Block) -> Missing:
        return _piece_of(block).read.missing

    def __iter__(self) -> Iterator[Any]:
        return iter(self._table)

    def _ferry_windows(self, reading: Reading) -> Windows:
        return _Pieces(self, reading, expected_rows=self.rows, deals_windows=self._is_large)

    def pieces(self, reading: Reading) -> Iterator["_Piece"]:
        same_encoding, varies = SameEncoding("the table's first rows"), None

        def read(piece: Piece) -> _Read:
            inputs, kept = piece.read()
            missing = Missing()
            selected = select(frames.wrap(inputs), self._inputs, missing, self._is_prepared)
            source = open_source(selected, reading)
            assert not isinstance(source, StreamSource)
            same_encoding.check(source.encoding())
            return _Read(
                source, {name: joinable(kept[name]) for name in kept.column_names}, missing
            )

        for piece in self._table._pieces(self._used, self._keep):
            lazy = _Piece(piece.rows, functools.partial(read, piece), varies)
            varies = lazy.varies
            yield lazy


class _Pieces(Windows):
    loader: LazyData

    def windows(
        self, multiple: int | None, random: np.random.RandomState | None = None
    ) -> Iterator[IndexedSource]:
        return self.loader.pieces(self.reading)


class _Piece(IndexedSource):
    """Some rows of a table, which are read when they are first needed."""

    is_deterministic = True

    def __init__(self, rows: int, read: Callable[[], _Read], varies: bool | None) -> None:
        self._rows, self._read = rows, read
        self.varies = self.read.source.varies if varies is None else varies

    @functools.cached_property
    def read(self) -> _Read:
        return self._read()

    def __len__(self) -> int:
        return self._rows

    def take(self, rows: Index, pin: bool = False) -> Any:
        return self.read.source.take(rows, pin)

    def lengths(self, rows: Index) -> Array:
        return self.read.source.lengths(rows)

    def encoding(self) -> Encoding:
        return self.read.source.encoding()


def _piece_of(block: Block) -> _Piece:
    assert isinstance(block.source, _Piece)
    return block.source
