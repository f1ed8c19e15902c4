"""Digests of values and of Datasets, which are the same on every machine."""

import hashlib
import itertools
import os
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, SubsetRandomSampler

from torchferry._batch.ragged import Ragged
from torchferry._convert import arrays, frames
from torchferry._convert.arrays import Array, is_image
from torchferry._convert.values import NUMBERS, is_text, is_values
from torchferry.tree import _spec
from torchferry.tree._walk import apply


def digest(data: Any) -> str:
    """A hash of values, shapes and dtypes that is the same in any process and on any device.

    An object that the library does not know counts by its class alone.
    """
    state = hashlib.sha256()
    for leaf in _spec.split(data, is_values)[0]:
        description, content = _describe(leaf)
        state.update(ascii(description).encode())
        state.update(content)
    return state.hexdigest()[:16]


def _describe(leaf: object) -> tuple[object, Any]:
    if isinstance(leaf, Tensor):
        if leaf.is_meta or leaf.is_nested or torch.nn.parameter.is_lazy(leaf):
            return str(leaf.dtype), b""
        if leaf.is_mkldnn:
            leaf = leaf.to_dense()
        leaf = arrays.to_array(leaf)
    elif arrays.is_image(leaf):
        leaf = np.asarray(leaf)
    if isinstance(leaf, np.ndarray):
        if leaf.dtype.hasobject:
            return digest(leaf.tolist()), b""
        return (leaf.shape, leaf.dtype.str), np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
    if isinstance(leaf, Ragged):
        return digest((leaf.values, leaf.offsets, leaf.shapes)), b""
    if frames.is_tabular(leaf):
        return digest([series.to_list() for series in frames.series_of(frames.wrap(leaf))]), b""
    if leaf is None or isinstance(leaf, (*NUMBERS, str, bytes, list, tuple, os.PathLike)):
        return leaf, b""
    return type(leaf).__name__, b""


_SAMPLED_ROWS = 8
_DEPTH = 4  # Of datasets that wrap others, and of the containers in an entry.


def sampled_rows(rows: int) -> Array:
    """Return the indices of a few evenly spaced rows, the first and the last among them."""
    return np.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS), dtype=np.int64)


def dataset_fingerprint(dataset: object, sampler: object = None) -> str:
    """Digest a Dataset's length, its per-item attributes and the indices that a sampler keeps to.

    No item is loaded: it may be random, or open a file that workers would then share. Checkpoints
    store the result, so it must not change.
    """
    indices: Any = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if isinstance(indices, Tensor | np.ndarray):
        indices = indices.tolist()
    chosen = None
    if type(indices) in (list, range) and all(isinstance(index, NUMBERS) for index in indices):
        chosen = _sample_of(sorted(map(int, indices)))
    return digest([_summary(dataset, _DEPTH), chosen])


def _summary(dataset: Any, depth: int) -> list[Any]:
    """Return a dataset's length, and a sample of each attribute that has an entry for each item."""
    try:
        rows = len(dataset)
    except (NotImplementedError, TypeError):  # An inner dataset need not have a length.
        return []
    found = [rows, _sample_of(dataset)]
    attributes = getattr(dataset, "__dict__", {}).values()
    for value in dataset.datasets if isinstance(dataset, ConcatDataset) else attributes:
        for part in value[:_SAMPLED_ROWS] if type(value) is tuple else [value]:
            if isinstance(part, Dataset) and depth:
                found.append(_summary(part, depth - 1))
            elif _length(part) == rows:
                found.append(_sample_of(part))
    return found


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
    """Reduce an entry to its numbers and file names, which are the same on every machine."""
    if isinstance(item, str | PurePath):
        return os.path.basename(item)
    if isinstance(item, list | tuple | dict) and depth:
        parts = item.values() if isinstance(item, dict) else item
        return [portable(part, depth - 1) for part in itertools.islice(parts, _SAMPLED_ROWS)]
    return item if isinstance(item, (Tensor, np.ndarray, *NUMBERS)) else None


def field_digests(item: Any) -> dict[str, str]:
    """Digest each leaf of a loaded row or batch, by its path, for ranks to compare.

    Unknown objects count by their attributes, and an absolute path by its file name.
    """
    with suppress(ValueError):  # The attributes of an object may refer back to it.
        item = apply(_comparable, apply(_comparable, item, is_values), is_values)
    leaves, spec = _spec.split(item, is_values)
    return dict(zip(map(str, _spec.paths(spec)), map(digest, leaves), strict=True))


def _comparable(leaf: Any) -> Any:
    if is_text(leaf):
        return [_comparable(text) for text in leaf]
    if isinstance(leaf, str | PurePath):
        return os.path.basename(leaf) if os.path.isabs(leaf) else leaf
    if hasattr(leaf, "shape") or callable(leaf) or is_image(leaf):
        return leaf
    return getattr(leaf, "__dict__", leaf)
