"""What a callback is, and the stages in which the loop calls them."""

import difflib
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from torchferry._train.state import State

Callback = object
"""Any object with at least one of the methods in `EVENTS`, each of which takes the `State`."""

EVENTS = (
    "on_run_start",
    "on_epoch_start",
    "on_batch_start",
    "on_batch_end",
    "on_epoch_end",
    "on_run_end",
)


class BuiltIn:
    """The base of our own callbacks.

    An attribute that a later release added has its default on the class, which older pickles use.
    """

    _stage: Literal["first", "evaluations", "others", "logs", "checkpoints"] = "others"
    _runs_user_code = False  # If so, it may stop one rank alone, or thaw a weight.
    _every_steps: int | None = None  # How often it uses a step's loss or weights.

    def _added_metrics(self) -> list[str] | None:
        """Return the names that it adds to `metrics`, or `None` if only running it shows them."""
        return []

    def _before_resume(self, state: State) -> None:
        """Get ready for a run, while the models and optimizers are as the script made them."""


class Stages(NamedTuple):
    """A run's callbacks in the order in which they are called. Each list is in the given order."""

    first: list[Any]  # `Unfreeze`, `Metrics` and `EMA`, which complete what an evaluation sees.
    evaluations: list[Any]
    others: list[Any]
    logs: list[Any]
    checkpoints: list[Any]

    @classmethod
    def of(cls, callbacks: Iterable[Callback]) -> "Stages":
        stages = cls([], [], [], [], [])
        for callback in callbacks:
            stage = callback._stage if isinstance(callback, BuiltIn) else "others"
            getattr(stages, stage).append(callback)
        return stages


def runs_user_code(callback: Callback) -> bool:
    """Whether a callback is the user's own, a subclass of one of ours, or calls into user code."""
    is_ours = isinstance(callback, BuiltIn) and type(callback).__module__.startswith("torchferry.")
    return not is_ours or getattr(callback, "_runs_user_code", False)


def stateful(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Name the callbacks that have state by class and number, so a new one displaces no other."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        if hasattr(callback, "state_dict"):
            name = type(callback).__name__
            named[f"{name}_{seen[name]}" if seen[name] else name] = callback
            seen[name] += 1
    return named


def check_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    """Return the callbacks as a list, and raise if one has a misspelt event or none."""
    if not isinstance(callbacks, Iterable):
        raise TypeError("callbacks must be a list. Put the one callback in brackets.")
    found = list(callbacks)
    for callback in found:
        _check(callback)
    return found


def _check(callback: object) -> None:
    if isinstance(callback, type):
        raise TypeError(f"callbacks holds the class {callback.__name__}. Pass an instance of it.")
    name = type(callback).__name__
    methods = [m for m in dir(callback) if m.startswith("on_") and callable(getattr(callback, m))]
    for method in methods:
        if method not in EVENTS:
            guess = difflib.get_close_matches(method, EVENTS, n=1, cutoff=0)[0]
            raise TypeError(
                f"{name}.{method} would never be called. Did you mean {guess}? "
                f"The events are {', '.join(EVENTS)}."
            )
    if not methods:
        raise TypeError(
            f"callbacks holds a {name} with none of the methods {', '.join(EVENTS)}. "
            "Wrap a function in ferry.callbacks.Call, and a scheduler in Schedule."
        )
