"""`Recipe`: the loop, with a step of the user's own."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchferry._batch.fields import Prepare
from torchferry._batch.placing import Placer
from torchferry._convert.devices import Device, as_device
from torchferry._data.open import open_loader
from torchferry._data.pipeline import InputPipeline
from torchferry._data.source import Shard, Stateful
from torchferry._model.caller import parse_prepare
from torchferry._strategy import choose_strategy
from torchferry._strategy.ddp import Replica
from torchferry._train.epochs import Epochs, Limits
from torchferry._train.hooks import Callback, check_callbacks
from torchferry._train.loop import Loop, UserStep, user_step
from torchferry._train.parts import Parts
from torchferry._train.periodic import Call, Evaluate
from torchferry._train.state import Run, State

Optimizers = Stateful | Sequence[Stateful] | Mapping[Any, Stateful]


class Recipe:
    """Run `step(batch)` over a loader, with callbacks and exact resume.

    The step owns backward and the optimizers, and returns a dict or nothing. Its numbers are
    averaged over each epoch's rows. `parts` names everything with a `state_dict`: models, which
    `device` moves, optimizers, and second loaders made with `cycle`.

    >>> Recipe(lambda batch: {"size": len(batch)}, [[1, 2, 3], [4]]).run(1).history
    [{'size': 2.5}]
    """

    def __init__(
        self,
        step: UserStep,
        loader: Iterable[Any],
        *,
        device: Device = None,
        prepare: Prepare | None = None,
        parts: Mapping[str, Stateful] | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool | None = None,
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function of one batch, not a {type(step).__name__}.")
        callbacks = check_callbacks(callbacks)
        device = as_device(device)
        strategy = choose_strategy()
        held = Parts(parts, device)
        replica = Replica(strategy, held.named_modules)
        place = Placer(device, for_model=False)
        pipeline = InputPipeline(parse_prepare(prepare), place, device, for_model=False)
        epochs = Epochs(open_loader(loader), pipeline, Shard(strategy, "lockstep"))
        options = {"step": step, "prepare": prepare}
        run = Run(epochs, callbacks, progress, held, replica, options=options)
        self._loop = Loop(user_step(step), run)
        self.state = self._loop.state
        weakref.finalize(self, epochs.close)

    @classmethod
    def from_model(
        cls,
        model: nn.Module,
        train: Iterable[Any],
        valid: Iterable[Any] | None = None,
        *,
        optimizer: Optimizers,
        every_steps: int | None = None,
        device: Device = None,
        prepare: Prepare | None = None,
        parts: Mapping[str, Stateful] | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool | None = None,
    ) -> "Recipe":
        """Return a recipe whose step is `model.train_step(batch, optimizer)`.

        Each epoch, or each `every_steps`, it runs `model.validation_step(batch)` over `valid`.
        Without `valid` it calls `model.after_train()`, if there is one.
        """
        train_step = _method(model, "train_step")
        checks: list[Callback] = []
        if valid is not None:
            validation_step = _method(model, "validation_step")
            checks.append(Evaluate(validation_step, valid, every_steps=every_steps))
        elif hasattr(model, "after_train"):
            checks.append(Call(_method(model, "after_train"), every_steps=every_steps))
        return cls(
            lambda batch: train_step(batch, optimizer),
            train,
            device=device,
            prepare=prepare,
            parts={"model": model, **_named_optimizers(optimizer), **(parts or {})},
            callbacks=[*checks, *callbacks],
            progress=progress,
        )

    def run(self, epochs: int | None = None, *, steps: int | None = None) -> State:
        """Run until `epochs` epochs or `steps` steps are done in all, counting earlier runs."""
        self._loop.state = self.state
        return self._loop.run(Limits.parse(epochs, steps))


def _method(model: nn.Module, name: str) -> Callable[..., Any]:
    if isinstance(model, DistributedDataParallel):
        raise TypeError(
            "A wrapped model's own methods bypass DDP, and their gradients would not be shared. "
            "Wrap the networks inside it instead: self.net = ferry.dist.wrap(net)."
        )
    method: Callable[..., Any] | None = getattr(model, name, None)
    if not callable(method):
        raise TypeError(f"from_model needs {type(model).__name__}.{name}. Define it, or use fit.")
    return method


def _named_optimizers(optimizer: Optimizers) -> dict[str, Any]:
    if isinstance(optimizer, Mapping | list | tuple):
        pairs = optimizer.items() if isinstance(optimizer, Mapping) else enumerate(optimizer)
        return {f"optimizer_{key}": part for key, part in pairs}
    return {"optimizer": optimizer}
