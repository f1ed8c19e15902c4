"""Metrics on the training batches."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from torchferry._strategy import ALONE
from torchferry._train.hooks import BuiltIn, Priority
from torchferry._train.kept_rows import Kept
from torchferry._train.means import numbers
from torchferry._train.metrics import Metric, is_stateful
from torchferry._train.metrics import Metrics as Tracked
from torchferry._train.state import State, run_of
from torchferry.callbacks._metric_state import load_metric_state, metric_state


class Metrics(BuiltIn):
    """Compute `metrics`, which are as in `fit`, over each epoch's training batches.

    They get the outputs that the steps have made anyway. In a `Recipe` those are the "output" and
    "target" that the step returns. Objects are copied, so validation may use the same ones.
    """

    _priority = Priority.FIRST

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        named = Tracked(metrics, None, ALONE).named
        if not named:
            raise ValueError('Metrics needs at least one, as in Metrics({"accuracy": accuracy}).')
        copies = copy.deepcopy({k: v for k, v in named.items() if is_stateful(v)})
        self._tracked = Tracked(named | copies, None, ALONE)
        self._names: list[str] = []  # As they are in `state.metrics`.
        self._updates = 0

    def _added_metrics(self) -> list[str]:
        return list(self._tracked.named)

    def _on_setup(self, state: State) -> None:
        run, kept = run_of(state), self._tracked.kept
        self._tracked = Tracked(self._tracked.named, run.pipeline.device, run.strategy)
        self._tracked.kept = kept
        if not state.steps_done:
            self._names = []
            self._reset()

    def on_run_start(self, state: State) -> None:
        run = run_of(state)
        if self._update not in run.output_listeners:
            run.output_listeners.append(self._update)
        run.epoch_metrics += [name for name in self._names if name not in run.epoch_metrics]

    def _update(self, output: Any, target: Any) -> None:
        self._tracked.update(output, target)
        self._updates += 1

    def on_epoch_end(self, state: State) -> None:
        self._report(state)
        self._reset()

    def on_run_end(self, state: State) -> None:
        self._report(state)

    def _report(self, state: State) -> None:
        run = run_of(state)
        if not run.strategy.all_reduce([self._updates])[0]:
            return
        others = [name for name in run.epoch_metrics if name not in self._names]
        values = self._tracked.compute({*others, *numbers(state.output), *run.evaluated})
        state.metrics.update(values)
        self._names = list(dict.fromkeys([*self._names, *values]))
        run.epoch_metrics = others + self._names

    def _reset(self) -> None:
        self._tracked.reset()
        self._updates = 0

    def state_dict(self) -> dict[str, Any]:
        return {"names": self._names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._names = state["names"]

    def _own_state(self) -> dict[str, Any]:
        named = self._tracked.named.items()
        objects = {name: metric_state(metric) for name, metric in named if is_stateful(metric)}
        kinds = {name: type(metric).__name__ for name, metric in named}
        rows = [(batch.output, batch.target) for batch in self._tracked.kept]
        return {"updates": self._updates, "kinds": kinds, "objects": objects, "rows": rows}

    def _load_own_state(self, states: list[dict[str, Any]]) -> None:
        self._reset()
        states, named = [state for state in states if state["updates"]], self._tracked.named
        if not states:
            return
        if states[0]["kinds"] != {name: type(metric).__name__ for name, metric in named.items()}:
            warnings.warn(
                f"The run was saved with the training metrics {list(states[0]['kinds'])}, and now "
                "has others. In this epoch they cover only the remaining batches.",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        self._updates = sum(state["updates"] for state in states)
        self._tracked.kept = [Kept(*pair) for state in states for pair in state["rows"]]
        for name, saved in states[0]["objects"].items():
            load_metric_state(named[name], saved)
