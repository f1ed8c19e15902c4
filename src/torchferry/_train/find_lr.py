"""`find_lr`: a short `fit` at rising learning rates, which is then undone."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.optim import Optimizer

from torchferry._base.options import check_integer
from torchferry._batch.fields import Prepare
from torchferry._convert.arrays import Array
from torchferry._convert.devices import Device, as_device
from torchferry._data.source import Stateful
from torchferry._model.caller import Call, check_model
from torchferry._model.discovery import find_modules
from torchferry._train.fit import fit
from torchferry._train.loss_weight import Weigh
from torchferry._train.optimizer import check_optimizers, groups_of, initial_rates, update_group
from torchferry._train.parts import Parts
from torchferry._train.rollback import rolled_back
from torchferry._train.splitter import MicroBatchSize
from torchferry._train.state import State, run_of
from torchferry._train.supervised import Augment, Loss
from torchferry.plot._curves import range_test

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIN_STEPS = 10
_MIN_EARLY_STEPS = 4  # Those that give the level from which the loss falls, and its noise.
_STANDARD_ERRORS = 4
_MIN_FALL = 0.02  # Of the loss.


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


def find_lr(
    model: Any,
    data: Any,
    *,
    loss: Loss,
    optimizer: Optimizer | Sequence[Optimizer],
    start: float = 1e-7,
    end: float = 10.0,
    steps: int = 100,
    batch_size: int | None = None,
    shuffle: bool = True,
    device: Device = "auto",
    prepare: Prepare | None = None,
    call: Call | None = None,
    accumulate: int = 1,
    clip_norm: float | None = None,
    autocast: Any = None,
    drop_last: bool = False,
    progress: bool | None = None,
    loss_weight: Weigh | None = None,
    micro_batch_size: MicroBatchSize | None = None,
    augment: Augment | None = None,
) -> RangeTest:
    """Train at rising learning rates until the loss diverges, and suggest one of them.

    The model, the optimizer, the loader and the random state end as they began, except that the
    model stays on `device`. Keywords that are not listed here are those of `fit`.

    >>> model, x = torch.nn.Linear(1, 1), torch.rand(1000, 1)
    >>> optimizer = torch.optim.SGD(model.parameters())
    >>> found = find_lr(model, (x, 5 * x), loss=torch.nn.MSELoss(), optimizer=optimizer)
    >>> 0.01 < found.suggestion < 1
    True

    Args:
        optimizer: The rates are those of its group with the largest. Others keep their ratio to it.
        start: The first learning rate.
        end: The last.
        steps: Updates from one to the other, each at the same multiple of the rate before.

    Returns:
        An object with `suggestion`, `plot()`, `lrs` and `losses`. If the losses show no good rate,
        `suggestion` is `None`, and a warning and `reason` say why.
    """
    if not all(isinstance(lr, Real) for lr in (start, end)) or not 0 < start < end < math.inf:
        raise ValueError(
            f"start and end must be rates with 0 < start < end, not {start!r}, {end!r}."
        )
    lrs = np.geomspace(start, end, check_integer("steps", steps, least=_MIN_STEPS)).tolist()
    optimizers = check_optimizers(optimizer)
    sweep = _Sweep(optimizers, lrs)
    # Move first: that may replace weights, and starts the device's generator.
    _parts([check_model(model, call), call, loss], optimizers, as_device(device))
    functions = [model, call, loss, prepare, augment, loss_weight]
    with rolled_back(_parts(functions, optimizers), data, functions):
        try:
            fit(
                model,
                data,
                loss=loss,
                optimizer=optimizer,
                steps=steps,
                batch_size=batch_size,
                shuffle=shuffle,
                device=device,
                prepare=prepare,
                call=call,
                accumulate=accumulate,
                clip_norm=clip_norm,
                autocast=autocast,
                drop_last=drop_last,
                callbacks=[sweep],
                progress=progress,
                loss_weight=loss_weight,
                augment=augment,
                micro_batch_size=micro_batch_size,
            )
        except FloatingPointError:
            if not sweep.losses:  # No learning rate is to blame.
                raise
    if not sweep.losses:
        raise ValueError(f"{steps} batches in a row had no label in use, so there is no loss.")
    found = _suggest(sweep.lrs, sweep.losses, sweep.weights, has_stopped=sweep.lrs[-1] < lrs[-1])
    if found.reason is not None:
        warnings.warn(found.reason, RuntimeWarning, stacklevel=2)
    return found


def _parts(
    functions: list[Any], optimizers: list[Optimizer], device: torch.device | None = None
) -> Parts:
    found: list[Stateful] = [*find_modules(*functions), *optimizers]
    return Parts({f"part {number}": part for number, part in enumerate(found)}, device)


class _Sweep:
    """Sets each step's learning rates, records its loss, and stops the run when that diverges."""

    def __init__(self, optimizers: list[Optimizer], planned: list[float]) -> None:
        if any(group.get("lr") is None for group in groups_of(optimizers)):
            raise ValueError("The optimizer has a group with no learning rate to vary. Give lr=.")
        rates = initial_rates(optimizers)
        self._ratios = [rate / max(rates) if any(rates) else 1.0 for rate in rates]
        self._planned = planned
        self.lrs: list[float] = []
        self.losses: list[float] = []
        self.weights: list[float] = []

    def on_batch_start(self, state: State) -> None:
        groups = groups_of(run_of(state).parts.optimizers)
        for group, ratio in zip(groups, self._ratios, strict=True):
            update_group(group, {"lr": self._planned[state.steps_done] * ratio})

    def on_batch_end(self, state: State) -> None:
        run = run_of(state)
        own = run.last_step.weight
        total, weight = run.strategy.all_reduce([state.output["loss"] * own, own])
        if weight:
            self.lrs.append(self._planned[state.steps_done - 1])
            self.losses.append(total / weight)
            self.weights.append(weight)
            if _has_diverged(self.losses):
                state.stop()


