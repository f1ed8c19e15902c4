"""A dataset that loads each item once."""

import copy
import operator
import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from torchferry._base.options import check_callable
from torchferry._base.pickling import public_call
from torchferry._convert.devices import CPU, Device, as_device
from torchferry._convert.dtypes import NUMPY_DTYPES
from torchferry._convert.move import to_device
from torchferry._convert.subclasses import clone
from torchferry._convert.tensors import to_tensor
from torchferry._convert.values import is_values
from torchferry._data.dataset import MapStyle, is_dataset
from torchferry.tree._nodes import node_of
from torchferry.tree._walk import apply

_ABSENT = object()
_FILE_LIMIT = 2**40


class CachedDataset(Dataset[Any]):
    """Loads each item of a deterministic dataset once, and keeps it on `device`.

    Every access gives a copy, and runs `transform` on its first field. A CPU cache also fills
    and lasts under DataLoader workers, through private temporary files.

    >>> cached = CachedDataset([(torch.zeros(1), "a")], transform=lambda x: x.add_(1))
    >>> cached[0], cached[0]
    ((tensor([1.]), 'a'), (tensor([1.]), 'a'))
    """

    def __init__(
        self,
        dataset: MapStyle,
        *,
        transform: Callable[[Any], Any] | None = None,
        device: Device = "cpu",
    ) -> None:
        if not is_dataset(dataset):
            raise TypeError(f"CachedDataset needs len() and indexing; {type(dataset)} lacks them.")
        check_callable(transform=transform)
        self.dataset = dataset
        self.transform = transform
        self._device = as_device(device)
        self._items: dict[int, Any] = {}
        self._shelf = _Shelf(len(dataset)) if self._device in (CPU, None) else None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        number = range(len(self))[operator.index(index)]
        item = self._in_worker(number) if get_worker_info() else self._in_main_process(number)
        if self.transform is None:
            return item
        node = node_of(type(item))
        if node is None or (type(item) is list and is_values(item)):
            return self.transform(item)
        keys, (first, *others), rest = node.split(item)
        return node.build(type(item), keys, [self.transform(first), *others], rest)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A worker that is being spawned must share our files. Any other copy gets its own.
        if type(self) is not CachedDataset or get_spawning_popen() is not None:
            return super().__reduce_ex__(protocol)
        options = {"transform": self.transform, "device": self._device}
        return *public_call("CachedDataset", self.dataset, **options), {"_items": self._items}

    def _in_main_process(self, number: int) -> Any:
        if number not in self._items:
            item = self._shelf.get(number) if self._shelf else _ABSENT
            self._items[number] = self._load(number) if item is _ABSENT else item
        return _copy(self._items[number])

    def _in_worker(self, number: int) -> Any:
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
        return clone(leaf) if isinstance(leaf, Tensor) else copy.deepcopy(leaf)

    return apply(copy_leaf, item, is_values)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle tensors as arrays, which unpickle many times faster."""
        is_ordinary = type(value) is Tensor and value.layout is torch.strided
        if is_ordinary and value.dtype in NUMPY_DTYPES and not value.requires_grad:
            return torch.from_numpy, (value.numpy(force=True),)
        return NotImplemented


class _Shelf:
    """Temporary files through which DataLoader workers share items, indexed in shared memory.

    Each process has a file of its own, because appends to one are not atomic on Windows. Only this
    user can open the folder, and only this program writes there, so it may hold pickles. If it is
    gone or the disk is full, an item is simply loaded again.
    """

    def __init__(self, size: int) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="torchferry-cache-"))
        # The writer's process id and the offset share one number, which no reader can see half of.
        self._places = torch.full((size,), -1, device=CPU).share_memory_()
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def get(self, number: int) -> Any:
        writer, offset = divmod(int(self._places[number]), _FILE_LIMIT)
        if writer >= 0:
            with suppress(FileNotFoundError), (self._folder / str(writer)).open("rb") as file:
                file.seek(offset)
                return pickle.load(file)
        return _ABSENT

    def put(self, number: int, item: Any) -> None:
        writer = os.getpid()
        with suppress(OSError):
            with (self._folder / str(writer)).open("ab") as file:
                offset = file.tell()
                _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(item)
            if offset < _FILE_LIMIT and writer * _FILE_LIMIT < 2**63:
                self._places[number] = writer * _FILE_LIMIT + offset


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
