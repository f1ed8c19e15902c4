"""Tell one set of data from another, without loading any item of a Dataset."""

import itertools
import os
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from torchferry._batch.digest import digest
from torchferry._convert.arrays import Array
from torchferry._convert.values import NUMBERS, is_values
from torchferry._data.batches import Batches
from torchferry._data.columns import Columns
from torchferry._data.open import DatasetRows, is_dataset, sampler_of
from torchferry.tree import leaves

_SAMPLED_ROWS = 8
_DEPTH = 4  # Of datasets that wrap others.


class Identity(NamedTuple):
    """Data is other data if `sure` differs.

    `likely` tells more data apart, but also changes when a dataset fills a cache or draws seeds.
    """

    sure: str
    likely: str


def identity(data: Any) -> Identity | None:
    """Fingerprints of the rows, or of a loader's rows. `None` for a stream."""
    if isinstance(data, Batches):
        data = data._rows
    if isinstance(data, Columns):
        sample = leaves(data.take(_sampled(data.rows)), is_leaf=is_values)
        found = digest([data.rows, *(_portable(c, 1) if type(c) is list else c for c in sample)])
        return Identity(found, found)
    if not isinstance(data, DatasetRows | DataLoader) or not is_dataset(data.dataset):
        return None
    chosen = _chosen(sampler_of(data))
    sure, likely = (_marks(data.dataset, guess, _DEPTH) for guess in (False, True))
    return Identity(digest([sure, chosen]), digest([likely, chosen]))


def _sampled(rows: int) -> Array:
    return np.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS), dtype=np.int64)


def _chosen(sampler: Any) -> list[Any] | None:
    """A sample of the indices that a sampler is limited to, in whatever order it gives them."""
    indices = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if isinstance(indices, Tensor | np.ndarray):
        indices = indices.tolist()
    if type(indices) in (list, range) and all(isinstance(index, NUMBERS) for index in indices):
        return _sample_of(sorted(map(int, indices)))
    return None


def _marks(dataset: Any, guess: bool, depth: int) -> list[Any]:
    """A dataset's length, and a sample of each attribute that has an entry for each item.

    Without `guess`, only the attributes of torch's own datasets count. The items themselves may be
    random, and loading one may open a file that workers then share.
    """
    try:
        rows = len(dataset)
    except (NotImplementedError, TypeError):  # An inner dataset need not have a length.
        return []
    marks = [rows, _sample_of(dataset)]
    is_known = type(dataset) in (Subset, TensorDataset)
    attributes = getattr(dataset, "__dict__", {}).values()
    for value in dataset.datasets if isinstance(dataset, ConcatDataset) else attributes:
        for part in value[:_SAMPLED_ROWS] if type(value) is tuple else [value]:
            if isinstance(part, Dataset) and depth:
                marks.append(_marks(part, guess, depth - 1))
            elif (guess or is_known) and _length(part) == rows:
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
