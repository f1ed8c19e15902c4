"""`BestWeights`: the copy of a run's weights that `EarlyStopping` puts back."""

import copy
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from torchferry._train.frozen import FrozenWeights
from torchferry._train.module_state import fill_state, live_state, split_state
from torchferry._train.parts import Parts
from torchferry.models import unwrap


class BestWeights:
    """On the host, with tied weights once. A frozen weight is copied only when it is thawed."""

    def __init__(self, states: Sequence[dict[str, Any]] = (), loose: Sequence[Tensor] = ()) -> None:
        self._states, self._loose = list(states), list(loose)
        self._frozen: list[dict[str, str]] = [{} for _ in states]  # Fingerprints, by module.
        self._watched: list[tuple[Tensor, int, str]] = []  # Each with its module and its name.
        self._tracker = FrozenWeights()
        self._hook: RemovableHandle | None = None

    def open(self, parts: Parts) -> None:
        """Start to watch for what is thawed."""
        self.close()
        self._tracker = parts.frozen
        self._tracker.watch()
        for number, (module, frozen) in enumerate(zip(parts.modules, self._frozen, strict=False)):
            state = live_state(unwrap(module)) if frozen else {}
            self._watched += [(state[name], number, name) for name in frozen]
        thread = threading.get_ident()

        def before_update(*arguments: object) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                self.take_thawed()

        if self._watched:  # A later callback, or the step itself, may thaw a weight and train it.
            self._hook = register_optimizer_step_pre_hook(before_update)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._watched, self._tracker, self._hook = [], FrozenWeights(), None

    def take(self, parts: Parts) -> None:
        copies: dict[int, Any] = {}
        with parts.optimizer_modes.evaluating():
            fingerprints = parts.frozen.fingerprints()
            splits = [split_state(unwrap(module), fingerprints) for module in parts.modules]
            self._states, self._frozen = [s for s, _ in splits], [frozen for _, frozen in splits]
            for state in self._states:
                state.update({name: _on_host(value, copies) for name, value in state.items()})
            self._loose = [_on_host(weight, copies) for weight in parts.free_weights()]
        self.open(parts)

    def take_thawed(self) -> None:
        if not any(weight.requires_grad for weight, _, _ in self._watched):
            return
        copies: dict[int, Any] = {}
        for weight, number, name in self._watched:
            if weight.requires_grad and self._tracker.matches(weight, self._frozen[number][name]):
                self._states[number][name] = _on_host(weight, copies)
                del self._frozen[number][name]
        self._watched = [each for each in self._watched if not each[0].requires_grad]

    def restore(self, parts: Parts) -> None:
        if not (self._states or self._loose):
            return
        modules = [unwrap(module) for module in parts.modules]
        for module, frozen in zip(modules, self._frozen, strict=True):
            if frozen and (changed := parts.frozen.changed(live_state(module), frozen)):
                return warnings.warn(
                    f"EarlyStopping cannot restore the best weights, so the last ones stay: the "
                    f"frozen weight {changed!r} has been changed in place since, and it has no "
                    "copy of that. Make it a buffer, or leave requires_grad on.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        for module, state, frozen in zip(modules, self._states, self._frozen, strict=True):
            module.load_state_dict(fill_state(state, module) if frozen else state)
        for weight, best in zip(parts.free_weights(), self._loose, strict=True):
            weight.detach().copy_(best)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._states, "loose": self._loose, "frozen": self._frozen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()
        self._states, self._loose = state["weights"], state["loose"]
        self._frozen = state.get("frozen", [{} for _ in self._states])


def _on_host(value: Any, copies: dict[int, Any]) -> Any:
    """One copy of each object. `copies` holds the original too, so that its `id` stays taken."""
    if id(value) not in copies:
        is_tensor = isinstance(value, Tensor)
        clone = value.detach().to("cpu", copy=True) if is_tensor else copy.deepcopy(value)
        copies[id(value)] = value, clone
    return copies[id(value)][1]
