"""`find_lr`: a short `fit` at rising learning rates, which is then undone."""

import math
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from torchferry._base.options import check_integer
from torchferry._batch.fields import Prepare
from torchferry._convert.devices import Device, as_device
from torchferry._data.source import Stateful
from torchferry._model.caller import Call, read_model
from torchferry._model.discovery import find_modules
from torchferry._train.backward import Augment
from torchferry._train.fit import DEFAULT_SIZE, fit
from torchferry._train.loss_weight import Weigh
from torchferry._train.micro_batches import MicroBatchSize
from torchferry._train.optimizer import read_optimizers
from torchferry._train.parts import Parts
from torchferry._train.range_test import LEAST_STEPS, RangeTest, has_diverged, judge
from torchferry._train.rollback import rolled_back
from torchferry._train.state import State, run_of
from torchferry._train.supervised import Loss


def find_lr(
    model: Any,
    data: Any,
    *,
    loss: Loss,
    optimizer: Optimizer | Sequence[Optimizer],
    start: float = 1e-7,
    end: float = 10.0,
    steps: int = 100,
    batch_size: int = DEFAULT_SIZE,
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
    lrs = np.geomspace(start, end, check_integer("steps", steps, least=LEAST_STEPS)).tolist()
    optimizers = read_optimizers(optimizer)
    sweep = _Sweep(optimizers, lrs)
    # Move first: that may replace weights, and starts the device's generator.
    _parts([read_model(model, call), call, loss], optimizers, as_device(device))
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
    found = judge(sweep.lrs, sweep.losses, sweep.weights, has_stopped=sweep.lrs[-1] < lrs[-1])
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
        self._optimizers, self._planned = optimizers, planned
        self._ratios = _ratios(self._groups())
        self.lrs: list[float] = []
        self.losses: list[float] = []
        self.weights: list[float] = []

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def on_batch_start(self, state: State) -> None:
        for group, ratio in zip(self._groups(), self._ratios, strict=True):
            lr = self._planned[state.steps_done] * ratio
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr

    def on_batch_end(self, state: State) -> None:
        run = run_of(state)
        total, weight = run.strategy.all_reduce([state.output["loss"] * run.weight, run.weight])
        if weight:
            self.lrs.append(self._planned[state.steps_done - 1])
            self.losses.append(total / weight)
            self.weights.append(weight)
            if has_diverged(self.losses):
                state.stop()


def _ratios(groups: list[dict[str, Any]]) -> list[float]:
    """Each group's learning rate over the largest."""
    if any(group.get("lr") is None for group in groups):
        raise ValueError("The optimizer has a group with no learning rate to vary. Give it lr=.")
    lrs = [float(group.get("initial_lr", group["lr"])) for group in groups]  # Before any schedule.
    return [lr / max(lrs) if any(lrs) else 1.0 for lr in lrs]
