"""Small operations on tensors and sequences."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence, Set
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchferry._base.options import check_integer
from torchferry._convert.devices import supported
from torchferry._convert.values import ArrayLike

__all__ = [
    "flatten_pair",
    "geometric_sum",
    "interp",
    "logit",
    "multi_hot",
    "multi_hot_decode",
    "noop",
    "one_hot",
    "split_at",
    "unsqueeze",
    "unsqueeze_",
]

_S = TypeVar("_S")


def split_at(sequence: _S, cuts: Iterable[int]) -> list[_S]:
    """Cut a sequence before each index. Negative cuts count from the end.

    >>> split_at("ferry", [1, 3])
    ['f', 'er', 'ry']
    """
    items: Any = sequence
    size = len(items)
    bounds = [0]
    for cut in map(operator.index, cuts):
        if not -size <= cut <= size:
            raise IndexError(f"The cut {cut} is outside a sequence of {size} items.")
        position = cut + size if cut < 0 else cut
        if position < bounds[-1]:
            raise ValueError(f"The cut {cut} lies before the one at {bounds[-1]}. Sort the cuts.")
        bounds.append(position)
    return [items[start:stop] for start, stop in itertools.pairwise([*bounds, size])]


def one_hot(indices: ArrayLike, classes: int) -> Any:
    """Give each index a float32 row of `classes` zeros, with a one at that index.

    NumPy input gives an array, and anything else a tensor.

    >>> one_hot([2, 0], 3)
    tensor([[0., 0., 1.],
            [1., 0., 0.]])
    """
    positions = _class_indices(indices, classes)
    rows = positions.new_zeros((*positions.shape, classes), dtype=torch.float32)
    rows.scatter_(-1, positions.unsqueeze(-1), 1)
    return rows.numpy() if _is_numpy(indices) else rows


def multi_hot(indices: ArrayLike | Set[object], classes: int) -> Any:
    """Make one uint8 vector of `classes` entries, with a one at each of the indices.

    NumPy input gives an array, and anything else a tensor.

    >>> multi_hot([1, 3], 4)
    tensor([0, 1, 0, 1], dtype=torch.uint8)
    """
    positions = _class_indices(list(indices) if isinstance(indices, set) else indices, classes)
    if positions.ndim > 1:
        raise ValueError(
            f"multi_hot encodes one sample, but indices has shape {tuple(positions.shape)}. "
            "Call it on each row."
        )
    vector = positions.new_zeros(classes, dtype=torch.uint8)
    vector[positions] = 1
    return vector.numpy() if _is_numpy(indices) else vector


def multi_hot_decode(vector: Any, vocab: Sequence[Any] | None = None) -> list[Any]:
    """List the positions of a vector's ones, or the entries of `vocab` at those positions.

    >>> multi_hot_decode(torch.tensor([0, 1, 1]), ["cat", "dog", "eel"])
    ['dog', 'eel']
    """
    if np.ndim(vector) != 1:
        raise ValueError(f"vector must have one axis, but its shape is {tuple(np.shape(vector))}.")
    flags = vector.tolist() if isinstance(vector, Tensor) else list(vector)
    if any(flag not in (0, 1) for flag in flags):
        raise ValueError("vector must hold only 0 and 1. Threshold scores first: scores > 0.5.")
    if vocab is not None and len(vocab) != len(flags):
        raise ValueError(f"vector has {len(flags)} entries but vocab has {len(vocab)}.")
    return [index if vocab is None else vocab[index] for index, flag in enumerate(flags) if flag]


def unsqueeze(x: Tensor, dim: int = -1, n: int = 1) -> Tensor:
    """Return a view of `x` with `n` new axes at `dim`.

    >>> unsqueeze(torch.zeros(3), n=2).shape
    torch.Size([3, 1, 1])
    """
    for _ in range(check_integer("n", n, least=0)):
        x = x.unsqueeze(dim)
    return x


def unsqueeze_(x: Tensor, dim: int = -1, n: int = 1) -> Tensor:
    """Add `n` axes at `dim` to `x` itself, and return it."""
    for _ in range(check_integer("n", n, least=0)):
        x.unsqueeze_(dim)
    return x


def interp(x: ArrayLike, xp: ArrayLike, fp: ArrayLike, *, extrapolate: bool = False) -> Any:
    """Evaluate at `x` the straight lines between the knots `(xp, fp)`, as `np.interp` does.

    It is differentiable in all three. Beyond the knots the end values hold, or with `extrapolate`
    the end lines go on. The result has the floating dtype of the tensors among the arguments;
    NumPy input with no tensor beside it gives an array.

    >>> interp(torch.tensor([0.5, 3.0]), [0, 1], [10, 20])
    tensor([15., 20.])
    """
    given = (x, xp, fp)
    tensors = [each for each in given if isinstance(each, Tensor)]
    device = tensors[0].device if tensors else torch.device("cpu")
    # Timestamps and other large positions run together in float32, which is all that MPS has.
    exact = supported(torch.float64, device)
    x, xp, fp = (_real_tensor(each).to(exact).to(device) for each in given)
    _check_knots(xp, fp, extrapolate)

    after = torch.searchsorted(xp.contiguous(), x.contiguous(), right=True)
    if extrapolate:
        after = after.clamp(1, len(xp) - 1)
    left = (after - 1).clamp(min=0)
    right = after.clamp(max=len(xp) - 1)
    x0, y0 = xp[left], fp[left]
    x1, y1 = xp[right], fp[right]
    # Each hazard is masked before the arithmetic, since a NaN masked later reaches the gradient.
    beyond = left == right
    finite = (y1 - y0).isfinite()
    fraction = (x - x0).where(~beyond, 0) / (x1 - x0).where(~beyond, 1)
    line = y0 + fraction * (y1 - y0).where(finite, 0)
    y = line.where(finite | (fraction == 0), y0 + y1).where(~x.isnan(), math.nan)

    if not tensors and any(_is_numpy(each) for each in given):
        return y.numpy()
    dtypes = [each.dtype for each in tensors if each.is_floating_point()]
    return y.to(functools.reduce(torch.promote_types, dtypes or [torch.get_default_dtype()]))


def logit(x: Tensor) -> Tensor:
    """Invert the sigmoid, staying finite at 0 and 1.

    Values are first clamped between the dtype's smallest normal number and its last one below 1.

    >>> logit(torch.tensor([0.0, 0.5, 1.0]))
    tensor([-87.3365,   0.0000,  16.6355])
    """
    dtype = torch.result_type(x, 1.0)
    limits = torch.finfo(dtype)
    wide = x.to(torch.float64 if dtype == torch.float64 else torch.float32)
    return wide.clamp(limits.tiny, 1 - limits.eps / 2).logit().to(dtype)


def flatten_pair(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Flatten two tensors that must have equally many elements, so that they cannot broadcast.

    >>> flatten_pair(torch.zeros(2, 1), torch.ones(2))
    (tensor([0., 0.]), tensor([1., 1.]))
    """
    if math.prod(a.shape) != math.prod(b.shape):
        raise ValueError(
            f"Shapes {tuple(a.shape)} and {tuple(b.shape)} hold different numbers of elements. "
            "To compare class scores with labels, take their argmax first."
        )
    return a.reshape(-1), b.reshape(-1)


