"""Fingerprints of Datasets and samplers, taken without loading any item."""

import itertools
import os
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, SubsetRandomSampler, TensorDataset

from torchferry._batch.digest import digest
from torchferry._convert.arrays import Array
from torchferry._convert.values import NUMBERS
from torchferry._data.source import Fingerprint

_SAMPLED_ROWS = 8
_DEPTH = 4  # Of datasets that wrap others.


def dataset_fingerprint(dataset: object, sampler: object = None) -> Fingerprint:
    chosen = _chosen(sampler)
    sure, likely = (_marks(dataset, guess, _DEPTH) for guess in (False, True))
    return Fingerprint(digest([sure, chosen]), digest([likely, chosen]))


def sampled_rows(rows: int) -> Array:
    return np.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS), dtype=np.int64)


def _chosen(sampler: object) -> list[Any] | None:
    """A sample of the indices that a sampler is limited to, in whatever order it gives them."""
    indices: Any = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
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
    return [portable(value[row], _DEPTH) for row in sampled_rows(rows).tolist()]


def portable(item: Any, depth: int) -> Any:
    """What is the same of an entry on every machine: of a path, only the file's name."""
    if isinstance(item, str | PurePath):
        return os.path.basename(item)
    if isinstance(item, list | tuple | dict) and depth:
        parts = item.values() if isinstance(item, dict) else item
        return [portable(part, depth - 1) for part in itertools.islice(parts, _SAMPLED_ROWS)]
    return item if isinstance(item, (Tensor, np.ndarray, *NUMBERS)) else None
