"""`DatasetSource`, the source over a map-style Dataset."""

from collections import deque
from typing import Any, Protocol, TypeGuard

import numpy as np
from torch.utils.data import IterableDataset, Subset, TensorDataset

from torchferry._batch.collate import collate
from torchferry._batch.index import Index, count, positions
from torchferry._convert.arrays import Array
from torchferry._data.columns import Columns
from torchferry._data.fingerprint import dataset_fingerprint
from torchferry._data.source import IndexedSource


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
    """The first `rows` items of a Dataset, read in this process and collated as by a DataLoader."""

    def __init__(self, dataset: Any, rows: int | None = None) -> None:
        self.dataset = dataset
        self.rows = len(dataset) if rows is None else rows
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
