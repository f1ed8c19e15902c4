"""Hand a run's numbers to a function, such as an experiment tracker's."""

from collections.abc import Callable, Mapping
from typing import Any

from torchferry import rng
from torchferry._base.options import optional_integer
from torchferry._train.hooks import BuiltIn, Priority
from torchferry._train.means import numbers
from torchferry._train.state import State, run_of
from torchferry.callbacks._log_values import cells, evaluated_now, optimizer_stats


class Log(BuiltIn):
    """Call `fn(values, step)` on rank 0, as `mlflow.log_metrics` and `wandb.log` are called.

    `values` holds floats that are new: each epoch's means and each evaluation, and with
    `every_steps` the step's own numbers, whose means then become `epoch_<name>`. With them come
    the last step's `lr` (and `lr_1` and so on for further groups) and, in `fit`, its `grad_norm`.

    >>> from torchferry import Recipe
    >>> _ = Recipe(lambda batch: {"n": batch}, [1, 2], callbacks=[Log(print)]).run(2)
    {'n': 1.5} 2
    {'n': 1.5} 4
    """

    _priority = Priority.LOG

    def __init__(
        self, fn: Callable[[dict[str, float], int], object], *, every_steps: int | None = None
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Log takes a function of (values, step), not a {type(fn).__name__}.")
        self._fn, self._every_steps = fn, optional_integer("every_steps", every_steps)
        self._given: dict[str, tuple[int, float]] = {}  # The last step and value of each name.

    def on_run_start(self, state: State) -> None:
        run_of(state).wants_grad_norm = True
        if not state.steps_done:
            self._given = {}

    def on_batch_end(self, state: State) -> None:
        is_due = self._every_steps and state.steps_done % self._every_steps == 0
        self._give(state, numbers(state.output) if is_due else None)

    def on_epoch_end(self, state: State) -> None:
        self._give(state, self._means(state))

    def on_run_end(self, state: State) -> None:
        has_means = run_of(state).is_mid_epoch and not self._every_steps
        self._give(state, self._means(state) if has_means else None)

    def _means(self, state: State) -> dict[str, float]:
        means = cells({name: state.metrics.get(name) for name in run_of(state).epoch_means()})
        if not self._every_steps:
            return means
        return {f"epoch_{k}" if k in state.output else k: v for k, v in means.items()}

    def _changed(self, state: State) -> dict[str, float]:
        """What other callbacks keep in `metrics`, where it is not what was last given."""
        timed = {*run_of(state).evaluated, *run_of(state).epoch_means()}
        kept = cells({str(k): v for k, v in state.metrics.items() if k not in timed})
        last = {name: repr(value) for name, (_, value) in self._given.items()}  # NaN is NaN.
        return {name: value for name, value in kept.items() if last.get(name) != repr(value)}

    def _give(self, state: State, due: dict[str, float] | None) -> None:
        """An evaluation is given at once, even if nothing else is due."""
        step, found = state.steps_done, evaluated_now(state)
        if run_of(state).strategy.rank or (due is None and not found):
            return
        if due is not None:
            found = self._changed(state) | due | found
        given = {name for name, (last, _) in self._given.items() if last == step}
        named = {str(name): value for name, value in (found | optimizer_stats(state)).items()}
        if values := {name: value for name, value in named.items() if name not in given}:
            with rng.fork():  # A tracker may draw its ids from the global generators.
                self._fn(dict(values), step)
            self._given |= {name: (step, value) for name, value in values.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"given": self._given}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._given = dict(state["given"])
