"""`Columns`, the source over data that lines up row by row, and a reader for each kind."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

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
from torchferry._convert import arrays, frames
from torchferry._convert.arrays import Array
from torchferry._convert.dtypes import TORCH_DTYPES
from torchferry._convert.frames import Frame, Series, Table
from torchferry._convert.values import NUMBERS, is_missing, is_text, is_values
from torchferry._data.samples import RowsSource
from torchferry._data.source import IndexedSource, Reading
from torchferry.tree import _spec
from torchferry.tree._paths import LeafError

Read = Callable[[Index], Any]


class Reader(NamedTuple):
    """The methods of an `IndexedSource`, for one column. `read` stands in for the last three."""

    rows: int
    read: Read
    lengths: Read | None = None
    read_pinned: Read | None = None  # It saves a copy on the way to an accelerator.
    peek: Read | None = None
    content: Read | None = None


class Columns(IndexedSource):
    """A tree of columns of one length. Scalars, strings and `None` go whole to each batch.

    With `has_label`, only the inputs' lengths count: long file names cost the model nothing.
    """

    def __init__(self, data: Any, reading: Reading = Reading()) -> None:  # noqa: B008
        self._reading = reading
        # Here a tuple of lists is several columns, though elsewhere it would be one matrix.
        is_several = type(data) is tuple and all(type(item) is list for item in data)
        self._leaves, self._spec = _spec.split(
            data, lambda part: is_column(part) and not (is_several and part is data)
        )
        self._labels = _labels_in(data, self._spec, reading) if reading.has_label else []
        self._sources: dict[int, RowsSource] = {}  # Of the leaves that are `Rows`.
        self._readers = [self._reader(number, leaf) for number, leaf in enumerate(self._leaves)]
        columns = {number: reader for number, reader in enumerate(self._readers) if reader}
        if not columns:
            raise TypeError(
                f"data is a {type(data).__name__} that holds no rows. Give an array, a tensor, a "
                "frame, a list of strings, a tuple or mapping of those, a Dataset or a loader."
            )
        first = min(columns)
        self._length = columns[first].rows
        for number, reader in columns.items():
            if reader.rows != self._length:
                raise ValueError(
                    f"{self._name(number)} has {reader.rows} rows but {self._name(first)} has "
                    f"{self._length}. Columns must line up row by row. If one is a value that all "
                    "rows share, give it to the model with functools.partial."
                )
        inputs = [reader for number, reader in columns.items() if number not in self._labels]
        self._length_readers = [reader.lengths for reader in inputs if reader.lengths]
        self.varies = bool(self._length_readers)
        self.reads_files = any(source.reads_files for source in self._sources.values())
        self.is_deterministic = all(source.is_deterministic for source in self._sources.values())

    def _reader(self, number: int, leaf: Any) -> Reader | None:
        if isinstance(leaf, Rows):
            source = self._sources[number] = RowsSource(leaf, self._reading)
            lengths = source.lengths if source.varies else None
            content = source.content if source.reads_files else None
            return Reader(len(source), source.take, lengths, peek=source.peek, content=content)
        try:
            return reader_for(leaf, self._reading, is_label=number in self._labels)
        except LeafError as error:
            raise error.at(self._name(number)) from None

    @property
    def data(self) -> Any:
        return _spec.build(self._spec, self._leaves)

    def __len__(self) -> int:
        return self._length

    def take(self, rows: Index, pin: bool = False) -> Any:
        return self._read(rows, "read_pinned" if pin else "read")

    def peek(self, rows: Index) -> Any:
        return self._read(rows, "peek")

    def content(self, rows: Index) -> Any:
        """Files count by their bytes, and ragged rows without their batch's padding."""
        differs = any(reader and reader.content for reader in self._readers)
        return self._read(rows, "content") if differs else None

    def _read(self, rows: Index, method: Literal["read", "read_pinned", "peek", "content"]) -> Any:
        values: list[Any] = []
        try:
            for reader, leaf in zip(self._readers, self._leaves, strict=True):
                read = reader and (getattr(reader, method) or reader.read)
                values.append(read(rows) if read else own_copy(leaf))
        except LeafError as error:
            raise error.at(self._name(len(values))) from None
        return _spec.build(self._spec, values)

    def lengths(self, rows: Index) -> Array:
        if not self.varies:
            return super().lengths(rows)
        return np.asarray(sum(read(rows) for read in self._length_readers))

    def announce(self, rows: Index) -> int:
        return max([source.announce(rows) for source in self._sources.values()], default=0)

    def options(self) -> dict[str, object]:
        return {
            f"{name} of {self._name(number)}": value
            for number, source in self._sources.items()
            for name, value in source.options().items()
        }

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
            if frames.is_tabular(leaf) and number not in self._labels
        }
        found = encoding_of(tables, by_name=self._reading.is_raw)
        for number, source in self._sources.items():
            found |= source.encoding(self._name(number))
        return found

    def _name(self, number: int) -> str:
        return f"data{_spec.paths(self._spec)[number]}"


