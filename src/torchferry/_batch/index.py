"""Pick rows from anything that can be indexed."""

from types import EllipsisType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._convert import subclasses
from torchferry._convert.arrays import Array, can_share
from torchferry._convert.dtypes import TORCH_DTYPES
from torchferry._convert.move import send_async

Index = slice | Array
"""Rows to pick: a slice with a start, a stop and no step, or a vector of int64."""


def count(index: Index) -> int:
    return int(index.stop - index.start) if isinstance(index, slice) else len(index)


def positions(index: Index) -> Array:
    return np.arange(index.start, index.stop) if isinstance(index, slice) else index


def shifted(index: Index, by: int) -> Index:
    return slice(index.start + by, index.stop + by) if isinstance(index, slice) else index + by


def part(index: Index, start: int, stop: int) -> Index:
    """Return the rows from `start` to `stop` of those that `index` picks."""
    if isinstance(index, slice):
        return slice(index.start + start, min(index.start + stop, index.stop))
    return index[start:stop]


def take(source: Any, index: Index) -> Any:
    """Copy some rows of a tensor, an array, a list or an array on disk."""
    if isinstance(source, Tensor):
        if isinstance(index, slice):
            return subclasses.like(source[index].clone(), source)
        picked = torch.from_numpy(index)
        picked = picked if source.is_cpu else send_async(picked, source.device)
        return subclasses.like(source.index_select(0, picked), source)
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


def own_copy(leaf: Any, pin: bool = False) -> Any:
    """Copy a tensor or an array, with `pin` into a pinned tensor if possible. Other leaves pass."""
    if pin and is_pinnable(leaf):
        return take_pinned(leaf, ...)
    if isinstance(leaf, Tensor):
        return subclasses.clone(leaf)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def is_pinnable(leaf: Any) -> bool:
    """Whether this is a plain dense tensor on the host, or an array that could be one."""
    if type(leaf) is not Tensor:
        return type(leaf) is np.ndarray and leaf.dtype in TORCH_DTYPES
    is_dense = leaf.layout is torch.strided and not (leaf.is_nested or leaf.is_quantized)
    return leaf.is_cpu and is_dense and not leaf.requires_grad


def take_pinned(source: Tensor | Array, index: Index | EllipsisType) -> Tensor:
    """Copy some rows straight into pinned memory, ready for an upload."""
    # torch copies on all cores and NumPy on one, but torch cannot gather wide unsigned integers.
    if isinstance(source, np.ndarray) and can_share(source) and source.dtype.char not in "HILQ":
        source = torch.from_numpy(source)
    if isinstance(index, np.ndarray):
        pinned = empty_pinned((len(index), *source.shape[1:]), source.dtype)
        if isinstance(source, Tensor):
            return torch.index_select(source, 0, torch.from_numpy(index), out=pinned)
        if source.flags.c_contiguous:  # Any other mode goes through a buffer.
            source.take(index, axis=0, out=pinned.numpy(), mode="clip")
            return pinned
    rows = source[index]
    if isinstance(rows, Tensor):
        return torch.empty_like(rows, pin_memory=True).copy_(rows)
    pinned = empty_pinned(rows.shape, rows.dtype)
    pinned.numpy()[...] = rows
    return pinned


def empty_pinned(shape: tuple[int, ...], dtype: torch.dtype | np.dtype[Any]) -> Tensor:
    """Allocate pinned memory, which torch reuses only once its upload has ended."""
    dtype = dtype if isinstance(dtype, torch.dtype) else TORCH_DTYPES[dtype]
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
