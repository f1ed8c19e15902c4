"""A dataset that loads each item once."""

import copy
import io
import operator
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from torchferry._base.options import check_callable
from torchferry._batches.sources import is_dataset
from torchferry._transfer.convert import to_tensor
from torchferry._transfer.devices import CPU, Device, as_device
from torchferry._transfer.dtypes import NUMPY_DTYPES
from torchferry._transfer.move import to_device
from torchferry._transfer.values import is_values
from torchferry.tree._nodes import node_of
from torchferry.tree._walk import apply

_ABSENT = object()


class CachedDataset(Dataset[Any]):
    """Loads each item of a deterministic dataset once, and keeps it on `device`.

    Every access gives a copy, and runs `transform` on its first field. A CPU cache also fills
    and lasts under DataLoader workers, through a private temporary file.

    >>> cached = CachedDataset([(torch.zeros(1), "a")], transform=lambda x: x.add_(1))
    >>> cached[0], cached[0]
    ((tensor([1.]), 'a'), (tensor([1.]), 'a'))
    """

    def __init__(
        self,
        dataset: Any,
        *,
        transform: Callable[[Any], Any] | None = None,
        device: Device = "cpu",
    ) -> None:
        if not is_dataset(dataset):
            raise TypeError(f"CachedDataset needs len() and indexing; {type(dataset)} lacks them.")
        check_callable(transform=transform)
        self.dataset, self.transform = dataset, transform
        self._device = as_device(device)
        self._items: dict[int, Any] = {}
        self._shelf = _Shelf(len(dataset)) if self._device in (CPU, None) else None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        number = range(len(self))[operator.index(index)]
        item = self._shared(number) if get_worker_info() else self._kept(number)
        if self.transform is None:
            return item
        node = node_of(type(item))
        if node is None or (type(item) is list and is_values(item)):
            return self.transform(item)
        keys, (first, *others), rest = node.split(item)
        return node.build(type(item), keys, [self.transform(first), *others], rest)

    def _kept(self, number: int) -> Any:
        if number not in self._items:
            item = self._shelf.get(number) if self._shelf else _ABSENT
            self._items[number] = self._load(number) if item is _ABSENT else item
        return _copy(self._items[number])

    def _shared(self, number: int) -> Any:
        if self._shelf is None:
            raise RuntimeError(
                f"A cache on {self._device} cannot be used by DataLoader workers. "
                'Set num_workers=0, or cache with device="cpu".'
            )
        if number in self._items:
            return _copy(self._items[number])
        item = self._shelf.get(number)
        if item is _ABSENT:
            item = self._load(number)
            self._shelf.put(number, item)
        return item

    def _load(self, number: int) -> Any:
        item = _copy(self.dataset[number])  # The dataset may reuse a buffer, or give a view.
        return to_device(item if self._shelf else to_tensor(item), self._device)


def _copy(item: Any) -> Any:
    def copy_leaf(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)

    return apply(copy_leaf, item, is_values)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Tensors travel as arrays, which unpickle many times faster."""
        is_ordinary = type(value) is Tensor and value.layout is torch.strided
        if is_ordinary and value.dtype in NUMPY_DTYPES and not value.requires_grad:
            return torch.from_numpy, (value.numpy(force=True),)
        return NotImplemented


class _Shelf:
    """Where workers leave items for each other: one file, and its offsets in shared memory.

    Only this user can open the file, and only this program writes it, so it may hold pickles.
    If it is gone or the disk is full, an item is simply loaded again.
    """

    def __init__(self, size: int) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="torchferry-cache-")
        os.close(descriptor)
        self._offsets = torch.full((size,), -1, device=CPU).share_memory_()
        weakref.finalize(self, _remove, self._path, os.getpid())

    def get(self, number: int) -> Any:
        offset = int(self._offsets[number])
        if offset >= 0:
            with suppress(FileNotFoundError), open(self._path, "rb") as file:
                file.seek(offset)
                return pickle.load(file)
        return _ABSENT

    def put(self, number: int, item: Any) -> None:
        record = io.BytesIO()
        _Pickler(record, pickle.HIGHEST_PROTOCOL).dump(item)
        with (
            suppress(OSError),
            open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "wb", 0) as file,
        ):
            # One appending write is not interleaved with another worker's.
            if file.write(record.getbuffer()) == record.tell():
                self._offsets[number] = file.tell() - record.tell()


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(FileNotFoundError):
            os.unlink(path)
