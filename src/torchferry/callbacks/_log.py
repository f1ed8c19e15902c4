"""Hand a run's numbers to a function, such as an experiment tracker's."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchferry import rng
from torchferry._base.options import optional_integer
from torchferry._train.hooks import BuiltIn
from torchferry._train.means import numbers
from torchferry._train.state import State, run_of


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

    _stage = "logs"

    def __init__(
        self, fn: Callable[[dict[str, float], int], object], *, every_steps: int | None = None
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Log takes a function of (values, step), not a {type(fn).__name__}.")
        self._fn = fn
        self._every_steps = optional_integer("every_steps", every_steps)
        self._given: dict[str, tuple[int, float]] = {}  # The last step and value of each name.

    def on_run_start(self, state: State) -> None:
        run_of(state).needs_optimizer_stats = True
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
        means = cells(state, epoch_means(state))
        return with_epoch_prefix(means, state) if self._every_steps else means

    def _give(self, state: State, due: dict[str, float] | None) -> None:
        """Call the function with what is `due`, and with an evaluation even if nothing is."""
        run = run_of(state)
        found = cells(state, evaluated_now(state))
        if run.strategy.rank or (due is None and not found):
            return
        if due is not None:
            # What other callbacks keep in `metrics` is given when it has changed. NaN is NaN.
            timed = {*run.evaluations.steps, *epoch_means(state)}
            kept = cells(state, [name for name in state.metrics if name not in timed])
            last = {name: repr(value) for name, (_, value) in self._given.items()}
            found = {k: v for k, v in kept.items() if last.get(str(k)) != repr(v)} | due | found
        given = {name for name, (step, _) in self._given.items() if step == state.steps_done}
        named = {str(name): value for name, value in (found | optimizer_stats(state)).items()}
        if values := {name: value for name, value in named.items() if name not in given}:
            with rng.fork():  # A tracker may draw its ids from the global generators.
                self._fn(dict(values), state.steps_done)
            self._given |= {name: (state.steps_done, value) for name, value in values.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"given": self._given}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._given = dict(state["given"])


def cells(state: State, names: Iterable[str]) -> dict[str, float]:
    """Return these metrics as floats. One with a value for each class gives `name_0` and so on."""
    metrics = {name: state.metrics.get(name) for name in names}
    by_class = {
        f"{name}_{index}": item
        for name, value in metrics.items()
        if type(value) is list
        for index, item in enumerate(value)
    }
    return numbers(metrics) | {k: v for k, v in numbers(by_class).items() if k not in metrics}


def epoch_means(state: State) -> list[str]:
    """Return the names of the metrics that sum up an epoch's training batches."""
    return [*run_of(state).means.sums, *run_of(state).training_metrics]


def evaluated_now(state: State) -> list[str]:
    """Return the names of the metrics that an evaluation has set at this step."""
    return [
        name for name, step in run_of(state).evaluations.steps.items() if step == state.steps_done
    ]


def with_epoch_prefix(values: dict[str, float], state: State) -> dict[str, float]:
    """Rename the means of the step's numbers, so that a name never holds both those and steps."""
    return {f"epoch_{k}" if k in state.output else k: v for k, v in values.items()}


def optimizer_stats(state: State) -> dict[str, float]:
    """Return the last step's `lr`, `lr_1` and so on and `grad_norm`, where those names are free."""
    step = run_of(state).last_step
    rates = {f"lr_{n}" if n else "lr": rate for n, rate in enumerate(step.learning_rates)}
    stats = numbers(rates | {"grad_norm": step.grad_norm})
    return {k: v for k, v in stats.items() if k not in state.metrics and k not in state.output}