def geometric_sum(first: float, ratio: float, n: int) -> int:
    """Sum `n` terms that start at `first` and grow by `ratio`, and round up.

    This is the number of epochs in `n` growing cycles.

    >>> geometric_sum(1, 2, 3)
    7
    """
    n = check_integer("n", n, least=0)
    # The numbers are read as written: in floats 10 + 10 * 1.1 can land above 21 and round to 22.
    start = Fraction(str(first))
    growth = Fraction(str(ratio))
    return math.ceil(start * n if growth == 1 else start * (growth**n - 1) / (growth - 1))


def noop(*args: object, **kwargs: object) -> None:
    """Take anything and do nothing."""


def _is_numpy(values: object) -> bool:
    return isinstance(values, np.ndarray | np.generic)


def _real_tensor(values: object) -> Tensor:
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf" or np.ma.is_masked(values):
            raise TypeError(
                f"Expected real numbers with no missing values, but found {values!r:.80}."
            )
        values = torch.from_numpy(array.astype(array.dtype.name))  # A copy in native byte order.
    if values.is_complex():
        raise TypeError(f"Expected real numbers, but found {values.dtype}.")
    return values


def _class_indices(indices: object, classes: int) -> Tensor:
    check_integer("classes", classes, least=0)
    positions = _real_tensor(indices)
    if positions.numel() and (positions.is_floating_point() or positions.dtype == torch.bool):
        raise TypeError(f"indices must be integers, not {positions.dtype}. Cast them first.")
    positions = positions.long()
    outside = (positions < 0) | (positions >= classes)
    if outside.any():
        raise IndexError(
            f"The index {int(positions[outside][0])} is not one of {classes} classes. "
            f"Indices run from 0 to {classes - 1}."
        )
    return positions


def _check_knots(xp: Tensor, fp: Tensor, extrapolate: bool) -> None:
    if xp.ndim != 1 or xp.shape != fp.shape or len(xp) == 0:
        raise ValueError(
            "xp and fp must be vectors of one length, with at least one knot, "
            f"but their shapes are {tuple(xp.shape)} and {tuple(fp.shape)}."
        )
    if not (xp.isfinite().all() & (xp[1:] >= xp[:-1]).all()):
        raise ValueError("xp must be finite and must never decrease. Sort the knots first.")
    if extrapolate and (len(xp) < 2 or xp[0] == xp[1] or xp[-2] == xp[-1]):
        raise ValueError("To extrapolate, the two knots at each end of xp must differ.")