def _labels_in(data: Any, spec: _spec.Spec, reading: Reading) -> list[int]:
    """Return the numbers of the leaves under "labels", or else of those not in the first item."""
    paths = enumerate(_spec.paths(spec))
    if not reading.is_raw and isinstance(data, Mapping) and "labels" in data:
        return [number for number, path in paths if path[0] == "labels"]
    return [number for number, path in paths if path and path[0] != spec.keys[0]]


def _kind(leaf: object) -> object:
    """Return a leaf's type, but one kind for all frames, so that their encodings are compared."""
    return "table" if type(leaf) is not np.ndarray and frames.is_tabular(leaf) else type(leaf)


def reader_for(leaf: Any, reading: Reading, is_label: bool = False) -> Reader | None:
    """Return the reader of a column, or `None` for a value that all rows share.

    Read raw, a frame stays a frame, for `prepare` to pick columns from, and text may be missing,
    for `prepare` to fill. A label is neither padded, nor rounded, nor turned into codes.
    """
    if isinstance(leaf, np.ndarray) and leaf.ndim and leaf.dtype == object:
        leaf = _from_objects(leaf, stack_vectors=not (reading.is_raw or is_label))
    if isinstance(leaf, np.ndarray):
        return _array(leaf) if leaf.ndim else None
    if isinstance(leaf, Tensor):
        return _tensor(leaf) if leaf.ndim else None
    if isinstance(leaf, Ragged):
        return Reader(len(leaf), leaf.__getitem__) if is_label else _ragged(leaf)
    if type(leaf) in (list, tuple, range):
        is_exact = is_label or (reading.is_raw and reading.has_label)
        return _sequence(leaf, keep_missing=reading.is_raw, is_exact=is_exact)
    if frames.is_tabular(leaf):
        table = frames.wrap(leaf)
        if reading.is_raw and _stays_tabular(table, reading.has_label, is_label):
            return _picked(table, lambda rows: rows.to_native())
        if frames.is_frame(table):
            return _matrix(table, is_label)
        return _label_series(table) if is_label else _series(table, keep_missing=reading.is_raw)
    if arrays.is_sparse_matrix(leaf):
        matrix = leaf.tocsr()
        return Reader(leaf.shape[0], lambda index: arrays.from_array(matrix[index].toarray()))
    if isinstance(leaf, Chunks):
        return _stored(len(leaf), leaf.__getitem__)
    if arrays.is_array_like(leaf) and leaf.shape:
        return _stored(leaf.shape[0], functools.partial(take, leaf))
    return None


def _from_objects(array: Array, *, stack_vectors: bool) -> Array | list[Any]:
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
    return _as_is(array)  # Dates, say, kept beside results.


def _tensor(tensor: Tensor) -> Reader:
    if tensor.is_nested:
        return _ragged(Ragged(tensor.unbind()))
    if tensor.layout is torch.strided:
        return _dense(tensor, functools.partial(take, tensor))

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


def _dense(column: Tensor | Array, read: Read) -> Reader:
    read_pinned = functools.partial(take_pinned, column) if is_pinnable(column) else None
    return Reader(column.shape[0], read, read_pinned=read_pinned)


def _as_is(column: Sequence[Any] | Array) -> Reader:
    return Reader(len(column), functools.partial(take, column))


def _ragged(rows: Ragged) -> Reader:
    def lengths(index: Index) -> Any:
        return rows.offsets[1:][index] - rows.offsets[:-1][index]

    return Reader(
        len(rows), lambda index: _as_tensor(rows[index].padded()), lengths, content=rows.__getitem__
    )


def _sequence(items: Sequence[Any], *, keep_missing: bool, is_exact: bool) -> Reader:
    if is_text(items) or (items == [] and keep_missing):
        return _text(len(items), functools.partial(take, items))
    if isinstance(items, range) or is_values(items):
        return _array(arrays.exact_numbers(items) if is_exact else arrays.from_numbers(items))
    present = [item for item in items if not is_missing(item)]
    if len(present) == len(items) or not is_values(present):
        return _as_is(items)  # Paths or images, for `prepare`.
    if not keep_missing or (present and not is_text(present)):
        raise LeafError(ValueError, "has missing values. Fill them in or drop those rows.")
    texts = [None if is_missing(item) else item for item in items]
    return _text(len(texts), functools.partial(take, texts))


