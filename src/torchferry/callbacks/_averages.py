"""Running figures: smoothed outputs, and speed."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from torchferry._base.options import optional_integer
from torchferry._train.hooks import BuiltIn
from torchferry._train.means import is_number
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
