"""The numbers that loggers take from the state."""

from collections.abc import Mapping
from typing import Any

from torchferry._train.means import numbers
from torchferry._train.state import State, run_of


def cells(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The numbers. A metric with a value for each class gives `name_0`, `name_1` and so on."""
    by_class = {
        f"{name}_{index}": item
        for name, value in metrics.items()
        if type(value) is list
        for index, item in enumerate(value)
    }
    return numbers(metrics) | {k: v for k, v in numbers(by_class).items() if k not in metrics}


def evaluated_now(state: State) -> dict[str, float]:
    names = [name for name, step in run_of(state).evaluated.items() if step == state.steps_done]
    return cells({name: state.metrics.get(name) for name in names})


def optimizer_stats(state: State) -> dict[str, float]:
    """The last step's `lr`, `lr_1` and so on, and `grad_norm`, where the user has no such name."""
    run = run_of(state)
    rates = {f"lr_{n}" if n else "lr": rate for n, rate in enumerate(run.learning_rates)}
    stats = numbers(rates | {"grad_norm": run.grad_norm})
    return {k: v for k, v in stats.items() if k not in state.metrics and k not in state.output}
