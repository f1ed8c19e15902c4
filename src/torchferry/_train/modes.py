"""`Modes`: which modules are in train mode while a run trains."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from torchferry._base.torch_private import all_modules
from torchferry._model.modes import restore_modes, set_mode
from torchferry._train.parts import Parts
from torchferry.models import unwrap


class Modes:
    """Trains a model that is wholly in eval mode in train mode, but for its frozen parts.

    What is left in eval mode only because it does not train is idle, and is woken once it does.
    Any other mode is the user's choice.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts, self._roots = parts, [unwrap(module) for module in parts.modules]
        self._first = self._last = self._flags()
        self._idle: list[nn.Module] = []
        self._trains: list[Any] | None = None

    @contextmanager
    def training(self) -> Iterator[None]:
        if self._flags() != self._last:  # The script has chosen others since the last run.
            self._first = self._flags()
        self._idle = [root for root in self._roots if _is_in_eval(root)]
        resting, self._weights, self._trains = self._idle, self._parts.weights(), None
        self._trained = self._trained_now()
        self._wake()
        try:
            yield
        finally:
            for root in resting:
                if root not in self._idle:
                    restore_modes(root, [])
            self._last = self._flags()

    def follow(self) -> None:
        """Before a step: take in what has been thawed, or given to an optimizer."""
        trains = [[weight.requires_grad for weight in self._weights], self._parts.group_sizes()]
        if trains == self._trains:
            return
        before, self._trained = self._trained, self._trained_now()
        self._wake()
        self._parts.optimizer_modes.train()  # A new group begins in eval mode.
        for root in self._roots:
            if self._trains is None:
                _check_pretrained(root, self._trained)
            else:
                _check_thawed(root, self._trained - before)
        self._trains = trains

    def _trained_now(self) -> set[int]:
        return {id(weight) for weight in self._parts.optimized() if weight.requires_grad}

    def _wake(self) -> None:
        idle, self._idle = self._idle, []
        for module in idle:
            if not _holds(module, self._trained):
                self._idle.append(module)
            elif _is_in_eval(module, but=nn.RNNBase):  # Or a callback has chosen its modes.
                set_mode(module, True)
                self._idle += rest_frozen(module)

    def _layers(self) -> list[nn.Module]:
        return [layer for root in self._roots for layer in all_modules(root)]

    def _flags(self) -> list[bool]:
        return [bool(layer.training) for layer in self._layers()]

    def state_dict(self) -> dict[str, Any]:
        idle = set(map(id, self._idle))
        numbers = [number for number, layer in enumerate(self._layers()) if id(layer) in idle]
        return {"first": self._first, "now": self._flags(), "idle": numbers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Put back the modes that the run chose, unless the script now starts from others."""
        layers = self._layers()
        if state["first"] == self._first and len(state["now"]) == len(layers):
            training = [layer for layer, flag in zip(layers, state["now"], strict=True) if flag]
            for root in self._roots:
                restore_modes(root, training)
            self._idle = [layers[number] for number in state["idle"]]


def _is_in_eval(module: nn.Module, but: type | tuple[()] = ()) -> bool:
    return not any(layer.training and not isinstance(layer, but) for layer in all_modules(module))


def _holds(module: nn.Module, weights: set[int], recurse: bool = True) -> bool:
    return any(id(weight) in weights for weight in module.parameters(recurse))


def _check_pretrained(root: nn.Module, trained: set[int]) -> None:
    """`from_pretrained` leaves a backbone in eval mode, which looks like the user's own choice."""
    for name, module in root.named_modules():
        if _is_pretrained(module) and not module.training:
            resting = [layer for layer in module.modules() if not layer.training]
            # New layers within a backbone are adapters. Beside one they are a head, which may
            # rightly train alone.
            is_backbone = not any(map(_is_pretrained, all_modules(module)[1:]))
            is_trained = any(_holds(layer, trained, recurse=False) for layer in resting)
            is_adapted = is_backbone and _holds(module, trained)
            if (is_trained or is_adapted) and any(map(_minds_mode, resting)):
                return _warn("pretrained", name)


def _check_thawed(root: nn.Module, thawed: set[int]) -> None:
    """A single layer in eval mode, such as a batch norm, was put there on purpose."""
    for name, module in root.named_modules() if thawed else ():
        is_resting = not module.training and _is_in_eval(module) and _holds(module, thawed)
        if is_resting and any(map(_minds_mode, all_modules(module)[1:])):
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


def _minds_mode(layer: nn.Module) -> bool:
    drops = isinstance(layer, nn.Dropout) and layer.p > 0
    switches = ("track_running_stats", "gradient_checkpointing")
    return drops or any(getattr(layer, switch, False) for switch in switches)


def rest_frozen(module: nn.Module) -> list[nn.Module]:
    """Put the submodules whose weights are all frozen in eval mode, and return them."""
    flags = [weight.requires_grad for weight in module.parameters()]
    if not flags or any(flags):
        return [frozen for child in module.children() for frozen in rest_frozen(child)]
    set_mode(module, False)
    for layer in module.modules():
        # cuDNN passes gradients back through a recurrent layer only in train mode.
        if isinstance(layer, nn.RNNBase) and not layer.dropout:
            layer.train(next(layer.parameters()).is_cuda)
    return [module]