def _text(rows: int, fetch: Read) -> Reader:
    """Return the reader of strings or bytes, among which `None` stays as it is."""

    def read(index: Index) -> list[str | None]:
        texts = (row.decode() if isinstance(row, bytes) else row for row in fetch(index))
        return [None if text is None else str(text) for text in texts]

    return Reader(rows, read, lambda at: np.array([len(row or "") for row in fetch(at)], np.int64))


def _stored(rows: int, fetch: Read) -> Reader:
    """Return the reader of an array on disk or a `Chunks`, whose first row shows what it holds."""

    def read(index: Index) -> Any:
        values = fetch(index)
        return _as_tensor(arrays.exact_numbers(values) if is_values(values) else values)

    holds_text = rows and isinstance(fetch(slice(0, 1))[0], str | bytes)
    return _text(rows, fetch) if holds_text else Reader(rows, read)


def _as_tensor(values: Any) -> Any:
    is_numbers = isinstance(values, np.ndarray) and arrays.is_numeric(values.dtype)
    return arrays.from_array(values) if is_numbers else values


def _stays_tabular(table: Table, has_label: bool, is_label: bool) -> bool:
    """Whether `prepare` gets these rows as a frame or a series."""
    if frames.is_frame(table):
        return True
    if not has_label:
        return False
    # Only `prepare` knows whether these are inputs, which become codes or floats, or ids.
    if frames.kind_of(table) == "category":
        return not table.null_count()  # With nulls it could not be an input.
    return not is_label and frames.is_rounded(table)


def _picked(table: Table, convert: Callable[[Any], Any]) -> Reader:
    """Return a reader that picks rows of a frame or a series, and converts only those."""
    texts = [series for series in frames.series_of(table) if frames.kind_of(series) == "text"]

    def lengths(index: Index) -> Array:
        sizes = [_pick(text, index).str.len_chars().fill_null(0).to_numpy() for text in texts]
        return np.asarray(np.sum(sizes, axis=0), np.int64)

    return Reader(len(table), lambda at: convert(_pick(table, at)), lengths if texts else None)


def _pick(table: Table, index: Index) -> Any:
    if isinstance(index, slice) or not len(index):
        return table[index if isinstance(index, slice) else slice(0, 0)]
    # Arrow joins all its chunks to gather, so it is first cut to the span that is wanted.
    first = int(index.min())
    return table[first : int(index.max()) + 1][index - first]


def _matrix(frame: Frame, is_label: bool) -> Reader:
    """Return a reader that gives a frame's rows as one tensor."""
    if is_label:
        frames.check_matrix(frame)
    blocks, dtype = frames.to_blocks(frame)
    width = frames.width_of(blocks)

    def read(index: Index) -> Tensor:
        matrix = np.empty((count(index), width), dtype)
        return arrays.from_array(frames.side_by_side([block[index] for block in blocks], matrix))

    def read_pinned(index: Index) -> Tensor:
        matrix = empty_pinned((count(index), width), dtype)
        frames.side_by_side([block[index] for block in blocks], matrix.numpy())
        return matrix

    return Reader(len(frame), read, read_pinned=read_pinned if dtype in TORCH_DTYPES else None)


def _series(series: Series, *, keep_missing: bool = False) -> Reader | None:
    """Return a reader that gives a series' rows as a tensor, or as a list of text or of chats."""
    kind = frames.kind_of(series)
    if kind == "text" and not series.null_count():
        return _picked(series, lambda rows: rows.to_list())
    if kind == "text" and keep_missing:
        return _picked(series, lambda rows: list(frames.values_of(rows)))
    if kind == "text":
        row = series.is_null().to_numpy().argmax()
        raise LeafError(
            ValueError, f'has no text in row {row}. Fill the nulls with "", here or in prepare=.'
        )
    if kind == "list" and frames.lists_mappings(series):
        return _picked(series, lambda rows: list(map(list, rows.to_list())))
    if kind == "other":
        return reader_for(series.to_numpy(), Reading(is_raw=keep_missing))
    (block,), _ = frames.to_blocks(series)
    return _array(block)


def _label_series(series: Series) -> Reader | None:
    with suppress(LeafError):
        if frames.is_exact(series):
            return _series(series)
    return _as_is(frames.values_of(series))
