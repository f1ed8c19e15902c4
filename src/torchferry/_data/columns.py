"""`Columns`, the source over data that lines up row by row, and a reader for each kind."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchferry._batch.chunks import Chunks
from torchferry._batch.digest import digest, portable, sampled_rows
from torchferry._batch.encoding import Encoding, encoding_of
from torchferry._batch.index import (
    Index,
    count,
    empty_pinned,
    is_pinnable,
    own_copy,
    take,
    take_pinned,
)
from torchferry._batch.ragged import Ragged, assemble
from torchferry._batch.rows import Rows, is_column, split_labels
from torchferry._convert import arrays, frames, subclasses
from torchferry._convert.arrays import Array
from torchferry._convert.dtypes import TORCH_DTYPES
from torchferry._convert.frames import Frame, Series, Table
from torchferry._convert.values import NUMBERS, Indexable, is_missing, is_text, is_values
from torchferry._data.samples import RowsSource
from torchferry._data.source import IndexedSource, Reading
from torchferry.tree import _spec
from torchferry.tree._paths import LeafError

_T = TypeVar("_T", Frame, Series)


class Reader(NamedTuple):
    """Random access to the rows of one column.

    Text and ragged columns have `lengths`, which gives the length of each indexed row. Numeric
    columns have `read_pinned`, which saves a copy on the way to an accelerator.
    """

    rows: int
    read: Callable[[Index], Any]
    lengths: Callable[[Index], Array] | None = None
    read_pinned: Callable[[Index], Tensor] | None = None


def reader_for(
    leaf: Any, *, keep_frames: bool = False, keep_categories: bool = False, is_label: bool = False
) -> Reader | None:
    """The reader of a column, or `None` for a value that all rows share.

    With `keep_frames`, a frame gives its rows as a frame, for `prepare` to pick columns from.
    Text may then be missing, for `prepare` to fill. With `keep_categories`, a series of categories
    or of large ids stays a series. A label is neither padded nor rounded.
    """
    if isinstance(leaf, np.ndarray) and leaf.ndim and leaf.dtype == object:
        leaf = _from_objects(leaf, stack_vectors=not (keep_frames or is_label))
    if isinstance(leaf, np.ndarray):
        return _array(leaf) if leaf.ndim else None
    if isinstance(leaf, Tensor):
        return _tensor(leaf) if leaf.ndim else None
    if isinstance(leaf, Ragged):
        return Reader(len(leaf), leaf.__getitem__) if is_label else _ragged(leaf)
    if type(leaf) in (list, tuple, range):
        return _sequence(leaf, keep_missing=keep_frames, is_exact=is_label or keep_categories)
    if frames.is_tabular(leaf):
        table = frames.wrap(leaf)
        if frames.is_frame(table):
            if keep_frames:
                return _frame(table)
        elif keep_categories and frames.kind_of(table) == "category" and not table.null_count():
            return _frame(table)  # With nulls it could not be an input.
        elif keep_categories and not is_label and frames.is_rounded(table):
            return _frame(table)
        return _labels(table) if is_label else _tabular(table, keep_missing=keep_frames)
    if arrays.is_sparse_matrix(leaf):
        matrix = leaf.tocsr()
        return Reader(leaf.shape[0], lambda index: arrays.from_array(matrix[index].toarray()))
    if isinstance(leaf, Chunks):
        return _stored(leaf, len(leaf))
    if arrays.is_array_like(leaf) and leaf.shape:
        return _stored(leaf, leaf.shape[0])
    return None


def _frame(table: _T) -> Reader:
    """Return a reader that gives rows as a frame or a series of the same library."""
    texts = [series for series in frames.series_of(table) if frames.kind_of(series) == "text"]

    def lengths(index: Index) -> Array:
        return np.asarray(sum(_text_lengths(series, index) for series in texts))

    return Reader(
        len(table), lambda index: _pick(table, index).to_native(), lengths if texts else None
    )


def _ragged(rows: Ragged) -> Reader:
    def read(index: Index) -> Tensor:
        batch = rows[index].padded()
        return batch if isinstance(batch, Tensor) else arrays.from_array(batch)

    return Reader(len(rows), read, lambda index: rows.offsets[1:][index] - rows.offsets[:-1][index])


def _dense(column: Tensor | Array, read: Callable[[Index], Tensor]) -> Reader:
    read_pinned = functools.partial(take_pinned, column) if is_pinnable(column) else None
    return Reader(column.shape[0], read, None, read_pinned)


def _from_objects(array: Array, *, stack_vectors: bool = False) -> Array | list[Any]:
    """Turn an array of objects into a list, or into a matrix if it holds equally long vectors."""
    array = arrays.fill_masked(array)
    if not array.size and array.ndim == 1:
        return np.empty(0)
    if array.ndim > 1 and not all(isinstance(item, NUMBERS) for item in array.flat):
        return array
    items: list[Any] = array.tolist()
    is_vector = (
        type(x) is np.ndarray and x.ndim == 1 and arrays.is_numeric(x.dtype) for x in items
    )
    if stack_vectors and all(is_vector) and len(set(map(len, items))) == 1:
        return arrays.from_numbers(items)
    return items


def _array(array: Array) -> Reader:
    if type(array) is not np.ndarray:
        array = arrays.fill_masked(array)  # At once, so that every batch has one dtype.
    if arrays.is_numeric(array.dtype):
        return _dense(array, lambda index: arrays.from_array(take(array, index)))
    if array.ndim == 1 and arrays.holds_text(array):
        return _text(len(array), lambda index: array[index].tolist())
    return Reader(len(array), lambda index: take(array, index))  # Dates, say, kept beside results.


def _tensor(tensor: Tensor) -> Reader:
    if tensor.is_nested:
        return _ragged(Ragged(tensor.unbind()))
    if tensor.layout is torch.strided:
        return _dense(tensor, lambda index: take(tensor, index))

    # Indexing a sparse tensor reads all of it, so each row's entries are found by offsets.
    entries = tensor.to_sparse_coo().coalesce()
    offsets = np.searchsorted(entries.indices()[0].cpu().numpy(), np.arange(len(tensor) + 1))
    values = assemble(entries.values(), offsets, None, 0)
    places = assemble(entries.indices()[1:].T, offsets, None, 0)

    def read(index: Index) -> Tensor:
        picked = values[index]
        rows = torch.from_numpy(np.repeat(np.arange(count(index)), picked.lengths))
        batch: Tensor = picked.values.new_zeros(count(index), *tensor.shape[1:])
        batch[(rows.to(batch.device), *places[index].values.T)] = picked.values
        return batch

    return Reader(len(tensor), read)


def _sequence(items: Sequence[Any], *, keep_missing: bool, is_exact: bool) -> Reader:
    if is_text(items) or (items == [] and keep_missing):
        return _text(len(items), lambda index: take(items, index))
    if isinstance(items, range) or items == [] or is_values(items):
        return _array((arrays.exact_numbers if is_exact else arrays.from_numbers)(items))
    present = [item for item in items if not is_missing(item)]
    if len(present) < len(items) and is_values(present):
        if not keep_missing or (present and not is_text(present)):
            raise LeafError(ValueError, "has missing values. Fill them in or drop those rows.")
        texts = [None if is_missing(item) else item for item in items]
        return Reader(
            len(texts),
            lambda index: take(texts, index),
            lambda index: np.array([len(text or "") for text in take(texts, index)], np.int64),
        )
    return Reader(len(items), lambda index: take(items, index))  # Paths or images, for `prepare`.


def _text(rows: int, fetch: Callable[[Index], list[Any]]) -> Reader:
    def read(index: Index) -> list[str]:
        return [row.decode() if isinstance(row, bytes) else str(row) for row in fetch(index)]

    return Reader(rows, read, lambda index: np.array([len(row) for row in fetch(index)], np.int64))


def _stored(source: Indexable, rows: int) -> Reader:
    """Return the reader of an array on disk or a `Chunks`, whose first row shows what it holds."""

    def fetch(index: Index) -> Any:
        return source[index] if isinstance(source, Chunks) else take(source, index)

    def read(index: Index) -> Any:
        values = fetch(index)
        if isinstance(values, np.ndarray) and arrays.is_numeric(values.dtype):
            return arrays.from_array(values, copy=not values.flags.owndata)
        if isinstance(values, Tensor):
            return subclasses.clone(values)
        if not is_values(values):
            return values
        values = arrays.exact_numbers(values)
        return arrays.from_array(values) if arrays.is_numeric(values.dtype) else values

    if rows and isinstance(fetch(slice(0, 1))[0], str | bytes):
        return _text(rows, lambda index: list(fetch(index)))
    return Reader(rows, read)


def _tabular(table: Table, *, keep_missing: bool = False) -> Reader:
    """Return a reader that gives a frame's or a series' rows as a tensor, or as a list of text."""
    if frames.is_frame(table):
        blocks, dtype = frames.to_blocks(table)
        width = frames.width_of(blocks)

        def read(index: Index) -> Tensor:
            matrix = np.empty((count(index), width), dtype)
            return arrays.from_array(frames.side_by_side([b[index] for b in blocks], matrix))

        def read_pinned(index: Index) -> Tensor:
            matrix = empty_pinned((count(index), width), dtype)
            frames.side_by_side([block[index] for block in blocks], matrix.numpy())
            return matrix

        return Reader(len(table), read, None, read_pinned if dtype in TORCH_DTYPES else None)

    kind = frames.kind_of(table)
    if kind == "text":
        has_nulls = table.null_count() > 0
        if has_nulls and not keep_missing:
            row = table.is_null().to_numpy().argmax()
            raise LeafError(
                ValueError,
                f'has no text in row {row}. Fill the nulls with "", here or in prepare=.',
            )

        def read_text(index: Index) -> list[Any]:
            rows = _pick(table, index)
            return list(frames.values_of(rows)) if has_nulls else rows.to_list()

        return Reader(len(table), read_text, lambda index: _text_lengths(table, index))
    if kind == "list" and frames.lists_mappings(table):
        return Reader(len(table), lambda index: list(map(list, _pick(table, index).to_list())))
    if kind == "other":
        reader = reader_for(table.to_numpy(), keep_frames=keep_missing)
        assert reader is not None
        return reader
    (block,), dtype = frames.to_blocks(table)
    if dtype == np.float64 and frames.is_rounded(table):
        raise arrays.would_round()
    return _array(block)


def _labels(table: Table) -> Reader:
    """Return the reader of a label column, which neither rounds ids nor turns them into codes."""
    if frames.is_frame(table):
        frames.check_matrix(table)
        return _tabular(table)
    with suppress(LeafError):
        if frames.is_exact(table):
            return _tabular(table)
    values = frames.values_of(table)
    return Reader(len(values), lambda index: take(values, index))


def _pick(table: _T, index: Index) -> _T:
    if isinstance(index, slice) or not len(index):
        return table[index if isinstance(index, slice) else slice(0, 0)]
    # Arrow joins all its chunks to gather, so it is first cut to the span that is wanted.
    first = int(index.min())
    return table[first : int(index.max()) + 1][index - first]


def _text_lengths(series: Series, index: Index) -> Array:
    return np.asarray(_pick(series, index).str.len_chars().fill_null(0).to_numpy(), np.int64)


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
