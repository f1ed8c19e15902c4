"""Train and eval mode during a run: of modules, and of optimizers that have modes."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchferry._base.torch_private import all_modules
from torchferry._batch.digest import digest
from torchferry._model.modes import restore_modes, set_mode
from torchferry._train.optimizer import weights_of
from torchferry.models import unwrap


class Modes:
    """Trains a model that is wholly in eval mode in train mode, but for its frozen parts.

    A module that is left in eval mode only because it does not train is idle, and is woken once it
    does. Any other mode is the user's choice.
    """

    def __init__(self, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self._roots = [unwrap(module) for module in modules]
        self._optimizers = optimizers
        self._first = self._last = modes_of(self._roots)
        self._idle: list[nn.Module] = []
        self._trained: set[int] | None = None  # The weights that the last step trained, by `id`.

    @contextmanager
    def training(self) -> Iterator[None]:
        """Wake what trains, and on exit put a model that was in eval mode back into it."""
        if modes_of(self._roots) != self._last:  # The script has chosen others since the last run.
            self._first = modes_of(self._roots)
        self._idle = were_in_eval = [root for root in self._roots if _is_in_eval(root)]
        self._trained = None
        self._wake(self._trained_now())
        try:
            yield
        finally:
            for root in were_in_eval:
                if root not in self._idle:
                    restore_modes(root, [])
            self._last = modes_of(self._roots)

    def follow(self) -> bool:
        """Wake what has been thawed or given to an optimizer, and return whether anything has."""
        before = self._trained
        self._trained = trained = self._trained_now()
        if trained == before:
            return False
        self._wake(trained)
        for root in self._roots:
            if before is None:
                _check_pretrained(root, trained)
            else:
                _check_thawed(root, trained - before)
        return True

    def _trained_now(self) -> set[int]:
        return {id(weight) for weight in weights_of(self._optimizers) if weight.requires_grad}

    def _wake(self, trained: set[int]) -> None:
        still_idle = []
        for module in self._idle:
            if not _holds(module, trained):
                still_idle.append(module)
            elif _is_in_eval(module, but=nn.RNNBase):  # Or a callback has chosen its modes.
                set_mode(module, True)
                still_idle += eval_frozen(module)
        self._idle = still_idle

    def state_dict(self) -> dict[str, Any]:
        idle = set(map(id, self._idle))
        numbers = [n for n, layer in enumerate(_layers(self._roots)) if id(layer) in idle]
        return {"first": self._first, "now": modes_of(self._roots), "idle": numbers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Put back the modes that the run chose, unless the script now starts from others."""
        if state["first"] == self._first and set_modes(self._roots, state["now"]):
            layers = _layers(self._roots)
            self._idle = [layers[number] for number in state["idle"]]


def _layers(roots: Sequence[nn.Module]) -> list[nn.Module]:
    return [layer for root in roots for layer in all_modules(root)]


def modes_of(roots: Sequence[nn.Module]) -> list[bool]:
    """Return the `training` flag of each submodule, breadth first."""
    return [bool(layer.training) for layer in _layers(roots)]


def set_modes(roots: Sequence[nn.Module], flags: Sequence[bool]) -> bool:
    """Set the flags that `modes_of` gave, and return `False` if they are of other modules."""
    layers = _layers(roots)
    if len(flags) != len(layers):
        return False
    for root in roots:
        restore_modes(root, [layer for layer, flag in zip(layers, flags, strict=True) if flag])
    return True


def eval_frozen(module: nn.Module) -> list[nn.Module]:
    """Put the submodules whose weights are all frozen in eval mode, and return them."""
    flags = [weight.requires_grad for weight in module.parameters()]
    if not flags or any(flags):
        return [frozen for child in module.children() for frozen in eval_frozen(child)]
    set_mode(module, False)
    for layer in module.modules():
        # cuDNN passes gradients back through a recurrent layer only in train mode.
        if isinstance(layer, nn.RNNBase) and not layer.dropout:
            layer.train(next(layer.parameters()).is_cuda)
    return [module]


def _is_in_eval(module: nn.Module, but: type | tuple[()] = ()) -> bool:
    return not any(layer.training and not isinstance(layer, but) for layer in all_modules(module))


def _holds(module: nn.Module, weights: set[int], recurse: bool = True) -> bool:
    return any(id(weight) in weights for weight in module.parameters(recurse))


