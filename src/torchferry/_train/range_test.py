"""`RangeTest`: the losses at rising learning rates, and the rate that they suggest."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from torchferry._convert.arrays import Array
from torchferry.plot._range_test import range_test

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEAST_STEPS = 10
_LEAST_EARLY_STEPS = 4  # Those that give the level from which the loss falls, and its noise.
_STANDARD_ERRORS = 4
_LEAST_FALL = 0.02  # Of the loss.


@dataclass(frozen=True)
class RangeTest:
    """What `find_lr` found.

    Attributes:
        lrs: The learning rate of each step, for the parameter group with the largest.
        losses: The loss of each step.
        smoothed: Their moving average.
        suggestion: A learning rate to train with, or `None` if the losses show none.
        reason: Why there is no suggestion, and what to try.
    """

    lrs: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)
    smoothed: list[float] = field(repr=False)
    suggestion: float | None
    reason: str | None = None

    def plot(self) -> "Figure":
        """Draw the loss against the learning rate, and return the figure."""
        title = self.reason or f"suggestion: {self.suggestion:.2g}"
        return range_test(self.lrs, self.losses, self.smoothed, self.suggestion, title)


def has_diverged(losses: Sequence[float]) -> bool:
    """Whether the loss has doubled since the first steps, by more than their noise explains."""
    first, last = losses[:-3][:LEAST_STEPS], losses[-3:]
    if len(first) < 3:
        return False
    level = np.mean(first)
    return bool(min(last) > level + max(abs(level), 4 * np.std(first)))


def judge(
    lrs: list[float], losses: list[float], weights: list[float], has_stopped: bool
) -> RangeTest:
    """Suggest a quarter of the rate at which the loss has made nine tenths of its fall.

    The lowest loss itself is a poor guide: it may lie anywhere on a plateau, up to its far edge.
    """
    loss, weight = np.array(losses), np.array(weights)
    # A mean over earlier steps alone would lag behind, and so suggest too high a rate.
    reach = max(1, len(loss) // 25)
    windows = [slice(max(step - reach, 0), step + reach + 1) for step in range(len(loss))]
    smooth = np.array([np.average(loss[near], weights=weight[near]) for near in windows])
    best = int(smooth.argmin())
    early = slice(max(best // 2, _LEAST_EARLY_STEPS))
    fall = np.average(loss[early], weights=weight[early]) - smooth[best]

    def without_suggestion(reason: str) -> RangeTest:
        return RangeTest(
            lrs, losses, smooth.tolist(), None, f"No learning rate to suggest: {reason}"
        )

    if has_stopped and len(loss) < LEAST_STEPS and best < _LEAST_EARLY_STEPS:
        return without_suggestion(
            f"the loss diverged by {lrs[-1]:.2g}, almost at once. Lower start, or look "
            "for NaN in the data."
        )
    if (
        best < _LEAST_EARLY_STEPS
        or smooth[best] >= loss[0]  # It has only recovered from the first updates.
        or fall <= _LEAST_FALL * abs(smooth[best])
        or fall <= _STANDARD_ERRORS * _standard_error(loss, weight, early, windows[best], best)
    ):
        return without_suggestion(
            f"from {lrs[0]:.2g} to {lrs[-1]:.2g}, the loss did not fall by more than its noise. "
            "Try larger batches, more steps or a wider range."
        )
    knee = early.stop + int(np.argmax(smooth[early.stop :] <= smooth[best] + fall / 10))
    if not has_stopped and knee >= len(loss) - 1 - reach:
        return without_suggestion(f"the loss was still falling at {lrs[-1]:.2g}. Raise end.")
    return RangeTest(lrs, losses, smooth.tolist(), float(f"{lrs[knee] / 4:.2g}"))


def _standard_error(loss: Array, weight: Array, early: slice, low: slice, best: int) -> float:
    """Of the difference between the mean losses in `early` and `low`."""
    # Each estimates the variance of a loss of weight one. A trend adds little to them.
    variances = np.diff(loss) ** 2 / (1 / weight[1:] + 1 / weight[:-1])
    at_first = variances[: early.stop - 1].mean()
    later = max(at_first, variances[early.stop - 1 : best].mean())  # Noise grows with the rate.
    return float(np.sqrt(at_first / weight[early].sum() + later / weight[low].sum()))
