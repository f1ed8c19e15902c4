"""`Columns`, the source over arrays, frames and lists that line up row by row."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchferry._batch.digest import digest
from torchferry._batch.encoding import Encoding, encoding_of
from torchferry._batch.index import Index, own_copy
from torchferry._batch.ragged import Ragged
from torchferry._batch.rows import is_column, split_labels
from torchferry._batch.samples import Rows
from torchferry._convert import frames
from torchferry._convert.arrays import Array
from torchferry._convert.values import is_values
from torchferry._data.fingerprint import portable, sampled_rows
from torchferry._data.readers import Reader, reader_for
from torchferry._data.samples import RowsSource
from torchferry._data.source import IndexedSource, Reading
from torchferry.tree import _spec
from torchferry.tree._paths import LeafError


def _labels_in(spec: _spec.Spec, by_key: bool) -> list[bool]:
    """Return whether each leaf is a label: under "labels", or else not in the first item."""
    paths = _spec.paths(spec)
    if by_key:
        return [path[0] == "labels" for path in paths]
    return [bool(path) and path[0] != spec.keys[0] for path in paths]


def _kind(leaf: object) -> object:
    """Return a leaf's type, but one kind for all frames, so that their encodings are compared."""
    return "table" if type(leaf) is not np.ndarray and frames.is_tabular(leaf) else type(leaf)


class Columns(IndexedSource):
    """A tree of columns of one length. Scalars, strings and `None` go whole to each batch.

    With `has_label`, only the inputs' lengths count: long file names cost the model nothing.
    Labels keep their values, and `Ragged` ones are not padded.
    """

    is_deterministic = True

    def __init__(self, data: Any, reading: Reading = Reading()) -> None:  # noqa: B008
        keep_frames = reading.is_raw
        has_label = reading.has_label
        self._reading = reading
        self._sources: dict[int, RowsSource] = {}  # Of the leaves that are `Rows`.
        # Here a tuple of lists is several columns, though elsewhere it would be one matrix.
        is_several = type(data) is tuple and all(type(item) is list for item in data)
        self._leaves, self._spec = _spec.split(
            data, lambda part: is_column(part) and not (is_several and part is data)
        )
        self._readers: list[Reader | None] = []
        self._length = -1
        first = 0
        self._is_label = [False] * len(self._leaves)
        if has_label:
            by_key = not keep_frames and isinstance(data, Mapping) and "labels" in data
            self._is_label = _labels_in(self._spec, by_key)
        for number, leaf in enumerate(self._leaves):
            try:
                reader = self._rows_reader(number, leaf) or reader_for(
                    leaf,
                    keep_frames=keep_frames,
                    # Only `prepare` knows whether these are inputs, which become codes, or ids.
                    keep_categories=keep_frames and has_label,
                    is_label=self._is_label[number],
                )
            except LeafError as error:
                raise error.at(self._name(number)) from None
            self._readers.append(reader)
            if reader is not None and self._length < 0:
                self._length = reader.rows
                first = number
            elif reader is not None and reader.rows != self._length:
                raise ValueError(
                    f"{self._name(number)} has {reader.rows} rows but {self._name(first)} has "
                    f"{self._length}. Columns must line up row by row. If one is a value that all "
                    "rows share, give it to the model with functools.partial."
                )
        if self._length < 0:
            raise TypeError(
                f"data is a {type(data).__name__} that holds no rows. Give an array, a tensor, a "
                "frame, a list of strings, a tuple or mapping of those, a Dataset or a loader."
            )
        inputs = itertools.compress(self._readers, [not is_label for is_label in self._is_label])
        self._length_readers = [reader.lengths for reader in inputs if reader and reader.lengths]
        self.varies = bool(self._length_readers)

    def _rows_reader(self, number: int, leaf: object) -> Reader | None:
        if not isinstance(leaf, Rows):
            return None
        source = self._sources[number] = RowsSource(leaf, self._reading)
        self.reads_files |= source.reads_files
        self.is_deterministic &= source.is_deterministic
        return Reader(len(source), source.take, source.lengths if source.varies else None)

    def announce(self, rows: Index) -> int:
        return max([source.announce(rows) for source in self._sources.values()], default=0)

    @property
    def data(self) -> Any:
        return _spec.build(self._spec, self._leaves)

    def __len__(self) -> int:
        return self._length

    def take(self, rows: Index, pin: bool = False) -> Any:
        return self._read(self._readers, rows, pin)

    def peek(self, rows: Index) -> Any:
        readers = list(self._readers)
        for number, source in self._sources.items():
            readers[number] = Reader(len(source), source.peek)
        return self._read(readers, rows, pin=False)

    def content(self, rows: Index) -> Any:
        """Files count by their bytes, and ragged rows without their batch's padding."""
        readers = list(self._readers)
        for number, leaf in enumerate(self._leaves):
            if isinstance(leaf, Ragged):
                readers[number] = Reader(len(leaf), leaf.__getitem__)
            elif (source := self._sources.get(number)) is not None and source.reads_files:
                readers[number] = Reader(len(source), source.content)
        return None if readers == self._readers else self._read(readers, rows, pin=False)

    def options(self) -> dict[str, object]:
        return {
            f"{name} of {self._name(number)}": value
            for number, source in self._sources.items()
            for name, value in source.options().items()
        }

    def _read(self, readers: list[Reader | None], rows: Index, pin: bool) -> Any:
        values: list[Any] = []
        try:
            for reader, leaf in zip(readers, self._leaves, strict=True):
                if reader is None:
                    values.append(own_copy(leaf))
                else:
                    values.append(((pin and reader.read_pinned) or reader.read)(rows))
        except LeafError as error:
            raise error.at(self._name(len(values))) from None
        return _spec.build(self._spec, values)

    def lengths(self, rows: Index) -> Array:
        if not self._length_readers:
            return super().lengths(rows)
        return np.asarray(sum(read(rows) for read in self._length_readers))

    def fingerprint(self) -> str:
        sample = _spec.split(self.peek(sampled_rows(len(self))), is_values)[0]
        return digest([len(self), *(portable(c, 1) if type(c) is list else c for c in sample)])

    def targets(self) -> Any:
        pair = split_labels(self.data)
        target = pair[1] if type(pair) is tuple and len(pair) == 2 else None
        is_numbers = isinstance(target, np.ndarray) and target.dtype.kind in "biuf"
        return target if is_numbers or type(target) is Tensor else None

    def signature(self) -> object:
        return tuple([(_kind(leaf), getattr(leaf, "shape", ())[1:]) for leaf in self._leaves])

    def encoding(self) -> Encoding:
        tables = {
            self._name(number): frames.wrap(leaf)
            for number, leaf in enumerate(self._leaves)
            if frames.is_tabular(leaf) and not self._is_label[number]
        }
        found = encoding_of(tables, by_name=self._reading.is_raw)
        for number, source in self._sources.items():
            found |= source.encoding(self._name(number))
        return found

    def _name(self, number: int) -> str:
        return f"data{_spec.paths(self._spec)[number]}"
