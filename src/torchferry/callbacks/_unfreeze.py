"""Keep part of a model frozen for the first epochs."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Muon, Optimizer

from torchferry._base.options import check_integer
from torchferry._model.modes import restore_modes, set_mode
from torchferry._strategy.ddp import wrappers_in
from torchferry._train.hooks import BuiltIn
from torchferry._train.modes import eval_frozen
from torchferry._train.optimizer import groups_of
from torchferry._train.state import Run, State, run_of
from torchferry.callbacks._schedule import schedules_of
from torchferry.models import unwrap


class Unfreeze(BuiltIn):
    """Keep `module` frozen and in eval mode until `epoch` epochs have finished, then train it.

    Weights of it that no optimizer has join the first one when the run starts, as a group with the
    rate `lr`, or else the optimizer's default. A submodule with an `Unfreeze` of its own follows
    that one.
    """

    _stage = "first"

    def __init__(self, module: nn.Module, *, epoch: int, lr: float | None = None) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"Unfreeze takes a module, not a {type(module).__name__}.")
        if not _trainable_weights(module):
            raise ValueError(f"This {type(module).__name__} has no weights to unfreeze.")
        if lr is not None and not (isinstance(lr, Real) and 0 <= float(lr) < math.inf):
            raise ValueError(f"lr must be a number of 0 or more, not {lr!r}.")
        self._module = unwrap(module)
        self._lr = lr
        self._epoch = check_integer("epoch", epoch, least=0)
        self._is_frozen: bool | None = None  # `None` until it has acted in this run.
        self._joined: Optimizer | None = None

    def _before_resume(self, state: State) -> None:
        run = run_of(state)
        if not state.steps_done:
            self._is_frozen = None
            self._check_is_trained(run)
        self._join(run)

    def on_run_start(self, state: State) -> None:
        run = run_of(state)
        if self._is_frozen is None:
            self._set_frozen(run, True)
            trains = any(weight.requires_grad for weight in run.parts.optimized())
            if state.epoch < self._epoch and not trains:
                self._set_frozen(run, False)
                raise ValueError(
                    "Unfreeze leaves no weight to train in the first epoch. Is the head tied to a "
                    f"weight of this {type(self._module).__name__}? Then freeze a part without it."
                )
        if run.is_mid_epoch:
            self.on_epoch_start(state)
        # A checkpoint of a run without this callback has no group for the module.
        run.after_start.append(lambda state: self._join(run))

    def on_epoch_start(self, state: State) -> None:
        if self._is_frozen and state.epoch >= self._epoch:
            self._set_frozen(run_of(state), False)

    def _set_frozen(self, run: Run, is_frozen: bool) -> None:
        for weight in self._own_weights(run):
            weight.requires_grad = not is_frozen
            weight.grad = None
        if not is_frozen:
            set_mode(self._module, True)
        eval_frozen(self._module)
        self._is_frozen = is_frozen

    def _own_weights(self, run: Run) -> list[Tensor]:
        """Return the module's weights, but for those of a submodule with its own `Unfreeze`."""
        layers = set(self._module.modules())
        others: set[int] = set()
        for other in run.callbacks:
            if isinstance(other, Unfreeze) and other is not self and other._module in layers:
                if other._module is self._module:
                    raise ValueError("Two Unfreeze callbacks have the same module. Drop one.")
                others.update(map(id, other._module.parameters()))
        return [weight for weight in _trainable_weights(self._module) if id(weight) not in others]

    def _check_is_trained(self, run: Run) -> None:
        weights = self._own_weights(run)
        held = set(map(id, run.parts.weights()))
        if not run.parts.optimizers or not held.issuperset(map(id, weights)):
            raise ValueError(
                f"The {type(self._module).__name__} of Unfreeze is not part of this run. Pass a "
                "submodule of the model. In a Recipe, put the model and optimizer in parts=."
            )
        # DDP shares the gradients of just those weights that were trainable when it was built.
        wrappers = wrappers_in(run.parts.modules)
        shared = {id(w) for ddp in wrappers if ddp.find_unused_parameters for w in ddp.parameters()}
        if wrappers and not all(w.requires_grad and id(w) in shared for w in weights):
            raise ValueError(
                "The module of Unfreeze must be trainable when it is wrapped in DDP, with "
                "find_unused_parameters, or each rank would train its own copy. Wrap it with "
                "ferry.dist.wrap, and leave the freezing to Unfreeze."
            )

    def _join(self, run: Run) -> None:
        """Give the first optimizer a group of the weights that no optimizer has."""
        weights = self._own_weights(run)
        held = set(map(id, run.parts.optimized()))
        missing = [weight for weight in weights if id(weight) not in held]
        optimizer = run.parts.optimizers[0]
        if self._lr is not None and len(missing) < len(weights) and not self._has_its_rate(run):
            raise ValueError(
                f"Unfreeze has lr={self._lr}, but an optimizer already has weights of the module, "
                "at a rate of its own. Build the optimizer without them, or drop lr=."
            )
        if not missing:
            return
        _check_takes_a_group(optimizer, missing, run)
        group: dict[str, Any] = {"params": missing}
        if "param_names" in optimizer.param_groups[0]:
            names = {id(w): name for m in run.parts.modules for name, w in m.named_parameters()}
            group["params"] = [(names[id(weight)], weight) for weight in missing]
        optimizer.add_param_group(group if self._lr is None else group | {"lr": self._lr})
        self._joined = optimizer

    def _has_its_rate(self, run: Run) -> bool:
        """Whether the weights joined in an earlier run, or the script gave them the same rate."""
        own = set(map(id, self._own_weights(run)))
        groups = groups_of(run.parts.optimizers)
        groups = [group for group in groups if not own.isdisjoint(map(id, group["params"]))]
        rates = {float(g.get("max_lr", g.get("initial_lr", g["lr"]))) for g in groups}
        if rates == {self._lr}:
            self._joined = run.parts.optimizers[0]
        return self._joined is run.parts.optimizers[0]

    def state_dict(self) -> dict[str, Any]:
        # The run itself restores flags and modes only if the script starts from the same ones.
        return {
            "frozen": self._is_frozen,
            "trainable": [weight.requires_grad for weight in self._module.parameters()],
            "training": [layer.training for layer in self._module.modules()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        weights = list(self._module.parameters())
        layers = list(self._module.modules())
        if (len(weights), len(layers)) != (len(state["trainable"]), len(state["training"])):
            raise ValueError(
                "The checkpoint's Unfreeze had another module. Give Checkpoint a new folder, or "
                "the callbacks as they were."
            )
        for weight, flag in zip(weights, state["trainable"], strict=True):
            weight.requires_grad = flag
        pairs = zip(layers, state["training"], strict=True)
        restore_modes(self._module, [layer for layer, flag in pairs if flag])
        self._is_frozen = state["frozen"]


def _trainable_weights(module: nn.Module) -> list[Tensor]:
    """Return the weights that can have a gradient, which quantized ones cannot."""
    return [w for w in module.parameters() if w.is_floating_point() or w.is_complex()]


def _check_takes_a_group(optimizer: Optimizer, weights: list[Tensor], run: Run) -> None:
    if isinstance(optimizer, Muon) and any(weight.ndim != 2 for weight in weights):
        raise ValueError(
            "Unfreeze adds its module to the first optimizer, but Muon takes matrices only. Put "
            "the other optimizer first, or build the optimizers with the module's weights."
        )
    if isinstance(optimizer, LBFGS):
        raise ValueError("LBFGS has one group only. Build it with the module of Unfreeze too.")
    # A scheduler marks the groups that it knows, unless it is one for plateaus.
    is_marked = any("initial_lr" in group for group in optimizer.param_groups)
    if is_marked or schedules_of(0, run):
        raise ValueError(
            "Unfreeze must add its module to the optimizer, but a scheduler has been built on that "
            "already and would not know the new group. Use Schedule(lambda total_steps: ...), or "
            "build the optimizer with the module's weights."
        )
