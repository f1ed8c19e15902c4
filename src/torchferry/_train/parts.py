"""`Parts`: the models, optimizers and other objects that a run changes and a checkpoint saves."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchferry._convert.move import current, move_module, move_weight
from torchferry._data.source import Stateful
from torchferry._model.optimized import check_optimized_weights
from torchferry._train.frozen import (
    FrozenWeights,
    differing,
    fill_state,
    frozen_mismatch,
    live_state,
    split_state,
)
from torchferry._train.modes import Modes, OptimizerModes
from torchferry._train.optimizer import weights_of
from torchferry.models import unwrap


class Parts:
    """Stateful objects by name. With `device`, their weights are moved there."""

    def __init__(
        self, parts: Mapping[str, Stateful] | None = None, device: torch.device | None = None
    ) -> None:
        if not isinstance(parts, Mapping | None):
            raise TypeError('parts must map names to objects: parts={"model": model, ...}.')
        parts = parts or {}
        for name, part in parts.items():
            _check_part(name, part)
        self.named_modules = {k: v for k, v in parts.items() if isinstance(v, nn.Module)}
        self.modules = list(self.named_modules.values())
        check_optimized_weights(self.modules)
        self.named_optimizers = {k: v for k, v in parts.items() if isinstance(v, Optimizer)}
        self.optimizers = list(self.named_optimizers.values())
        self.modes = Modes(self.modules, self.optimizers)
        self.optimizer_modes = OptimizerModes(parts.values())
        self.frozen = FrozenWeights(self.modules)
        unwrapped = {name: unwrap(module) for name, module in self.named_modules.items()}
        self.bare: dict[str, Any] = {**parts, **unwrapped}
        self._groups = {name: _Groups(each) for name, each in self.named_optimizers.items()}
        self._first_trainable = self._trainable()
        if device is not None:
            self._move(device)

    def _move(self, device: torch.device) -> None:
        for module in self.modules:
            move_module(module, device)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for number, weight in enumerate(group["params"]):
                    if (moved := current(weight)) is not weight:
                        group["params"][number] = moved
                        if weight in optimizer.state:
                            optimizer.state[moved] = optimizer.state.pop(weight)
        for weight in self.loose_weights():
            if weight.is_cpu and weight.device != device:
                move_weight(weight, device)
        for optimizer in self.optimizers:
            if optimizer.state:  # Loading puts each moment where its weight now is.
                optimizer.load_state_dict(optimizer.state_dict())

    def weights(self) -> list[Tensor]:
        """Return the weights of the modules."""
        return [weight for module in self.modules for weight in module.parameters()]

    def optimized(self) -> list[Tensor]:
        """Return the weights of the optimizers."""
        return weights_of(self.optimizers)

    def loose_weights(self) -> list[Tensor]:
        """Return the weights that only an optimizer holds, such as a learnt temperature."""
        held = set(map(id, self.weights()))
        return [weight for weight in self.optimized() if id(weight) not in held]

    def follow_thawing(self) -> None:
        """Put what a callback has thawed or given to an optimizer in train mode."""
        if self.modules and self.modes.follow():
            self.optimizer_modes.train()  # A new group begins in eval mode.

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Let `on_run_start` add the parameter groups that a checkpoint has restored already."""
        with ExitStack() as stack:
            for groups in self._groups.values():
                stack.enter_context(groups.starting())
            yield

    def _trainable(self) -> list[bool]:
        return [weight.requires_grad for weight in self.weights()]

    def own_state(self) -> dict[str, Any]:
        """Return the state of the parts that differ between ranks."""
        return {k: part.state_dict() for k, part in self.bare.items() if not _is_common(part)}

    def common_state(self, left_out: Mapping[int, str] | None) -> dict[str, Any]:
        """Return what all ranks have alike, without the weights whose `id` is in `left_out`."""
        weights = [*self.weights(), *self.loose_weights()]
        state: dict[str, Any] = {
            "classes": {name: type(part).__name__ for name, part in self.bare.items()},
            "parts": {k: part.state_dict() for k, part in self.bare.items() if _is_common(part)},
            "loose": self.loose_weights(),
            "trainable": [self._first_trainable, self._trainable()],
            "groups": {name: groups.state_dict(weights) for name, groups in self._groups.items()},
            "modes": self.modes.state_dict(),
            "training_weights": list(self.optimizer_modes.training_weights),
        }
        if left_out is not None:
            state["frozen"] = {}
            for name in self.named_modules:
                state["parts"][name], state["frozen"][name] = split_state(self.bare[name], left_out)
            pairs = zip(self.optimizer_modes.weights(), state["training_weights"], strict=False)
            for number, (weight, value) in enumerate(pairs):
                if id(weight) in left_out and torch.equal(weight, value):
                    state["training_weights"][number] = None
        return state

    def load_state(self, saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        """Load both states, which `check_state` has passed."""
        # Modes come first, since a layer may change its weights with its mode.
        self.modes.load_state_dict(saved["modes"])
        for name, groups in saved["groups"].items():
            self._groups[name].restore(groups, [*self.weights(), *self.loose_weights()])
        for name, part in self.bare.items():
            state = (saved["parts"] if _is_common(part) else own)[name]
            part.load_state_dict(fill_state(state, part) if saved["frozen"].get(name) else state)
        self.frozen.exclude(self._changed_in(saved))
        # What the run froze or thawed is put back, unless the script now starts from other flags.
        if saved["trainable"][0] == self._first_trainable:
            for weight, flag in zip(self.weights(), saved["trainable"][1], strict=True):
                weight.requires_grad = flag
        for weight, value in zip(self.loose_weights(), saved["loose"], strict=True):
            weight.detach().copy_(value)
        pairs = zip(self.optimizer_modes.weights(), saved["training_weights"], strict=False)
        self.optimizer_modes.train([w.detach() if value is None else value for w, value in pairs])

    def _changed_in(self, saved: Mapping[str, Any]) -> Iterator[Tensor]:
        """Yield what the saved run may have changed. The script may have its very model."""
        for name, frozen in saved["frozen"].items():
            yield from (w for k, w in live_state(self.bare[name]).items() if k not in frozen)
        if not saved["frozen"]:
            flags = zip(self.weights(), *saved["trainable"], strict=False)
            yield from (weight for weight, first, last in flags if first or last)
            yield from (weight for optimizer in self.optimizers for weight in optimizer.state)

    def check_state(self, saved: Mapping[str, Any], source: object) -> None:
        """Raise if the saved parts are those of another model or optimizer."""
        if problem := self._mismatch(saved):
            raise ValueError(
                f"{source} is from another model or optimizer: {problem}. "
                "Give Checkpoint a new folder, or build them as they were."
            )
        for name, fingerprints in saved["frozen"].items():
            if changed := self.frozen.changed(live_state(self.bare[name]), fingerprints):
                raise frozen_mismatch(source, changed, name)

    def _mismatch(self, saved: Mapping[str, Any]) -> str | None:
        """Describe the first difference between the saved parts and these, if there is one."""
        classes = saved["classes"]
        if classes.keys() != self.bare.keys():
            return f"it holds the parts {list(classes)} and this run has {list(self.bare)}"
        for name, part in self.bare.items():
            is_other_optimizer = name in self._groups and classes[name] != type(part).__name__
            if is_other_optimizer or _is_common(part) != (name in saved["parts"]):
                return f"its {name} is a {classes[name]} and this one is a {type(part).__name__}"
            if isinstance(part, Optimizer):
                old = _sizes(saved["parts"][name]["param_groups"])
                new = _sizes(part.param_groups)
                began_with = saved["groups"].get(name, {}).get("first")
                if old != new and began_with != self._groups[name].first:
                    return f"its {name} has groups of {old} weights and this one of {new}"
            elif isinstance(part, nn.Module):
                held = {**saved["parts"][name], **saved["frozen"].get(name, {})}
                if problem := differing(held, part.state_dict()):
                    return f"in {name}, {problem}"
        return differing(dict(enumerate(saved["loose"])), dict(enumerate(self.loose_weights())))


class _Groups:
    """Saves and restores the parameter groups that callbacks add to one optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.first = _sizes(optimizer.param_groups)
        self._optimizer = optimizer
        self._added_at_start = False
        self._is_restored = False

    def state_dict(self, weights: Sequence[Tensor]) -> dict[str, Any]:
        numbers = {id(weight): number for number, weight in enumerate(weights)}
        now = [[numbers[id(w)] for w in group["params"]] for group in self._optimizer.param_groups]
        return {"first": self.first, "now": now, "added_at_start": self._added_at_start}

    def restore(self, state: Mapping[str, Any], weights: Sequence[Tensor]) -> None:
        """Give each group its weights. The optimizer's own state has their settings."""
        if _sizes(self._optimizer.param_groups) != list(map(len, state["now"])):
            self._optimizer.param_groups[:] = [
                {**self._optimizer.defaults, "params": [weights[number] for number in numbers]}
                for numbers in state["now"]
            ]
            self._is_restored = True
        self.first = state["first"]
        self._added_at_start = state["added_at_start"]

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Hide the restored groups, and on exit put them in the place of those added again."""
        groups = self._optimizer.param_groups
        hidden = []
        if self._added_at_start and self._is_restored:
            hidden = groups[len(self.first) :]
            del groups[len(self.first) :]
        self._is_restored = False
        count = len(groups)
        try:
            yield
        finally:
            groups = self._optimizer.param_groups
            self._added_at_start |= len(groups) > count
            held = {id(weight) for group in hidden for weight in group["params"]}
            new = [group for group in groups[count:] if held.isdisjoint(map(id, group["params"]))]
            groups[count:] = hidden + new


def _sizes(groups: Sequence[Mapping[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _check_part(name: str, part: object) -> None:
    if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
        raise TypeError(
            f"parts[{name!r}] is a {type(part).__name__}, which has no state_dict and "
            "load_state_dict, so it cannot be saved. Wrap a second loader in ferry.cycle."
        )
    fsdp = sys.modules.get("torch.distributed.fsdp")
    layers = part.modules() if fsdp and isinstance(part, nn.Module) else ()
    if fsdp and any(isinstance(m, fsdp.FullyShardedDataParallel | fsdp.FSDPModule) for m in layers):
        raise TypeError(
            f"{name!r} is sharded with FSDP, which fit and Recipe do not support: they clip "
            "and save whole weights. Pass the unsharded model, which trains under DDP."
        )


def _is_common(part: Stateful) -> bool:
    """Whether a part is the same on every rank."""
    return isinstance(part, nn.Module | Optimizer | torch.GradScaler)


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """Whether no entry is NaN or infinite, with one wait for the device."""
    if not tensors:
        return True
    device = tensors[0].device
    # A sum is quick and passes NaN on, but may overflow though every entry is finite.
    if torch.stack([tensor.detach().sum().isfinite().to(device) for tensor in tensors]).all():
        return True
    return bool(torch.stack([tensor.isfinite().all().to(device) for tensor in tensors]).all())