def _has_diverged(losses: Sequence[float]) -> bool:
    """Whether the loss has doubled since the first steps, by more than their noise explains."""
    first = losses[:-3][:_MIN_STEPS]
    if len(first) < 3:
        return False
    level = np.mean(first)
    return bool(min(losses[-3:]) > level + max(abs(level), 4 * np.std(first)))


def _suggest(
    lrs: list[float], losses: list[float], weights: list[float], has_stopped: bool
) -> RangeTest:
    """Suggest a quarter of the rate at which the loss has made nine tenths of its fall.

    The lowest loss itself is a poor guide: it may lie anywhere on a plateau, up to its far edge.
    """
    loss = np.array(losses)
    weight = np.array(weights)
    # A mean over earlier steps alone would lag behind, and so suggest too high a rate.
    reach = max(1, len(loss) // 25)
    windows = [slice(max(step - reach, 0), step + reach + 1) for step in range(len(loss))]
    smooth = np.array([np.average(loss[near], weights=weight[near]) for near in windows])
    best = int(smooth.argmin())
    early = slice(max(best // 2, _MIN_EARLY_STEPS))
    fall = np.average(loss[early], weights=weight[early]) - smooth[best]

    def without_suggestion(reason: str) -> RangeTest:
        reason = f"No learning rate to suggest: {reason}"
        return RangeTest(lrs, losses, smooth.tolist(), None, reason)

    if has_stopped and len(loss) < _MIN_STEPS and best < _MIN_EARLY_STEPS:
        return without_suggestion(
            f"the loss diverged by {lrs[-1]:.2g}, almost at once. Lower start, or look "
            "for NaN in the data."
        )
    if (
        best < _MIN_EARLY_STEPS
        or smooth[best] >= loss[0]  # It has only recovered from the first updates.
        or fall <= _MIN_FALL * abs(smooth[best])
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
    """Return the standard error of the difference between the losses in `early` and `low`."""
    # Each estimates the variance of a loss of weight one. A trend adds little to them.
    variances = np.diff(loss) ** 2 / (1 / weight[1:] + 1 / weight[:-1])
    at_first = variances[: early.stop - 1].mean()
    later = max(at_first, variances[early.stop - 1 : best].mean())  # Noise grows with the rate.
    return float(np.sqrt(at_first / weight[early].sum() + later / weight[low].sum()))
