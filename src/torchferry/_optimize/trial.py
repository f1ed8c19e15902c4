"""Correctness checks and timing of a candidate on the example."""

import numbers
import time
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from torchferry import rng, tree
from torchferry._model.caller import spread
from torchferry.tree._paths import Path

Model = Callable[..., Any]

_MIN_ROUNDS = 9
_MIN_SECONDS = 0.3


class Trial:
    """Test batches made from the example, with the original model's output for each."""

    def __init__(self, model: Model, example: Any) -> None:
        self._example = example
        self._cases = []
        for inputs in _batches(example):
            try:
                self._cases.append((inputs, _isolated_call(model, inputs)))
            except Exception:
                # The model may take one size only, or its first axis may not be the batch.
                if inputs is example:
                    raise

    def check(self, candidate: Model) -> None:
        """Raise if the candidate fails, or if its results are not the original's."""
        for inputs, expected in self._cases:
            tree.map_with_path(_compare, expected, _isolated_call(candidate, inputs))

    def time_ratio(self, candidate: Model, baseline: Model) -> float:
        """The candidate's best time over the baseline's. A busy machine only ever adds time."""
        ours: list[float] = []
        theirs: list[float] = []
        deadline = time.perf_counter() + _MIN_SECONDS
        with rng.fork():  # Later checks must draw the numbers that the original drew.
            while len(ours) < _MIN_ROUNDS or time.perf_counter() < deadline:
                ours.append(self._seconds(candidate))
                theirs.append(self._seconds(baseline))
        return min(ours) / min(theirs)

    def _seconds(self, model: Model) -> float:
        inputs = _copy(self._example)
        _synchronize(inputs)
        start = time.perf_counter()
        _synchronize(spread(model, inputs))
        return time.perf_counter() - start


def _isolated_call(model: Model, inputs: Any) -> Any:
    """Call a model that may mutate its input, reuse its output's memory or draw random numbers."""
    with rng.fork():
        return _copy(spread(model, _copy(inputs)))


def _copy(data: Any) -> Any:
    return tree.map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, data)


def _has_rows(leaf: object) -> TypeGuard[Tensor]:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.dim() > 0


def _batches(example: Any) -> list[Any]:
    """The example and a batch of another size, one of which has one row.

    Dynamo fixes the first size that it sees, and lets it vary once it sees another. One row needs
    a graph of its own anyway, so it comes first.
    """
    rows = next((len(leaf) for leaf in tree.leaves(example) if _has_rows(leaf)), None)
    if rows is None:
        return [example]
    if rows == 0:
        raise ValueError("example has no rows. Pass a batch like those that the model will get.")
    picks = [0, 0] if rows == 1 else [0]
    other = tree.map(lambda x: x[picks] if _has_rows(x) and len(x) == rows else x, example)
    return [example, other] if rows == 1 else [other, example]


def _synchronize(data: Any) -> None:
    for device in {leaf.device for leaf in tree.leaves(data) if isinstance(leaf, Tensor)}:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)


def _compare(path: Path, expected: Any, found: Any) -> None:
    def message(detail: str) -> str:
        return f"output{path} differs from the original's. {' '.join(detail.split())}"

    if isinstance(expected, np.ndarray) and np.issubdtype(expected.dtype, np.number):
        expected, found = torch.tensor(expected.copy()), torch.tensor(found.copy())
    if isinstance(expected, Tensor):
        relative, absolute = _tolerances(expected)
        torch.testing.assert_close(
            found, expected, rtol=relative, atol=absolute, equal_nan=True, msg=message
        )
    elif isinstance(expected, float):
        _compare(path, torch.tensor(expected), torch.tensor(found))
    elif type(found) is not type(expected) or (
        isinstance(expected, str | bytes | numbers.Integral) and found != expected
    ):
        raise ValueError(message(f"It is {found!r}, not {expected!r}."))


def _tolerances(expected: Tensor) -> tuple[float, float]:
    """Half of the dtype's digits must agree, in a value or at the scale of a typical one."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0, 0
    # CUDA runs float32 convolutions in TF32, which has the digits of float16.
    is_tf32 = expected.is_cuda and expected.dtype == torch.float32
    relative = torch.finfo(torch.float16 if is_tf32 else expected.dtype).eps ** 0.5
    sizes = expected.to_dense().abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    # The median, because a few entries masked with -1e9 must not excuse errors in the rest.
    return relative, relative * sizes.median().item() if len(sizes) else 0
