"""Pick rows from anything that can be indexed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._transfer.arrays import Array

Index = slice | Array
"""Rows to pick: a slice with a start, a stop and no step, or a vector of int64."""


def count(index: Index) -> int:
    return int(index.stop - index.start) if isinstance(index, slice) else len(index)


def positions(index: Index) -> Array:
    return np.arange(index.start, index.stop) if isinstance(index, slice) else index


def shifted(index: Index, by: int) -> Index:
    return slice(index.start + by, index.stop + by) if isinstance(index, slice) else index + by


def part(index: Index, start: int, stop: int) -> Index:
    """The rows `start` to `stop` of those that `index` picks."""
    if isinstance(index, slice):
        return slice(index.start + start, min(index.start + stop, index.stop))
    return index[start:stop]


def take(source: Any, index: Index) -> Any:
    """The rows of a tensor, array, list or array on disk, in memory of their own."""
    if isinstance(source, Tensor):
        if isinstance(index, slice):
            return source[index].clone()
        picked = torch.from_numpy(index)
        return source.index_select(0, picked if source.is_cpu else picked.to(source.device))
    if isinstance(source, np.ndarray):
        if isinstance(index, slice):
            return source[index].copy()
        # `take` is the quicker, but first copies the whole of an array that is not contiguous.
        return source.take(index, axis=0) if source.flags.c_contiguous else source[index]
    if isinstance(source, list | tuple | range | str | bytes):
        return list(source[index]) if isinstance(index, slice) else [source[i] for i in index]
    if isinstance(index, slice) or not len(index):
        rows = source[index if isinstance(index, slice) else slice(0, 0)]
        is_view = isinstance(rows, Tensor) or getattr(rows, "base", None) is not None
        return take(rows, slice(0, len(rows))) if is_view else rows
    # Arrays on disk want each row once and in increasing order.
    unique, inverse = np.unique(index, return_inverse=True)
    return take(source[unique], inverse)


def own_copy(leaf: Any) -> Any:
    """A tensor or an array in memory of its own. Anything else passes."""
    if isinstance(leaf, Tensor):
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
