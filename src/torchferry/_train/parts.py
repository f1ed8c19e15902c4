"""`Parts`: the models, optimizers and other objects that a run changes and a checkpoint saves."""

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchferry._convert.move import current, move_module, move_weight
from torchferry._data.source import Stateful
from torchferry._train.frozen import FrozenWeights
from torchferry._train.groups import Groups
from torchferry._train.module_state import (
    differing,
    fill_state,
    frozen_mismatch,
    left_out,
    live_state,
    split_state,
)
from torchferry._train.optimizer_modes import OptimizerModes
from torchferry._train.settings import Settings, settings_of, warn_overridden
from torchferry.models import unwrap


class Parts:
    """Stateful objects by name. With `device`, their weights are moved there."""

    def __init__(
        self, parts: Mapping[str, Stateful] | None = None, device: torch.device | None = None
    ) -> None:
        if not isinstance(parts, Mapping | None):
            raise TypeError('parts must map names to objects: parts={"model": model, ...}.')
        self._named = dict(parts or {})
        for name, part in self._named.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise TypeError(
                    f"parts[{name!r}] is a {type(part).__name__}, which has no state_dict and "
                    "load_state_dict, so it cannot be saved. Wrap a second loader in ferry.cycle."
                )
        self.named_modules = {k: v for k, v in self._named.items() if isinstance(v, nn.Module)}
        self.modules = list(self.named_modules.values())
        self.optimizers = [part for part in self._named.values() if isinstance(part, Optimizer)]
        _refuse_sharded(self.named_modules)
        self.optimizer_modes = OptimizerModes(self._named.values())
        self.frozen = FrozenWeights(self.modules)
        self._layouts = {k: Groups(v) for k, v in self._named.items() if isinstance(v, Optimizer)}
        self._first_settings = self._settings()
        self._first_trainable, self._first_lrs = self._trainable(), self._learning_rates()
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
        for weight in self.free_weights():
            if weight.is_cpu and weight.device != device:
                move_weight(weight, device)
        for optimizer in self.optimizers:
            if optimizer.state:  # Loading puts each moment where its weight now is.
                optimizer.load_state_dict(optimizer.state_dict())

    def weights(self) -> list[Tensor]:
        return [weight for module in self.modules for weight in module.parameters()]

    def optimized(self) -> list[Tensor]:
        return [weight for group in self._groups() for weight in group["params"]]

    def free_weights(self) -> list[Tensor]:
        """Weights that an optimizer changes and no module holds, such as a learnt temperature."""
        held = set(map(id, self.weights()))
        return [weight for weight in self.optimized() if id(weight) not in held]

    def group_sizes(self) -> list[list[int]]:
        return [groups.sizes() for groups in self._layouts.values()]

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around `on_run_start`."""
        with ExitStack() as stack:
            for groups in self._layouts.values():
                stack.enter_context(groups.starting())
            yield

    def are_finite(self) -> bool:
        trained = [w for w in self.optimized() if w.requires_grad or w.grad is not None]
        return all_finite([weight for weight in trained if not nn.parameter.is_lazy(weight)])

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _trainable(self) -> list[bool]:
        return [weight.requires_grad for weight in self.weights()]

    def _learning_rates(self) -> list[float]:
        """Each group's, before any scheduler changed it if that is known."""
        return [float(group.get("initial_lr", group.get("lr")) or 0) for group in self._groups()]

    def _settings(self) -> Settings:
        found: Settings = {}
        for name, part in self._named.items():
            if isinstance(part, Optimizer):
                found |= settings_of(part.param_groups, f"{name}.param_groups")
            elif isinstance(part, LRScheduler):
                found |= settings_of(part.state_dict(), name)
        return found

    def common_state(self) -> dict[str, Any]:
        """What is the same on every rank, under the keys of the checkpoint format."""
        named, weights = self._named.items(), [*self.weights(), *self.free_weights()]
        state = {
            "classes": {name: type(_bare(part)).__name__ for name, part in named},
            "parts": {name: _bare(part).state_dict() for name, part in named if _is_common(part)},
            "loose": self.free_weights(),
            "trainable": [self._first_trainable, self._trainable()],
            "rates": self._first_lrs,
            "settings": self._first_settings,
            "groups": {name: groups.state_dict(weights) for name, groups in self._layouts.items()},
            "training_weights": self.optimizer_modes.set_aside,
        }
        fingerprints = left_out()
        return state if fingerprints is None else self._without(fingerprints, state)

    def _without(self, fingerprints: Mapping[int, str], state: dict[str, Any]) -> dict[str, Any]:
        state["frozen"] = {}
        for name, module in self.named_modules.items():
            state["parts"][name], state["frozen"][name] = split_state(unwrap(module), fingerprints)
        state["training_weights"] = [
            None if id(weight) in fingerprints and torch.equal(weight, value) else value
            for weight, value in zip(
                self.optimizer_modes.weights(), state["training_weights"], strict=False
            )
        ]
        return state

    def own_state(self) -> dict[str, Any]:
        named = self._named.items()
        return {name: part.state_dict() for name, part in named if not _is_common(part)}

    def check_state(self, common: Mapping[str, Any], source: str) -> None:
        if problem := self._mismatch(common):
            raise ValueError(
                f"{source} is from another model or optimizer: {problem}. "
                "Give Checkpoint a new folder, or build them as they were."
            )
        for name, fingerprints in common.get("frozen", {}).items():
            if changed := self.frozen.changed(live_state(self._module(name)), fingerprints):
                raise frozen_mismatch(source, changed, name)

    def _module(self, name: str) -> nn.Module:
        return unwrap(self.named_modules[name])

    def load_state(self, common: Mapping[str, Any], own: Mapping[str, Any], source: str) -> None:
        """Load what has passed `check_state`."""
        script, weights = self._settings(), [*self.weights(), *self.free_weights()]
        for name, layout in common.get("groups", {}).items():
            self._layouts[name].restore(layout, weights)
        for name, part in self._named.items():
            state = (common["parts"] if _is_common(part) else own)[name]
            if common.get("frozen", {}).get(name):
                state = fill_state(state, self._module(name))
            _bare(part).load_state_dict(state)
        self.frozen.exclude(self._changed_in(common))
        self._check_learning_rates(common.get("rates"), source)
        # What the run froze or thawed is put back, unless the script now starts from other flags.
        if common["trainable"][0] == self._first_trainable:
            for weight, flag in zip(self.weights(), common["trainable"][1], strict=True):
                weight.requires_grad = flag
        with torch.no_grad():
            for weight, value in zip(self.free_weights(), common["loose"], strict=True):
                weight.copy_(value)
        pairs = zip(
            self.optimizer_modes.weights(), common.get("training_weights", ()), strict=False
        )
        self.optimizer_modes.train([w.detach() if value is None else value for w, value in pairs])
        warn_overridden(script, common.get("settings", {}), self._settings())
        self._first_settings = common.get("settings", self._first_settings)

    def _changed_in(self, saved: Mapping[str, Any]) -> Iterator[Tensor]:
        """What the saved run may have changed. The script may have been handed its very model."""
        if "frozen" in saved:
            for name, frozen in saved["frozen"].items():
                yield from (w for k, w in live_state(self._module(name)).items() if k not in frozen)
        else:
            flags = zip(self.weights(), *saved["trainable"], strict=False)
            yield from (weight for weight, first, last in flags if first or last)
            yield from (weight for optimizer in self.optimizers for weight in optimizer.state)

    def _check_learning_rates(self, first: list[float] | None, source: str) -> None:
        if first is not None and self._first_lrs not in (first, self._learning_rates()):
            warnings.warn(
                f"The optimizer has learning rates of {self._first_lrs}, but they are replaced by "
                f"those in {source}, which began at {first}. Use a new folder, or build the "
                "optimizer as before and change its rates in on_run_start.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._first_lrs = first or self._first_lrs

    def _mismatch(self, saved: Mapping[str, Any]) -> str | None:
        parts = self._named
        if saved["classes"].keys() != parts.keys():
            return f"it holds the parts {list(saved['classes'])} and this run has {list(parts)}"
        for name, part in parts.items():
            before, now = saved["classes"][name], type(_bare(part)).__name__
            if _is_common(part) != (name in saved["parts"]) or (
                isinstance(part, Optimizer) and before != now
            ):
                return f"its {name} is a {before} and this one is a {now}"
            if isinstance(part, Optimizer):
                groups = (saved["parts"][name]["param_groups"], part.param_groups)
                old, new = ([len(group["params"]) for group in side] for side in groups)
                layout = saved.get("groups", {}).get(name)
                if old != new and not self._layouts[name].can_restore(layout):
                    return f"its {name} has groups of {old} weights and this one of {new}"
            elif isinstance(part, nn.Module):
                held = {**saved["parts"][name], **saved.get("frozen", {}).get(name, {})}
                if problem := differing(held, _bare(part).state_dict()):
                    return f"in {name}, {problem}"
        return differing(dict(enumerate(saved["loose"])), dict(enumerate(self.free_weights())))


def _refuse_sharded(modules: Mapping[str, nn.Module]) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (fsdp.FullyShardedDataParallel, fsdp.FSDPModule) if fsdp else ()
    for name, module in modules.items():
        if any(isinstance(layer, kinds) for layer in module.modules()):
            raise TypeError(
                f"{name!r} is sharded with FSDP, which fit and Recipe do not support: they clip "
                "and save whole weights. Pass the unsharded model, which trains under DDP."
            )


def _bare(part: Stateful) -> Stateful:
    return unwrap(part) if isinstance(part, nn.Module) else part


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
