"""Conversion of the leaves of nested data to tensors or arrays."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._convert import arrays, frames, subclasses
from torchferry._convert.devices import Device, as_device
from torchferry._convert.dtypes import NUMPY_DTYPES, Cast, DTypeLike, apply_with_targets, as_dtype
from torchferry._convert.move import map_inside, move_and_cast, mover
from torchferry._convert.values import NUMBERS, is_text, is_tree, is_values
from torchferry.tree._paths import LeafError, located
from torchferry.tree._walk import apply


def as_tensor(leaf: Any, copy: bool = False, may_round: bool = False) -> Any:
    """One leaf as a tensor of the same values. A non-numeric leaf is returned unchanged.

    With `may_round`, a frame's integers may become floats that do not hold them.
    """
    if isinstance(leaf, Tensor):
        return subclasses.clone(leaf) if copy else leaf
    if isinstance(leaf, np.ndarray):
        return leaf if arrays.holds_text(leaf) else arrays.from_array(leaf, copy=copy)
    if isinstance(leaf, np.generic):
        return torch.from_numpy(np.array(leaf)) if arrays.is_numeric(leaf.dtype) else leaf
    if leaf is None or isinstance(leaf, (str, bytes, int, float, complex)) or is_text(leaf):
        return leaf
    if type(leaf) in (list, tuple):
        return arrays.from_array(arrays.from_numbers(leaf))
    if frames.is_tabular(leaf):
        table = frames.wrap(leaf)
        if not frames.is_frame(table) and frames.kind_of(table) == "text":
            return leaf
        return arrays.from_array(frames.to_array(table, may_round=may_round))
    if arrays.is_sparse_matrix(leaf):
        return arrays.from_sparse_matrix(leaf)
    if arrays.is_image(leaf):
        return arrays.from_image(leaf)
    if arrays.is_array_like(leaf):
        return as_tensor(np.asarray(leaf), copy)
    return map_inside(leaf, lambda values: as_tensor(values, copy))


def to_tensor(data: Any, *, dtype: Any = None, device: Any = None, copy: bool = False) -> Any:
    """Turn arrays, frames, sparse matrices, images and lists of numbers into tensors.

    Each keeps its dtype and, unless `copy` is set, shares its memory where that is safe. Python
    floats have no dtype and take torch's default. Text, `None` and lone Python numbers inside a
    container are unchanged. `dtype` and `device` may be trees that are prefixes of `data`.
    Masked entries become NaN, a sparse matrix a COO tensor, and an image its unscaled pixels with
    the channels last. An array on disk is read whole. Dates and mixed objects raise.

    >>> to_tensor((np.ones(2), [0, 1], "id"), dtype="float32")
    (tensor([1., 1.]), tensor([0, 1]), 'id')
    """
    if isinstance(data, NUMBERS) and not isinstance(data, np.generic):
        return to_tensor([data], dtype=dtype, device=device)[0]
    return apply_with_targets(functools.partial(_to_tensor, copy), data, device, dtype)


def _to_tensor(copy: bool, device: torch.device | None, cast: Cast | None, leaf: Any) -> Any:
    wants_floats = cast is not None and (cast.dtype.is_floating_point or cast.dtype.is_complex)
    converted = as_tensor(leaf, copy, may_round=wants_floats)
    if converted is not leaf and isinstance(converted, Tensor) and converted.is_floating_point():
        if cast is None and _holds_python_numbers(leaf):
            cast = Cast(torch.get_default_dtype(), floating_only=True)
        elif cast and not wants_floats and not converted.is_sparse and converted.isnan().any():
            raise LeafError(
                ValueError, f"has missing values, which {cast.dtype} cannot hold. Fill them."
            )
    return converted if cast is None and device is None else mover(device, cast)(converted)


def _holds_python_numbers(leaf: Any) -> bool:
    while type(leaf) in (list, tuple) and leaf:
        leaf = leaf[0]
    return type(leaf) in (int, float, bool, list)


def to_numpy(data: Any, *, dtype: Any = None) -> Any:
    """Turn tensors into arrays, whatever their device or grad state.

    bfloat16 and float8 become float32. An array shares the memory of a CPU tensor where it can.

    >>> to_numpy({"y": torch.ones(2, dtype=torch.bfloat16, requires_grad=True)})
    {'y': array([1., 1.], dtype=float32)}
    """
    return apply_with_targets(_to_numpy, data, None, dtype)


def _to_numpy(device: None, cast: Cast | None, leaf: Any) -> Any:
    if cast is not None and cast.dtype not in NUMPY_DTYPES:
        raise TypeError(f"NumPy has no {cast.dtype}. Ask for float32, or keep the tensors.")
    if isinstance(leaf, Tensor):
        leaf = arrays.to_array(leaf)
    elif not isinstance(leaf, np.ndarray):
        return map_inside(leaf, functools.partial(_to_numpy, device, cast))
    if cast is None or leaf.dtype.kind not in ("f" if cast.floating_only else "biufc"):
        return leaf
    return leaf.astype(NUMPY_DTYPES[cast.dtype], copy=False)


def tensor(
    *values: Any, dtype: DTypeLike | None = None, device: Device = None, requires_grad: bool = False
) -> Tensor:
    """Make one model-ready tensor from anything.

    Unless `dtype` is given, float64 becomes float32 and integers other than uint8 become int64.
    With `requires_grad` the result is a new leaf, in memory of its own.

    >>> tensor(1, 2, 3), tensor(range(2)), tensor(np.float64(0.5))
    (tensor([1, 2, 3]), tensor([0, 1]), tensor(0.5000))
    """
    with located("data"):
        result = _one_tensor(values[0] if len(values) == 1 else list(values))
    wanted = result.dtype
    if dtype is not None:
        wanted = as_dtype(dtype)
    elif wanted == torch.float64:
        wanted = torch.float32
    elif not (wanted.is_floating_point or wanted.is_complex or wanted in (torch.bool, torch.uint8)):
        if wanted == torch.uint64 and (result.view(torch.int64) < 0).any():
            raise ValueError('data holds integers beyond int64. Pass dtype="uint64" to keep them.')
        wanted = torch.int64
    result = move_and_cast(result, as_device(device), wanted)
    return result.detach().clone().requires_grad_() if requires_grad else result


def _one_tensor(value: Any) -> Tensor:
    if isinstance(value, range):
        return torch.from_numpy(np.arange(value.start, value.stop, value.step))
    if isinstance(value, NUMBERS):
        return arrays.from_array(arrays.from_numbers(value))
    converted = value if is_tree(value) and not is_values(value) else as_tensor(value)
    if isinstance(converted, Tensor):
        return converted
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping | set):
        raise LeafError(
            TypeError,
            f"holds a {type(value).__name__}, which cannot be part of one tensor. "
            "Give numbers or arrays, or use to_tensor for nested data.",
        )
    items = list(value)
    apply(id, items)  # A cycle would recurse for ever below.
    if is_values(items) and not is_text(items):
        return arrays.from_array(arrays.from_numbers(items))
    rows = [_one_tensor(item) for item in items]
    if len({row.shape for row in rows}) > 1:
        raise LeafError(ValueError, "holds rows of different shapes. Wrap them in ferry.Ragged.")
    return torch.stack(rows)
