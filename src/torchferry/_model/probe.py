"""Small extra calls that leave no trace, and whether their results agree but for rounding."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchferry import rng
from torchferry._base.torch_private import all_tensors, compiler_is_loaded
from torchferry._batch.digest import digest
from torchferry._convert.arrays import as_array, is_numeric
from torchferry._convert.values import NUMBERS, is_text, is_values
from torchferry._model.optimized import optimizations_in
from torchferry.tree import _spec

# As fractions of a leaf's largest value. A GPU's float32 products may keep only ten bits.
_FULL_PRECISION = 5e-3
_LOW_PRECISION = 5e-2
_COMPARED_AS_ARRAYS = (Tensor, np.ndarray, list, tuple, *NUMBERS)
_LEAST_SCALE = 1e-2  # A value near zero has the rounding errors of the larger ones behind it.


class _Eager:
    """Turns compiled code off. torch has one stance for all threads, which the last restores."""

    def __init__(self) -> None:
        self.users = 0
        self._lock = threading.Lock()
        self._stance = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self.users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self.users -= 1
            if not self.users:
                self._stance.close()


_eager = _Eager()


def fork_rng() -> AbstractContextManager[None]:
    """`rng.fork` on the main thread. On another, it would make the main thread repeat its draws."""
    return rng.fork() if threading.current_thread() is threading.main_thread() else nullcontext()


@contextmanager
def probe_context() -> Iterator[None]:
    """Restore the RNG state on exit, and disable torch.compile: this size will not come again."""
    with fork_rng(), _eager if compiler_is_loaded() else nullcontext():
        yield


def runs_eagerly() -> bool:
    """Whether no compiled code can run now."""
    return not compiler_is_loaded() or _eager.users > 0


def rounding_of(modules: Sequence[nn.Module], autocast: torch.dtype | None) -> float:
    """How far another batch or another device may move the outputs of these modules."""
    tensors = (tensor for module in modules for tensor in all_tensors(module))
    is_low = (
        autocast is not None
        or any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in tensors)
        or any(found.precision for found in optimizations_in(modules))
    )
    return _LOW_PRECISION if is_low else _FULL_PRECISION


def agree(first: Any, second: Any, tolerance: float) -> bool:
    """Whether two trees are equal, but for rounding in their floats. `None` counts as absent."""
    ours = _by_path(first)
    theirs = _by_path(second)
    return ours.keys() == theirs.keys() and all(
        _leaves_agree(leaf, theirs[path], tolerance) for path, leaf in ours.items()
    )


def is_always_wrong(
    compute: Callable[[], Any], is_right: Callable[[Any], bool], repeats: int = 1
) -> bool | None:
    """Whether a probe's result is wrong, and not by chance. `None` if the probe raises."""
    with probe_context(), suppress(Exception):
        result = compute()
        if is_right(result):
            return False
        # A model samples if it draws from a global generator, or else if its results vary.
        before = digest(rng.state())
        is_steady = all(agree(result, compute(), 0) for _ in range(repeats))
        return is_steady and digest(rng.state()) == before
    return None


def _by_path(tree: Any) -> dict[Any, Any]:
    leaves, spec = _spec.split(tree, lambda part: is_values(part) and not is_text(part))
    pairs = zip(_spec.paths(spec), leaves, strict=True)
    return {tuple(path): leaf for path, leaf in pairs if leaf is not None}


def _leaves_agree(first: Any, second: Any, tolerance: float) -> bool:
    if not all(isinstance(leaf, _COMPARED_AS_ARRAYS) for leaf in (first, second)):
        return bool(first == second)
    try:
        ours = as_array(first)
        theirs = as_array(second)
    except ValueError:  # Lists of different lengths.
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(agree(a, b, tolerance) for a, b in pairs)
    if ours.shape != theirs.shape:
        return False
    is_numbers = is_numeric(ours.dtype) and is_numeric(theirs.dtype)
    if not is_numbers or not {ours.dtype.kind, theirs.dtype.kind} & {"f", "c"}:
        return bool(ours.tolist() == theirs.tolist())
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=0)
    return np.allclose(ours, theirs, 0, tolerance * max(scale, _LEAST_SCALE), equal_nan=True)
