"""The sources over a map-style Dataset, and over a Hugging Face one as its Arrow table."""

import functools
import sys
from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from torchferry._batch.collate import collate
from torchferry._batch.digest import dataset_fingerprint
from torchferry._batch.index import Index, count, positions
from torchferry._convert.arrays import Array
from torchferry._data.columns import Columns
from torchferry._data.source import IndexedSource, Reading

if TYPE_CHECKING:
    import pyarrow

_GATHERED_AT_ONCE = 2**16


class MapStyle(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def is_dataset(data: object) -> TypeGuard[MapStyle]:
    if isinstance(data, IterableDataset | deque):
        return False
    return hasattr(type(data), "__getitem__") and hasattr(type(data), "__len__")


def holds_tensors(dataset: object) -> bool:
    """Whether this is a stock TensorDataset, or a Subset of one, which one index can gather."""
    return type(dataset.dataset if type(dataset) is Subset else dataset) is TensorDataset


class DatasetSource(IndexedSource):
    """The items of a Dataset, read in this process and collated as by a DataLoader."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.rows = len(dataset)
        self._tensors: Columns | None = None
        self._subset: Array | None = None
        if holds_tensors(dataset):
            if type(dataset) is Subset:
                # Indexing a range settles negative numbers, and refuses those beyond the end.
                indices = np.asarray(dataset.indices, np.int64)
                dataset = dataset.dataset
                self._subset = np.arange(len(dataset))[indices]
            self._tensors = Columns(tuple(dataset.tensors))

    def __len__(self) -> int:
        return self.rows

    def take(self, rows: Index, pin: bool = False) -> Any:
        if self._tensors is not None:
            return self._tensors.take(rows if self._subset is None else self._subset[rows], pin)
        if not count(rows):
            return None
        numbers = positions(rows).tolist()
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return collate(fetch_many(numbers) if fetch_many else [self.dataset[i] for i in numbers])

    def targets(self) -> Any:
        return None if self._tensors is None else self._tensors.targets()

    @property
    def data(self) -> Any:
        return self.dataset

    def fingerprint(self) -> str:
        return dataset_fingerprint(self.dataset)


def is_arrow_dataset(data: Any) -> bool:
    """Whether this is a Dataset whose items are just the values in its table."""
    if type(data) is not getattr(sys.modules.get("datasets"), "Dataset", None):
        return False
    decodes = sys.modules["datasets.features.features"].require_decoding
    is_plain = data.format["type"] is None and {*data.format["columns"]} == {*data.column_names}
    return is_plain and bool(data.column_names) and not any(map(decodes, data.features.values()))


def arrow_table_of(data: Any) -> "pyarrow.Table | None":
    """Return such a Dataset's table. It is copied only if it was shuffled, filtered or the like."""
    if not is_arrow_dataset(data):
        return None
    table = _Table(data, data.column_names)
    if table.order is None or not len(data):
        return table.take(slice(0, len(data)))
    starts = range(0, len(data), _GATHERED_AT_ONCE)
    parts = [table.take(slice(start, start + _GATHERED_AT_ONCE)) for start in starts]
    return sys.modules["pyarrow"].concat_tables(parts)


class _Table:
    """Some columns of a Dataset, in the order of its index mapping.

    The Dataset's own indexing gathers shuffled rows one by one, which takes several times as long.
    """

    def __init__(self, dataset: Any, names: Collection[str]) -> None:
        self._table = dataset.data.table.select(names)
        self.order = None if dataset._indices is None else dataset._indices.column(0).to_numpy()

    @functools.cached_property
    def _chunks(self) -> tuple[list[Any], Array]:
        batches = [batch for batch in self._table.to_batches() if len(batch)]
        return batches, np.cumsum([0, *map(len, batches)])

    def take(self, rows: Index) -> "pyarrow.Table":
        if self.order is not None:
            rows = self.order[rows].astype(np.int64)
        if isinstance(rows, slice) or not len(rows):
            return self._table[rows if isinstance(rows, slice) else slice(0, 0)]
        # Arrow would join all its chunks to gather, and they may be larger than memory.
        batches, starts = self._chunks
        order = np.argsort(rows, kind="stable")
        rising = rows[order]
        numbers, firsts = np.unique(np.searchsorted(starts, rising, "right") - 1, return_index=True)
        parts = [
            batches[number].slice(run[0] - starts[number], 1)
            if len(run) == 1
            else batches[number].take(run - starts[number])
            for number, run in zip(numbers, np.split(rising, firsts[1:]), strict=True)
        ]
        return self._table.from_batches(parts).take(np.argsort(order))


class ArrowDatasetSource(DatasetSource):
    """Gives the batches that collating its items would, but reads them column by column."""

    is_deterministic = True

    def __init__(self, dataset: Any, reading: Reading) -> None:
        super().__init__(dataset)
        self._names = dataset.column_names
        # If one is missing, its error should list all that there are.
        if reading.columns and reading.columns <= set(self._names):
            self._names = [name for name in self._names if name in reading.columns]
        schema = dataset.data.schema
        self._texts = [
            name
            for name in self._names
            if _is_text(schema.field(name).type) and not (reading.has_label and name == "labels")
        ]
        self.varies = bool(self._texts)

    @functools.cached_property
    def _tables(self) -> tuple[_Table, _Table]:
        return _Table(self.dataset, self._names), _Table(self.dataset, self._texts)

    def take(self, rows: Index, pin: bool = False) -> Any:
        if not count(rows):
            return None
        table = self._tables[0].take(rows)
        return {name: _collated(name, table[name]) for name in self._names}

    def peek(self, rows: Index) -> Any:
        """Take the unused columns too, if they can be collated: stored fingerprints cover them."""
        try:
            return ArrowDatasetSource(self.dataset, Reading()).take(rows)
        except (TypeError, ValueError):
            return self.take(rows)

    def lengths(self, rows: Index) -> Array:
        if not self.varies:
            return super().lengths(rows)
        import pyarrow.compute

        columns = self._tables[1].take(rows).columns
        lengths = [pyarrow.compute.utf8_length(text).fill_null(0).to_numpy() for text in columns]
        return np.asarray(np.sum(lengths, axis=0), np.int64)

    def __getstate__(self) -> dict[str, Any]:
        # A Dataset on disk is pickled as its paths, but a table would be as its values.
        return {key: value for key, value in vars(self).items() if key != "_tables"}


def _is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string")


def _collated(name: str, column: Any) -> Any:
    """Return one column of a batch as default collation of its items would give it."""
    types = sys.modules["pyarrow"].types
    values = column.combine_chunks()
    shape = [len(column)]
    kind = values.type
    if (types.is_list(kind) or types.is_fixed_size_list(kind)) and not values.null_count:
        sizes = values.value_lengths().to_numpy()
        if sizes[0] and (sizes == sizes[0]).all():
            values = values.flatten()
            shape = [*shape, int(sizes[0])]
    is_float = types.is_floating(values.type)
    if (is_float or types.is_signed_integer(values.type)) and not values.null_count:
        # Items hold Python's numbers, which have 64 bits.
        numbers = values.to_numpy().astype(np.float64 if is_float else np.int64)
        return torch.from_numpy(numbers.reshape(shape))
    items = column.to_pylist()
    if _is_text(kind) and not column.null_count:
        return items
    return collate([{name: item} for item in items])[name]
