"""How far a candidate's output is from the original's, and whether that is near enough."""

import functools
import math
import numbers
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry import tree
from torchferry.tree._paths import Path

Tolerance = float | Callable[[Any, Any], bool] | None


class Disagreement(ValueError):
    """A candidate's output is not the original's. `error` is by how much, if that is known."""

    def __init__(self, message: str, error: float | None = None) -> None:
        super().__init__(message)
        self.error = error


def check(expected: Any, found: Any, tolerance: Tolerance = None) -> float:
    """Return the largest error of a row, or raise if the outputs do not agree."""
    if callable(tolerance):
        error = None
        with suppress(ValueError, TypeError, LookupError):  # It may accept other entities or boxes.
            error = largest_error(expected, found)
        if not tolerance(expected, found):
            raise Disagreement("The tolerance function refused it.", error)
        return error or 0.0
    tree.map_with_path(
        functools.partial(_compare, skips_floats=tolerance is not None), expected, found
    )
    return check_floats(expected, found, math.inf if tolerance is None else tolerance)


def check_floats(expected: Any, found: Any, limit: float) -> float:
    """Return the largest error of a row, or raise if it is beyond `limit`. Labels may differ."""
    if not (error := largest_error(expected, found)) <= limit:
        raise Disagreement(f"A row moves by {error:.2g}, beyond {limit:.2g}.", error)
    return error


def largest_error(expected: Any, found: Any) -> float:
    """Return the largest norm of a row's difference, over its own norm or the median row's.

    Each array of floats counts apart. Python's floats count together, by the items of a list.
    """
    errors = [0.0]
    scalars: dict[object, list[tuple[Any, Any]]] = {}

    def measure(path: Path, old: Any, new: Any) -> None:
        if isinstance(old, float | np.floating):
            scalars.setdefault(path[0] if type(expected) is list else 0, []).append((old, new))
        elif (values := _as_tensor(old)) is not None:
            others = _as_tensor(new)
            if others is None or (others.shape, others.dtype) != (values.shape, values.dtype):
                raise Disagreement(f"output{path} has another shape or dtype than the original's.")
            if _is_inexact(values) and values.numel():
                rows = len(values) if values.dim() else 1
                norms = _norms(*(t.to_dense().reshape(rows, -1) for t in (values, others)))
                errors.append(_worst(*norms))

    tree.map_with_path(measure, expected, found)
    if scalars:
        pairs = [torch.tensor(row, dtype=torch.float64).T[:, None] for row in scalars.values()]
        sizes, differences = zip(*(_norms(old, new) for old, new in pairs), strict=True)
        errors.append(_worst(torch.cat(sizes), torch.cat(differences)))
    return max(errors)


def _norms(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Return the norm of each row and of its difference, which is infinite if a NaN moved."""
    precise = torch.complex128 if old.is_complex() else torch.float64
    old = old.cpu().to(precise)
    new = new.cpu().to(precise)
    is_same = (old == new) | (old.isnan() & new.isnan())
    differences = torch.where(is_same, 0, new - old).abs().nan_to_num(torch.inf, torch.inf)
    return torch.where(old.isfinite(), old, 0).norm(dim=1), differences.norm(dim=1)


def _worst(sizes: Tensor, differences: Tensor) -> float:
    errors = differences / sizes.clamp(min=sizes.quantile(0.5))
    return torch.where(differences == 0, 0, errors).max().item()


def _as_tensor(leaf: Any) -> Tensor | None:
    if isinstance(leaf, float | np.floating):
        return torch.tensor(float(leaf))
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return torch.tensor(leaf.copy())
    return leaf if isinstance(leaf, Tensor) else None


def _is_inexact(values: Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()


def _compare(path: Path, expected: Any, found: Any, skips_floats: bool) -> None:
    def message(detail: str) -> str:
        return f"output{path} differs from the original's. {' '.join(detail.split())}"

    if (values := _as_tensor(expected)) is not None:
        if skips_floats and _is_inexact(values):
            return
        relative, absolute = _tolerances(values)
        torch.testing.assert_close(
            _as_tensor(found), values, rtol=relative, atol=absolute, equal_nan=True, msg=message
        )
    elif type(found) is not type(expected) or (
        isinstance(expected, str | bytes | numbers.Integral) and found != expected
    ):
        raise Disagreement(message(f"It is {found!r}, not {expected!r}."))


def _tolerances(expected: Tensor) -> tuple[float, float]:
    """Return the `rtol` and `atol` at which half of the dtype's digits agree."""
    if not _is_inexact(expected):
        return 0, 0
    # CUDA runs float32 convolutions in TF32, which has the digits of float16.
    is_tf32 = expected.is_cuda and expected.dtype == torch.float32
    relative = torch.finfo(torch.float16 if is_tf32 else expected.dtype).eps ** 0.5
    sizes = expected.to_dense().abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    # The median, because a few entries masked with -1e9 must not excuse errors in the rest.
    return relative, relative * sizes.median().item() if len(sizes) else 0
