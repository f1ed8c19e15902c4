"""Correctness checks and timing of a candidate on the example."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchferry import rng, tree
from torchferry._optimize import agreement
from torchferry._optimize.agreement import Tolerance
from torchferry._optimize.subject import Subject

Model = Callable[[Any], Any]

_USUAL_ROUNDS = 9
_MIN_ROUNDS = 3  # For a slow model, whose calls vary less.
_MIN_SECONDS = 0.3
_MAX_SECONDS = 4.0
_ROUGH_LIMIT = 0.2


class Trial:
    """Test batches made from the example, with the original model's output for each."""

    def __init__(self, subject: Subject, tolerance: Tolerance) -> None:
        self._example = subject.example
        self._device = subject.device
        self._tolerance = tolerance
        # On rows outside the example, an error beyond this is more than rounding.
        self.limit = max(_ROUGH_LIMIT, 2 * tolerance if isinstance(tolerance, float) else 0)
        model = subject.caller(subject.model)
        self._cases = []
        for inputs in subject.batches():
            try:
                self._cases.append((inputs, _isolated_call(model, inputs)))
            except Exception:
                # The model may take one size only, or its first axis may not be the batch.
                if inputs is self._example:
                    raise

    def check(
        self, candidate: Model, *, is_exact: bool = True, one_row_first: bool = True
    ) -> float:
        """Return the candidate's error on the example, or raise if it is not the original.

        Dynamo fixes the first size that it sees, and lets it vary once it sees another. One row
        needs a graph of its own anyway, so for Dynamo it comes first.
        """
        error = 0.0
        for inputs, expected in self._cases[:: 1 if one_row_first else -1]:
            found = _isolated_call(candidate, inputs)
            if inputs is self._example:
                error = agreement.check(expected, found, None if is_exact else self._tolerance)
            elif is_exact:
                agreement.check(expected, found)
            elif isinstance(self._tolerance, float):
                agreement.check_roughly(expected, found, self.limit)
        return error

    def time_ratio(self, candidate: Model, baseline: Model) -> float:
        """Return the candidate's best time over the baseline's. Load only ever adds time."""
        ours: list[float] = []
        theirs: list[float] = []
        start = time.perf_counter()
        with rng.fork():  # Later checks must draw the numbers that the original drew.
            while _needs_more(len(ours), time.perf_counter() - start):
                ours.append(self.seconds(candidate))
                theirs.append(self.seconds(baseline))
        return min(ours) / min(theirs)

    def seconds(self, model: Model) -> float:
        inputs = _copy(self._example)
        self._synchronize()
        start = time.perf_counter()
        model(inputs)
        self._synchronize()
        return time.perf_counter() - start

    def _synchronize(self) -> None:
        if self._device is not None and self._device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(self._device)


def _needs_more(rounds: int, seconds: float) -> bool:
    if rounds < _USUAL_ROUNDS:
        return rounds < _MIN_ROUNDS or seconds < _MAX_SECONDS
    return seconds < _MIN_SECONDS


def _isolated_call(model: Model, inputs: Any) -> Any:
    """Call a model that may mutate its input, reuse its output's memory or draw random numbers."""
    with rng.fork():
        return _copy(model(_copy(inputs)))


def _copy(data: Any) -> Any:
    return tree.map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, data)
