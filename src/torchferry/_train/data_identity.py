"""What counts of a run's data in its identity: the rows, and not where or how they are loaded."""

import os
import sys
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import DataLoader

from torchferry._batch.rows import Rows
from torchferry._convert import frames
from torchferry._data.batches import Batches
from torchferry._data.cache import CachedDataset
from torchferry._data.iterable import Windows
from torchferry._data.loaders import Cycle
from torchferry._store.keys import row_keys
from torchferry._train.loop import Loop
from torchferry._train.state import State

_HASHED_ROWS = 4096


def loader_parts(loader: Any) -> dict[str, object]:
    """Return, by name, what decides the batches of a loader."""
    if isinstance(loader, Cycle):
        return loader_parts(loader._loader)
    if isinstance(loader, Batches):
        names = ["batch_size", "shuffle", "drop_last"]
        data = getattr(loader._rows, "data", loader._rows)
    elif isinstance(loader, DataLoader):
        names = ["batch_size", "drop_last", "collate_fn"]
        names.append("sampler" if loader.batch_size else "batch_sampler")
        data = loader.dataset
    else:
        return {"data": loader}
    return {"data": data} | {name: getattr(loader, name) for name in names}


class DataStandIns:
    """The `stand_in` of `identity_of` for data. It reads each table and each file once."""

    def __init__(self) -> None:
        self._digests: dict[int, tuple[object, object]] = {}  # Holding a value reserves its id.

    def __call__(self, value: Any) -> object:
        if isinstance(value, str | PurePath):  # A folder may move.
            return os.path.basename(value) if os.path.isabs(value) else value
        if isinstance(value, Loop | State):  # A step may refer to its own recipe.
            return None
        if isinstance(value, Batches | DataLoader | Cycle):
            return loader_parts(value)
        if isinstance(value, CachedDataset):
            return value.dataset, value.transform
        if isinstance(value, np.memmap):  # It may be far larger than a run reads.
            return value.shape
        if isinstance(value, Rows):
            items = value._items if value._decode is None else self._digest(value)
            return items, value._options()
        if type(value) is getattr(sys.modules.get("datasets"), "Dataset", None):
            return self._digest(value), value.format
        if isinstance(value, Windows) or frames.is_tabular(value):
            return self._digest(value)
        return value

    def _digest(self, data: Any) -> object:
        if id(data) not in self._digests:
            self._digests[id(data)] = data, _digest_of(data)
        return self._digests[id(data)][1]


def _digest_of(data: Any) -> str:
    digest = xxhash.xxh3_128()
    for table in _tables(data):
        digest.update(row_keys(table, slice(0, len(table))).tobytes())
    return digest.hexdigest()


def _tables(data: Any) -> Iterable[Any]:
    """Yield the rows of a frame, of files or of a Hugging Face Dataset, a few at a time."""
    if isinstance(data, Rows):
        return [list(map(data._content, data._items))] if len(data) else []
    if isinstance(data, Windows):
        windows: Iterable[Any] = data.windows(None)
        return (window.data for window in windows)
    starts = range(0, len(data), _HASHED_ROWS)
    if not frames.is_tabular(data):
        return (data.with_format("arrow")[start : start + _HASHED_ROWS] for start in starts)
    return (frames.wrap(data)[start : start + _HASHED_ROWS].to_native() for start in starts)
