"""An exponential moving average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from torchferry._model.modes import frozen_copy, restore_modes, set_mode
from torchferry._train.frozen import fill_state, left_out, split_state
from torchferry._train.hooks import BuiltIn
from torchferry._train.state import State, run_of
from torchferry.models import unwrap


class EMA(BuiltIn):
    """Keep averaged weights in `.module`, a frozen copy of `model` in eval mode.

    After each update, `average = decay * average + (1 - decay) * weight`. Buffers are copied.
    The averages of 16-bit weights are kept in float32, and rounded for `.module`.
    """

    _stage = "first"
    _every_steps = 1
    _step = 0  # The last one taken in. A resume may repeat its `on_batch_end`.
    _precise: Mapping[int, Tensor] = {}  # The float32 averages, by the weight's number.
    _has_own_modes: bool | None = None

    def __init__(self, model: nn.Module, decay: float = 0.999) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"EMA takes the module to average, not a {type(model).__name__}.")
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, not {decay!r}.")
        self._model = unwrap(model)
        self._decay = decay
        self._updates = 0
        self.module = frozen_copy(self._model)

    def on_run_start(self, state: State) -> None:
        # Since the copy was made, the run may have moved the model.
        self.module.to(next((weight.device for weight in self._model.parameters()), None))
        if not state.steps_done:
            self._step = 0
        run_of(state).after_start.append(self._start_from_model)

    def _start_from_model(self, state: State) -> None:
        if not self._updates:
            with self._in_like_modes(state):
                self.module.load_state_dict(self._model.state_dict())

    def on_batch_end(self, state: State) -> None:
        if not run_of(state).last_step.is_skipped and state.steps_done != self._step:
            self._updates += 1
            self._step = state.steps_done
            with torch.no_grad(), self._in_like_modes(state):
                self._update()

    def _update(self) -> None:
        groups: dict[tuple[Any, Any], tuple[list[Any], list[Any]]] = {}
        precise = {}
        pairs = zip(self.module.parameters(), self._model.parameters(), strict=True)
        for number, (average, weight) in enumerate(pairs):
            if average.dtype in (torch.float16, torch.bfloat16):
                # In 16 bits a small change rounds to none, and the average would stop moving.
                precise[number] = self._precise.get(number, average).to(weight.device, torch.float)
                average.copy_(precise[number].lerp_(weight.float(), 1 - self._decay))
            else:
                averages, weights = groups.setdefault((weight.device, weight.dtype), ([], []))
                averages.append(average)
                weights.append(weight)
        for averages, weights in groups.values():
            get_ema_multi_avg_fn(self._decay)(averages, weights, None)
        for ours, theirs in zip(self.module.buffers(), self._model.buffers(), strict=True):
            ours.copy_(theirs)
        self._precise = precise

    @contextmanager
    def _in_like_modes(self, state: State) -> Iterator[None]:
        """Give the model its optimizer's eval weights, and the copy the model's modes."""
        # A layer with its own `train` may change its weights there, as to merge an adapter.
        if self._has_own_modes is None:
            layers = self._model.modules()
            self._has_own_modes = any(type(m).train is not nn.Module.train for m in layers)
        with run_of(state).parts.optimizer_modes.evaluating():
            if self._has_own_modes:
                pairs = zip(self.module.modules(), self._model.modules(), strict=False)
                restore_modes(self.module, [ours for ours, theirs in pairs if theirs.training])
            yield
        if self._has_own_modes:
            set_mode(self.module, False)

    def state_dict(self) -> dict[str, Any]:
        counts = {"updates": self._updates, "step": self._step}
        if fingerprints := left_out.get():
            return self._state_without(fingerprints) | counts
        return {"module": self.module.state_dict(), "float32": dict(self._precise), **counts}

    def _state_without(self, fingerprints: Mapping[int, str]) -> dict[str, Any]:
        """Leave out each average that equals a weight which the checkpoint leaves out."""
        precise = dict(self._precise)
        same = {}
        pairs = zip(self.module.parameters(), self._model.parameters(), strict=True)
        for number, (average, weight) in enumerate(pairs):
            if id(weight) in fingerprints:
                exact = precise.get(number, average)
                if torch.equal(exact, weight.to(exact)):
                    same[id(average)] = fingerprints[id(weight)]
                    precise.pop(number, None)
        module, frozen = split_state(self.module, same)
        return {"module": module, "frozen": frozen, "float32": precise}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        averages = state["module"]
        if state.get("frozen"):
            averages = fill_state(averages, self._model)
        self.module.load_state_dict(averages)
        self._updates = state["updates"]
        self._step = state.get("step", 0)
        self._precise = {n: average.clone() for n, average in state.get("float32", {}).items()}
