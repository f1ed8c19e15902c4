"""Tell one set of data from another, without loading any item of a Dataset."""

import itertools
import os
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, SubsetRandomSampler

from torchferry._batches.columns import Columns
from torchferry._batches.digest import digest
from torchferry._batches.loader import Batches
from torchferry._batches.sources import DatasetRows, is_dataset, sampler_of
from torchferry._transfer.arrays import Array
from torchferry._transfer.values import NUMBERS

_SAMPLED_ROWS = 8
_DEPTH = 4  # Of datasets that wrap others.


def identity(data: Any) -> str | None:
    """A fingerprint of the rows, or of a loader's rows. `None` for a stream."""
    if isinstance(data, Batches):
        data = data._rows
    if isinstance(data, Columns):
        return digest((data.rows, data.take(_sampled(data.rows))))
    if not isinstance(data, DatasetRows | DataLoader) or not is_dataset(data.dataset):
        return None
    sampler = sampler_of(data)
    chosen = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    in_any_order = np.sort(chosen) if _length(chosen) and np.ndim(chosen[0]) == 0 else None
    return digest([_marks(data.dataset, _DEPTH), _sample_of(in_any_order)])


def _sampled(rows: int) -> Array:
    return np.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS), dtype=np.int64)


def _marks(dataset: Any, depth: int) -> list[Any]:
    """A dataset's length, and a sample of each attribute that has an entry for each item.

    The items themselves may be random, and loading one may open a file that workers then share.
    """
    rows = len(dataset)
    marks = [rows, _sample_of(dataset)]
    attributes = getattr(dataset, "__dict__", {}).values()
    for value in dataset.datasets if isinstance(dataset, ConcatDataset) else attributes:
        for part in value[:_SAMPLED_ROWS] if type(value) is tuple else [value]:
            if isinstance(part, Dataset) and is_dataset(part) and depth:
                marks.append(_marks(part, depth - 1))
            elif _length(part) == rows:
                marks.append(_sample_of(part))
    return marks


def _length(value: Any) -> int | None:
    if isinstance(value, Tensor):
        is_dense = value.layout is torch.strided and not value.is_nested
        return len(value) if is_dense and value.ndim else None
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim else None
    return len(value) if type(value) in (list, range) else None


def _sample_of(value: Any) -> list[Any] | None:
    rows = _length(value)
    is_cache = type(value) is list and any(item is None for item in value)
    if not rows or is_cache:
        return None
    return [_portable(value[row], _DEPTH) for row in _sampled(rows).tolist()]


def _portable(item: Any, depth: int) -> Any:
    """What is the same of an entry on every machine: of a path, only the file's name."""
    if isinstance(item, str | PurePath):
        return os.path.basename(item)
    if isinstance(item, list | tuple | dict) and depth:
        parts = item.values() if isinstance(item, dict) else item
        return [_portable(part, depth - 1) for part in itertools.islice(parts, _SAMPLED_ROWS)]
    return item if isinstance(item, (Tensor, np.ndarray, *NUMBERS)) else None
