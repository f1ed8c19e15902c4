"""Supervised training, as a recipe."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from torchferry._base.options import whole_number
from torchferry._batch.placing import Placer
from torchferry._convert.devices import Device, as_device
from torchferry._data.pipeline import Feed
from torchferry._model.caller import (
    Call,
    Caller,
    Prepare,
    read_autocast,
    read_model,
    read_prepare,
)
from torchferry._model.discovery import find_modules
from torchferry._strategy.group import world_size
from torchferry._train.evaluate import Validation
from torchferry._train.hooks import EVALUATION, Hooks, is_ours, turn_of
from torchferry._train.metrics import Metrics
from torchferry._train.parts import Parts
from torchferry._train.recipe import Recipe, read_limits
from torchferry._train.state import State
from torchferry._train.supervised import (
    Loss,
    Supervised,
    as_loader,
    check_loss,
    check_same_encoding,
)
from torchferry._train.update import Update, all_finite
from torchferry._train.votes import Ranks


def fit(
    model: Any,
    data: Any,
    *,
    loss: Loss,
    optimizer: Optimizer,
    epochs: int | None = None,
    steps: int | None = None,
    valid: Any = None,
    metrics: Mapping[str, Any] | None = None,
    batch_size: int = 64,
    shuffle: bool = True,
    device: Device = "auto",
    prepare: Prepare | None = None,
    call: Call | None = None,
    accumulate: int = 1,
    clip_norm: float | None = None,
    autocast: Any = None,
    drop_last: bool = False,
    valid_prepare: Prepare | None = None,
    valid_every_steps: int | None = None,
    callbacks: Iterable[Any] = (),
    progress: bool | None = None,
) -> State:
    """Train a model. With a `Checkpoint`, running the same call again resumes it, bit for bit.

    >>> model, x = nn.Linear(1, 1), torch.rand(100, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    >>> state = fit(model, (x, 2 * x), loss=nn.MSELoss(), optimizer=optimizer, epochs=50)
    >>> state.steps_done, state.history[-1]["loss"] < 1e-3
    (100, True)

    Args:
        model: A module, or a function that runs modules.
        data: Columns, a Dataset or a loader. A batch is `(inputs, target)`, or has `"labels"`.
        loss: `loss(output, target)` gives the batch's mean. `"model"` asks the model for it.
        optimizer: Built from the model's parameters.
        epochs: The total, counting those of a resumed run.
        steps: The total of updates. With both limits, the first reached ends the run.
        valid: Data to evaluate each epoch, which gives `valid_loss` and `valid_<metric>`.
        metrics: torchmetrics objects, or functions of all validation `(outputs, targets)`.
        batch_size: For columns and Datasets. Under `torchrun`, the rows of all ranks together.
        shuffle: For columns and Datasets.
        device: Where the model is moved and trained.
        prepare: Reshapes or tokenizes each batch on the host.
        call: `call(model, inputs)` replaces the rule that spreads tuples and mappings.
        accumulate: Batches in one update, weighted by their rows.
        clip_norm: The largest norm of all gradients together.
        autocast: `"bfloat16"`, or `"float16"`, which also scales the loss.
        drop_last: Leave out each epoch's short last batch. For columns and Datasets.
        valid_prepare: `prepare` for `valid`, if its layout differs.
        valid_every_steps: Evaluate this often, and not each epoch.
        callbacks: Objects with `on_*` methods, such as those in `ferry.callbacks`.
        progress: `None` shows progress once the work has taken a second.
    """
    epochs, steps = read_limits(epochs, steps)
    check_loss(loss)
    _check_options(loss, optimizer, clip_norm)
    if valid is None and (metrics or valid_prepare or valid_every_steps):
        raise ValueError("metrics and valid_* are about validation data, so they need valid=.")
    batch_size = whole_number("batch_size", batch_size)
    group = whole_number("accumulate", accumulate)
    callbacks, shared = Hooks(callbacks).callbacks, world_size() > 1
    precision, target = read_autocast(autocast), as_device(device)
    loader = as_loader(data, batch_size, prepare is not None, shuffle=shuffle, drop_last=drop_last)

    caller = Caller(read_model(model, call), call, target, precision)
    supervised = Supervised(caller, loss)
    tracked = Metrics(metrics, caller.device, shared)
    if valid is not None:
        held_out = as_loader(valid, batch_size, bool(prepare or valid_prepare))
        check_same_encoding(held_out, loader)
        callbacks.insert(
            0, Validation(supervised, held_out, tracked, valid_prepare, valid_every_steps)
        )

    named = {f"model_{number}" if number else "model": m for number, m in enumerate(caller.modules)}
    extras: dict[str, Any] = {"optimizer": optimizer}
    heads = [m for m in find_modules(loss) if m.state_dict() and m not in caller.modules]
    extras |= {f"loss_{number}" if number else "loss": head for number, head in enumerate(heads)}
    if precision == torch.float16:
        if isinstance(optimizer, LBFGS):
            raise ValueError('LBFGS cannot work with loss scaling. Use autocast="bfloat16".')
        extras["scaler"] = torch.GradScaler(caller.device.type if caller.device else "cpu")
    parts = Parts(named | extras, target)
    place = Placer(caller.device, caller.floats)
    feed = Feed(loader, read_prepare(prepare), place, for_model=True, group=group, shared=shared)
    update = Update(supervised, parts, optimizer, clip_norm, extras.get("scaler"))
    recipe = _Fit(update, feed, parts, Hooks(callbacks), tracked, progress)
    with torch.enable_grad(), closing(feed):
        return recipe.run(epochs, steps=steps)


def _check_options(loss: Loss, optimizer: Any, clip_norm: float | None) -> None:
    if loss is None:
        raise TypeError('loss is None. Give a function of (output, target), or "model".')
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch optimizer, such as torch.optim.AdamW(model.parameters()), "
            f"not {optimizer!r}."
        )
    if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
        raise ValueError(f"clip_norm must be a positive number, not {clip_norm!r}.")


class _Fit(Recipe):
    def __init__(
        self,
        update: Update,
        feed: Feed,
        parts: Parts,
        hooks: Hooks,
        tracked: Metrics,
        progress: bool | None,
    ) -> None:
        self._update, self._tracked = update, tracked
        self._is_all_ours = all(map(is_ours, hooks.callbacks))
        ranks = Ranks(every_step=not self._is_all_ours) if feed.shared else None
        self._assemble(self._train, feed, parts, hooks, ranks, progress)

    def _train(self, batch: Any) -> dict[str, float]:
        return self._update(self._pieces, self.state)

    def _wrappers(self) -> list[DistributedDataParallel]:
        return self._update.wrappers

    def _expected_metrics(self) -> list[str] | None:
        evaluations = [c for c in self._hooks.callbacks if turn_of(c) == EVALUATION]
        if not self._is_all_ours or not all(type(c) is Validation for c in evaluations):
            return None
        names = ["loss", *(name for c in self._hooks.callbacks for name in getattr(c, "_adds", ()))]
        return names + [f"valid_{name}" for name in ("loss", *self._tracked.named) if evaluations]

    def _may_name_losses(self) -> bool:
        return not getattr(self._update.loss, "__module__", "").startswith("torch.")

    def _check_savable(self) -> None:
        weights = [w for w in self._parts.optimized() if not nn.parameter.is_lazy(w)]
        if not all_finite(weights):
            raise FloatingPointError(
                f"The optimizer made a weight infinite or NaN by step {self.state.steps_done}, so "
                "no checkpoint is written. Lower the learning rate."
            )