def _check_pretrained(root: nn.Module, trained: set[int]) -> None:
    """Warn of a backbone that trains in the eval mode in which `from_pretrained` left it."""
    for name, module in root.named_modules():
        if _is_pretrained(module) and not module.training:
            in_eval = [layer for layer in module.modules() if not layer.training]
            # New layers within a backbone are adapters. Beside one they are a head, which may
            # rightly train alone.
            is_backbone = not any(map(_is_pretrained, all_modules(module)[1:]))
            is_trained = any(_holds(layer, trained, recurse=False) for layer in in_eval)
            is_adapted = is_backbone and _holds(module, trained)
            if (is_trained or is_adapted) and any(map(_depends_on_mode, in_eval)):
                return _warn("pretrained", name)


def _check_thawed(root: nn.Module, thawed: set[int]) -> None:
    """Warn of a block that was thawed and left in eval mode. A single layer is there on purpose."""
    for name, module in root.named_modules() if thawed else ():
        is_left = not module.training and _is_in_eval(module) and _holds(module, thawed)
        if is_left and any(map(_depends_on_mode, all_modules(module)[1:])):
            return _warn("thawed", name)


def _warn(kind: str, name: str) -> None:
    subject = f"submodule {name!r}" if name else "model"
    warnings.warn(
        f"The {kind} {subject} is being trained in eval mode, without dropout, batch statistics "
        "or activation checkpointing. Call model.train() first, or freeze it.",
        RuntimeWarning,
        stacklevel=2,
    )


def _is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "from_pretrained") and bool(all_modules(module)[1:])


def _depends_on_mode(layer: nn.Module) -> bool:
    drops = isinstance(layer, nn.Dropout) and layer.p > 0
    switches = ("track_running_stats", "gradient_checkpointing")
    return drops or any(getattr(layer, switch, False) for switch in switches)


class OptimizerModes:
    """Switches optimizers with `train()` and `eval()`, such as the schedule-free ones.

    Each mode has its own weights, and there and back rounds them. So the training weights are set
    aside in eval mode, and put back exactly.
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        self.optimizers = [
            part
            for part in parts
            if hasattr(part, "param_groups")
            and all(callable(getattr(part, mode, None)) for mode in ("train", "eval"))
        ]
        self.training_weights: list[Tensor] = []
        self._is_evaluating = False
        self._left_at: str | None = None  # A digest of the weights at the end of the last run.

    def weights(self) -> list[Tensor]:
        """Return the weights, in the order in which they are set aside."""
        return [w for w in weights_of(self.optimizers) if not nn.parameter.is_lazy(w)]

    def train(self, weights: Sequence[Tensor] = ()) -> None:
        """Go to train mode, and to exactly these weights if any are given."""
        self._switch("train")
        self._put(weights)

    def begin_run(self) -> None:
        """Go to train mode, and to the last run's training weights if nothing has changed since."""
        is_untouched = self.training_weights and self._left_at == digest(self.weights())
        self.train(self.training_weights if is_untouched else ())
        self.training_weights = []
        self._is_evaluating = False

    def end_run(self) -> None:
        """Go to eval mode, and stay there."""
        if self.optimizers and not self._is_evaluating:
            self._eval()
            self._left_at = digest(self.weights())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Give the model its eval weights within the block."""
        if self._is_evaluating or not self.optimizers:
            yield
            return
        self._eval()
        try:
            yield
        finally:
            if self.training_weights:
                self.train(self.training_weights)
            self.training_weights = []
            self._is_evaluating = False

    def _eval(self) -> None:
        """Go to eval mode. Nothing is set aside if a callback has chosen that already."""
        before = [weight.detach().clone() for weight in self.weights()]
        self._is_evaluating = True
        self._switch("eval")
        if all(map(torch.equal, self.weights(), before)):  # No optimizer tells its mode.
            self._switch("train")
            was_in_eval = not all(map(torch.equal, self.weights(), before))
            self._switch("eval")
            self._put(before)
            if was_in_eval:
                return
        self.training_weights = before

    def _switch(self, mode: str) -> None:
        for optimizer in self.optimizers:
            getattr(optimizer, mode)()

    def _put(self, values: Sequence[Tensor]) -> None:
        for weight, value in zip(self.weights(), values, strict=False):
            weight.detach().copy_(value)
