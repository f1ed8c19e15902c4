"""Dtype parsing, and the rule for which leaves a dtype applies to."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from torchferry._convert.values import is_tree, is_values
from torchferry.tree._walk import apply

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


def cast_rule(dtype: Any, data: Any) -> Callable[[DTypeLike | None], Cast | None]:
    """Return a parser for the leaves of `dtype`. A floating dtype for a tree spares integers."""
    for_whole_tree = not is_tree(dtype) and is_tree(data) and not is_values(data)

    def read(leaf: DTypeLike | None) -> Cast | None:
        if leaf is None:
            return None
        wanted = as_dtype(leaf)
        return Cast(wanted, for_whole_tree and wanted.is_floating_point)

    return read


def numpy_compatible(dtype: torch.dtype) -> torch.dtype:
    """The dtype itself if NumPy has it, or else one that NumPy has and that holds its values."""
    if dtype in NUMPY_DTYPES:
        return dtype
    return torch.complex64 if dtype.is_complex else torch.float32
