"""An exponential moving average of a model's weights."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from torchferry._train.hooks import BuiltIn
from torchferry._train.state import State, run_of
from torchferry.models import unwrap


class EMA(BuiltIn):
    """Keep averaged weights in `.module`, a frozen copy of `model` in eval mode.

    After each update, `average = decay * average + (1 - decay) * weight`. Buffers are copied.
    """

    def __init__(self, model: nn.Module, decay: float = 0.999) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"EMA takes the module to average, not a {type(model).__name__}.")
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, not {decay!r}.")
        self._model, self._decay, self._updates = unwrap(model), decay, 0
        self.module = copy.deepcopy(self._model).requires_grad_(False).eval()

    def on_run_start(self, state: State) -> None:
        # Since the copy was made, the run may have moved the model, or given it rank 0's weights.
        for weight in self._model.parameters():
            self.module.to(weight.device)
            break
        if not self._updates:
            self.module.load_state_dict(self._model.state_dict())

    def on_batch_end(self, state: State) -> None:
        if run_of(state).is_skipped:
            return
        self._updates += 1
        groups: dict[tuple[Any, Any], tuple[list[Any], list[Any]]] = {}
        for average, weight in zip(self.module.parameters(), self._model.parameters(), strict=True):
            averages, weights = groups.setdefault((weight.device, weight.dtype), ([], []))
            averages.append(average)
            weights.append(weight)
        with torch.no_grad():
            for averages, weights in groups.values():
                get_ema_multi_avg_fn(self._decay)(averages, weights, None)
            for ours, theirs in zip(self.module.buffers(), self._model.buffers(), strict=True):
                ours.copy_(theirs)

    def state_dict(self) -> dict[str, Any]:
        return {"module": self.module.state_dict(), "updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.module.load_state_dict(state["module"])
        self._updates = state["updates"]
