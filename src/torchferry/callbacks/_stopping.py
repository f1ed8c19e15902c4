"""Stop when a metric no longer improves."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from torchferry._base.options import check_integer
from torchferry._train.frozen import FrozenWeights, fill_state, live_state, split_state
from torchferry._train.hooks import BuiltIn
from torchferry._train.optimizer import on_this_thread
from torchferry._train.parts import Parts
from torchferry._train.state import State, run_of
from torchferry.callbacks._monitor import Best, Monitor
from torchferry.models import unwrap


class EarlyStopping(BuiltIn):
    """Stop once `patience` values of `monitor` in a row have not beaten the best by `min_delta`.

    With `restore`, the models have their best weights when the run ends, however it ends. The
    count is saved, so a rerun of a stopped run trains no further. Frozen weights are not copied
    until they are thawed.
    """

    def __init__(
        self,
        monitor: str = "valid_loss",
        *,
        patience: int,
        mode: str | None = None,
        restore: bool = True,
        min_delta: float = 0.0,
    ) -> None:
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be 0 or more, not {min_delta!r}.")
        self._monitor = Monitor(monitor)
        self._best = Best(monitor, mode, min_delta)
        self._patience = max(check_integer("patience", patience, least=0), 1)
        self._restore = restore
        self._misses = 0
        self._copy = BestWeights()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_copy" not in state:  # Pickled by the first release.
            state["_copy"] = BestWeights(state.pop("_weights"), state.pop("_loose"))
        vars(self).update(state)

    def on_run_start(self, state: State) -> None:
        self._monitor.check(state)
        if not state.steps_done:  # This callback may have served before.
            self._best.value = self._monitor.last_step = None
            self._misses = 0
            self._copy = BestWeights()
        if self._restore:
            self._copy.open(run_of(state).parts)
            run_of(state).cleanup.callback(self._copy.close)
        if self._misses >= self._patience:
            state.stop()

    def on_batch_start(self, state: State) -> None:
        self._copy.take_thawed()

    def on_batch_end(self, state: State) -> None:
        self._judge(state, self._monitor.poll(state))

    def on_epoch_end(self, state: State) -> None:
        self._judge(state, self._monitor.poll(state, is_epoch_end=True))

    def on_run_end(self, state: State) -> None:
        # An evaluation that only the end of the run called for may show that the last weights are
        # the best. It is not counted, since a longer run would not have made it.
        last_step = self._monitor.last_step
        final = self._monitor.poll(state, is_run_end=True)
        self._monitor.last_step = last_step
        if self._restore and (final is None or not self._best.is_beaten_by(final)):
            self._copy.restore(run_of(state).parts)

    def _judge(self, state: State, value: float | None) -> None:
        if value is None:
            return
        if self._best.is_beaten_by(value):
            self._best.value = value
            self._misses = 0
            if self._restore:
                self._copy.take(run_of(state).parts)
        else:
            self._misses += 1
            if self._misses >= self._patience:
                state.stop()

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best.value,
            "misses": self._misses,
            "last_step": self._monitor.last_step,
            **self._copy.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best.value = state["best"]
        self._misses = state["misses"]
        self._monitor.last_step = state["last_step"]
        self._copy.load_state_dict(state)


class BestWeights:
    """A copy of a run's weights on the host. A frozen weight is copied only when it is thawed."""

    def __init__(self, states: Sequence[dict[str, Any]] = (), loose: Sequence[Tensor] = ()) -> None:
        self._states = list(states)
        self._loose = list(loose)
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
        if self._watched:  # A later callback, or the step itself, may thaw a weight and train it.
            hook = on_this_thread(lambda optimizer: self.take_thawed())
            self._hook = register_optimizer_step_pre_hook(hook)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None
        self._watched = []
        self._tracker = FrozenWeights()

    def take(self, parts: Parts) -> None:
        """Copy the weights as they are now."""
        copies: dict[int, Any] = {}
        self._states = []
        self._frozen = []
        with parts.optimizer_modes.evaluating():
            fingerprints = parts.frozen.fingerprints()
            for module in parts.modules:
                state, frozen = split_state(unwrap(module), fingerprints)
                state.update({name: _on_host(value, copies) for name, value in state.items()})
                self._states.append(state)
                self._frozen.append(frozen)
            self._loose = [_on_host(weight, copies) for weight in parts.loose_weights()]
        self.open(parts)

    def take_thawed(self) -> None:
        """Copy the weights that were left out, if they are now about to be trained."""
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
                raise RuntimeError(
                    f"EarlyStopping cannot restore the best weights, so the last ones stay: the "
                    f"frozen weight {changed!r} has been changed in place since, and it has no "
                    "copy of that. Make it a buffer, or leave requires_grad on."
                )
        for module, state, frozen in zip(modules, self._states, self._frozen, strict=True):
            module.load_state_dict(fill_state(state, module) if frozen else state)
        for weight, best in zip(parts.loose_weights(), self._loose, strict=True):
            weight.detach().copy_(best)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._states, "loose": self._loose, "frozen": self._frozen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()
        self._states = state["weights"]
        self._loose = state["loose"]
        self._frozen = state.get("frozen", [{} for _ in self._states])


def _on_host(value: Any, copies: dict[int, Any]) -> Any:
    """Copy a value once, however often it is tied. `copies` keeps the original's `id` taken."""
    if id(value) not in copies:
        is_tensor = isinstance(value, Tensor)
        clone = value.detach().to("cpu", copy=True) if is_tensor else copy.deepcopy(value)
        copies[id(value)] = value, clone
    return copies[id(value)][1]
