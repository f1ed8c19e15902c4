"""Which callback hears of which event, and in what order."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any

from torchferry._train.means import recordable
from torchferry._train.state import State

EVENTS = (
    "on_run_start",
    "on_epoch_start",
    "on_batch_start",
    "on_batch_end",
    "on_epoch_end",
    "on_run_end",
)

# A callback's `_turn` places it among the others. Users' own have none, and keep their order.
EVALUATION, NEW_HISTORY, ORDINARY, FULL_HISTORY, CHECKPOINT = range(5)


class _NewHistory:
    _turn = NEW_HISTORY

    def on_epoch_end(self, state: State) -> None:
        state.history.append(recordable(state.metrics))


class _FullHistory:
    _turn = FULL_HISTORY

    def on_epoch_end(self, state: State) -> None:
        state.history[-1].update(recordable(state.metrics))


def turn_of(callback: Any) -> int:
    return getattr(callback, "_turn", ORDINARY)


def is_ours(callback: Any) -> bool:
    """Whether we know all that a callback does: which metrics it adds, and when it stops a run."""
    return type(callback).__module__.startswith("torchferry.") and not hasattr(callback, "_fn")


class Hooks:
    def __init__(self, callbacks: Iterable[Any]) -> None:
        if not isinstance(callbacks, Iterable):
            raise TypeError("callbacks must be a list. Put the one callback in brackets.")
        self.callbacks = list(callbacks)
        for callback in self.callbacks:
            _check(callback)
        ordered = sorted([*self.callbacks, _NewHistory(), _FullHistory()], key=turn_of)
        self._listeners = {event: _listeners(ordered, event) for event in EVENTS}
        # The last checkpoint must hold the run as it would go on, so it comes before callbacks
        # that tidy up, as early stopping does by putting the best weights back.
        closing = sorted(ordered, key=lambda callback: turn_of(callback) == ORDINARY)
        self._listeners["on_run_end"] = _listeners(closing, "on_run_end")

    def emit(self, event: str, state: State) -> None:
        for listener in self._listeners[event]:
            listener(state)

    def tell(self, method: str, state: State) -> None:
        """Call a private method on those of our own callbacks that have it."""
        for listener in _listeners(self.callbacks, method):
            listener(state)


def _listeners(callbacks: list[Any], event: str) -> list[Callable[[State], Any]]:
    return [getattr(callback, event) for callback in callbacks if hasattr(callback, event)]


def _check(callback: Any) -> None:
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
