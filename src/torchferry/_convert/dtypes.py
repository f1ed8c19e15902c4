"""Dtype parsing, and the rule for which leaves a dtype applies to."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from torchferry._convert.devices import as_device
from torchferry._convert.values import is_tree, is_values
from torchferry.tree import _spec
from torchferry.tree._walk import IsLeaf, apply

DTypeLike: TypeAlias = torch.dtype | npt.DTypeLike
"""A torch dtype, a NumPy dtype, a scalar type or a name."""

_COMMON_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name) for name in _COMMON_NAMES.split()
}
TORCH_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in NUMPY_DTYPES.items()}


class Cast(NamedTuple):
    """A dtype, and whether leaves that are not floating keep their own."""

    dtype: torch.dtype
    floating_only: bool

    def target(self, found: torch.dtype) -> torch.dtype:
        return found if self.floating_only and not found.is_floating_point else self.dtype


def as_dtype(dtype: DTypeLike) -> torch.dtype:
    """Parse a torch dtype, a NumPy dtype or a name. torch's names win: "float" is float32."""
    if isinstance(dtype, torch.dtype):
        return dtype
    found = vars(torch).get(dtype.removeprefix("torch.")) if isinstance(dtype, str) else None
    if not isinstance(found, torch.dtype) and dtype is not None:
        try:
            found = vars(torch).get(np.dtype(dtype).name)
        except (TypeError, ValueError):
            found = None
    if not isinstance(found, torch.dtype):
        raise TypeError(
            f"dtype={dtype!r} is not a dtype that torch has. "
            'Give a torch dtype, a NumPy dtype or a name such as "float32".'
        )
    return found


def parse_dtypes(dtype: Any) -> Any:
    """Parse one dtype or a tree of them, keeping each `None`."""
    return apply(lambda leaf: None if leaf is None else as_dtype(leaf), dtype, name="dtype")


def apply_with_targets(
    fn: Callable[..., Any], data: Any, device: Any, dtype: Any, is_leaf: IsLeaf = is_values
) -> Any:
    """Rebuild `data` with `fn(device, cast, leaf)`. Each option may be a prefix of `data`.

    One floating dtype for a whole container spares the leaves that are not floating.
    """
    is_for_all = dtype is not None and not is_tree(dtype) and is_tree(data) and not is_values(data)

    def bound(device: Any, dtype: DTypeLike | None) -> Callable[[Any], Any]:
        wanted = None if dtype is None else as_dtype(dtype)
        cast = None if wanted is None else Cast(wanted, is_for_all and wanted.is_floating_point)
        return functools.partial(fn, as_device(device), cast)

    if not is_tree(device) and not is_tree(dtype):
        return apply(bound(device, dtype), data, is_leaf)
    leaves, spec = _spec.split(data, is_leaf)
    devices = _spec.align(spec, device, names=("data", "device"), prefix=True)
    dtypes = _spec.align(spec, dtype, names=("data", "dtype"), prefix=True)
    fns = list(map(bound, devices, dtypes))
    return _spec.combine(lambda own, leaf: own(leaf), [fns, leaves], spec, "data")
