"""Figures on the training steps: metrics of their outputs, smoothed numbers, and speed."""

import copy
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from torchferry._base.options import optional_integer
from torchferry._convert.move import to_device
from torchferry._train.hooks import BuiltIn
from torchferry._train.means import is_number, numbers
from torchferry._train.metrics import Kept, Metric, is_stateful
from torchferry._train.metrics import Metrics as Tracked
from torchferry._train.state import State, run_of


class Average(BuiltIn):
    """Keep a mean of the step's output `key` in `metrics[name]`, by default `avg_<key>`.

    It is over the epoch so far, over the last `window` steps, or exponential with `decay`, and
    always weighted as the loss is. Under `torchrun` it covers this rank's rows.
    """

    _every_steps = 1

    def __init__(
        self,
        key: str = "loss",
        *,
        window: int | None = None,
        decay: float | None = None,
        name: str | None = None,
    ) -> None:
        if window is not None and decay is not None:
            raise ValueError("Give window= or decay=, not both.")
        if decay is not None and not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, not {decay!r}.")
        self._key = key
        self._name = name or f"avg_{key}"
        self._window = optional_integer("window", window)
        self._decay = decay
        self._terms: deque[tuple[float, float]] = deque(maxlen=self._window or 1)

    def _added_metrics(self) -> list[str]:
        return [self._name]

    def on_epoch_start(self, state: State) -> None:
        if not state.steps_done or (self._window is None and self._decay is None):
            self._terms.clear()

    def on_batch_end(self, state: State) -> None:
        value = state.output.get(self._key)
        if value is None or not is_number(value):
            raise ValueError(
                f"The step returned no number {self._key!r}, only {list(state.output)}."
            )
        weight = float(run_of(state).last_step.weight)
        total = float(value) * weight if weight else 0.0
        if self._window is None and self._terms:  # The one term holds all earlier steps.
            kept = 1.0 if self._decay is None else self._decay
            total += kept * self._terms[0][0]
            weight += kept * self._terms[0][1]
        self._terms.append((total, weight))
        total, weight = map(sum, zip(*self._terms, strict=True))
        state.metrics[self._name] = total / weight if weight else float("nan")

    def state_dict(self) -> dict[str, Any]:
        return {"terms": list(self._terms)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._terms = deque(state["terms"], self._terms.maxlen)


class Throughput(BuiltIn):
    """Keep `rows_per_second` and `steps_per_second` in `metrics`, over the epoch so far.

    Loading counts, and evaluation at the epoch's end does not. At that end, rows are all ranks'.
    """

    def _added_metrics(self) -> list[str]:
        return ["rows_per_second", "steps_per_second"]

    def on_run_start(self, state: State) -> None:
        self.on_epoch_start(state)

    def on_epoch_start(self, state: State) -> None:
        self._start = time.perf_counter()
        self._rows = self._steps = 0

    def on_batch_end(self, state: State) -> None:
        self._rows += run_of(state).last_step.rows
        self._steps += 1
        self._seconds = time.perf_counter() - self._start
        state.metrics["rows_per_second"] = self._rows / self._seconds
        state.metrics["steps_per_second"] = self._steps / self._seconds

    def on_epoch_end(self, state: State) -> None:
        (rows,) = run_of(state).strategy.all_reduce([self._rows])
        if self._steps:
            state.metrics["rows_per_second"] = rows / self._seconds


class Metrics(BuiltIn):
    """Compute `metrics`, which are as in `fit`, over each epoch's training batches.

    They get the outputs that the steps have made anyway. In a `Recipe` those are the "output" and
    "target" that the step returns. Objects are copied, so validation may use the same ones.
    A function keeps the epoch's outputs in memory and in checkpoints, so prefer an object for large
    ones. After a resume on fewer ranks, an object's value for that epoch is NaN.
    """

    _stage = "first"
    _lost: Sequence[str] = ()  # The metrics that a resume has left with a part of this epoch.

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        named = Tracked(metrics).named
        if not named:
            raise ValueError('Metrics needs at least one, as in Metrics({"accuracy": accuracy}).')
        copies = copy.deepcopy({k: v for k, v in named.items() if is_stateful(v)})
        self._tracked = Tracked(named | copies)
        self._names: list[str] = []  # As they are in `state.metrics`.
        self._updates = 0

    def _added_metrics(self) -> list[str]:
        return list(self._tracked.named)

    def _before_resume(self, state: State) -> None:
        run = run_of(state)
        kept = self._tracked.kept
        self._tracked = Tracked(self._tracked.named, run.epochs.pipeline.device, run.strategy)
        self._tracked.kept = kept
        if not state.steps_done:
            self._names = []
            self._reset()

    def on_run_start(self, state: State) -> None:
        run = run_of(state)
        if self._update not in run.prediction_listeners:
            run.prediction_listeners.append(self._update)
        run.training_metrics += [name for name in self._names if name not in run.training_metrics]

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
        others = [name for name in run.training_metrics if name not in self._names]
        values = self._tracked.compute({*others, *numbers(state.output), *run.evaluations.steps})
        lost = tuple(f"{name}_" for name in run.strategy.on_rank_zero(lambda: self._lost))
        values |= {name: math.nan for name in values if f"{name}_".startswith(lost)}
        state.metrics.update(values)
        self._names = list(dict.fromkeys([*self._names, *values]))
        run.training_metrics = others + self._names

    def _reset(self) -> None:
        self._tracked.reset()
        self._lost = ()
        self._updates = 0

    def state_dict(self) -> dict[str, Any]:
        return {"names": self._names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._names = state["names"]

    def _rank_state(self) -> dict[str, Any]:
        """Return this rank's part of the epoch so far. `state_dict` is saved from rank 0 alone."""
        named = self._tracked.named.items()
        objects = {name: _running_state(metric) for name, metric in named if is_stateful(metric)}
        kinds = {name: type(metric).__name__ for name, metric in named}
        rows = [(batch.output, batch.target) for batch in self._tracked.kept]
        counts = {"updates": self._updates, "lost": list(self._lost)}
        return {**counts, "kinds": kinds, "objects": objects, "rows": rows}

    def _load_rank_states(self, states: list[dict[str, Any]]) -> None:
        """Take over from saved ranks: from one, unless the number of ranks has changed."""
        self._reset()
        states = [state for state in states if state["updates"]]
        named = self._tracked.named
        if not states:
            return
        if states[0]["kinds"] != {name: type(metric).__name__ for name, metric in named.items()}:
            self._lost = list(named)
            return
        self._updates = sum(state["updates"] for state in states)
        self._tracked.kept = [Kept(*pair) for state in states for pair in state["rows"]]
        for name, saved in states[0]["objects"].items():
            _load_running_state(named[name], saved)
        self._lost = states[0].get("lost", ())
        if len(states) > 1:  # The states of objects cannot be joined.
            self._lost = [*self._lost, *states[0]["objects"]]


def _running_state(metric: Any) -> dict[str, Any]:
    """Return what a metric object has gathered since its last reset."""
    if parts := _torchmetrics_in(metric):  # Their `state_dict` leaves the running state out.
        return {name: (part.metric_state, part.update_count) for name, part in parts.items()}
    if hasattr(metric, "state_dict") and (state := metric.state_dict()):
        return {"state_dict": state}
    inherited = vars(nn.Module()) if isinstance(metric, nn.Module) else {}
    own = {k: v for k, v in vars(metric).items() if k not in inherited and not callable(v)}
    return {"attributes": own}


def _load_running_state(metric: Any, state: Mapping[str, Any]) -> None:
    if parts := _torchmetrics_in(metric):
        for name, part in parts.items():
            values, count = state[name]
            # Without its count, `compute` warns that there has been no update.
            vars(part).update(to_device(values, part.device), _update_count=count)
    elif "state_dict" in state:
        metric.load_state_dict(state["state_dict"])
    else:
        vars(metric).update(state["attributes"])


def _torchmetrics_in(metric: object) -> dict[str, Any]:
    modules = metric.named_modules() if isinstance(metric, nn.Module) else ()
    return {name: module for name, module in modules if hasattr(module, "update_count")}
