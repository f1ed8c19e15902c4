"""`Hooks`: which callback hears of which event, and in what order."""

import difflib
import enum
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from torchferry._train.means import recordable
from torchferry._train.state import State, run_of


class _OnRunStart(Protocol):
    def on_run_start(self, state: State, /) -> object: ...


class _OnEpochStart(Protocol):
    def on_epoch_start(self, state: State, /) -> object: ...


class _OnBatchStart(Protocol):
    def on_batch_start(self, state: State, /) -> object: ...


class _OnBatchEnd(Protocol):
    def on_batch_end(self, state: State, /) -> object: ...


class _OnEpochEnd(Protocol):
    def on_epoch_end(self, state: State, /) -> object: ...


class _OnRunEnd(Protocol):
    def on_run_end(self, state: State, /) -> object: ...


Callback = _OnRunStart | _OnEpochStart | _OnBatchStart | _OnBatchEnd | _OnEpochEnd | _OnRunEnd
"""Any object with at least one of the six methods."""

EVENTS = (
    "on_run_start",
    "on_epoch_start",
    "on_batch_start",
    "on_batch_end",
    "on_epoch_end",
    "on_run_end",
)


class Priority(enum.IntEnum):
    """The order within an event. Callbacks of one priority keep the order that they were given."""

    FIRST = enum.auto()
    EVALUATION = enum.auto()
    NEW_HISTORY = enum.auto()
    ORDINARY = enum.auto()
    LOG = enum.auto()
    FULL_HISTORY = enum.auto()
    CHECKPOINT = enum.auto()


class BuiltIn:
    """The base of our own callbacks: what the loop knows of them beyond the six events."""

    _priority = Priority.ORDINARY
    _runs_user_code = False  # If so, it may add any metric, and stop one rank alone.
    _completes_step = False  # If so, its `on_batch_end` comes even before evaluation.

    def _added_metrics(self) -> list[str] | None:
        """The metrics that it adds, or `None` if only running it shows that."""
        return []

    def _has_run(self) -> bool:
        return True

    def _own_state(self) -> dict[str, Any] | None:
        """What it keeps that differs between ranks. `state_dict` is saved from rank 0 alone."""

    def _load_own_state(self, states: list[dict[str, Any]]) -> None:
        """Take over from saved ranks: from one, unless the number of ranks has changed."""

    def _on_setup(self, state: State) -> None:
        """First of all, while the models and optimizers are as the script made them."""

    def _on_resume(self, state: State) -> None:
        """Before `on_run_start`: the moment to load a checkpoint."""

    def _on_ready(self, state: State) -> None:
        """After `on_run_start`, when the optimizers have all their groups."""

    def _on_interrupt(self, state: State) -> None:
        """After a signal, in place of `on_run_end`."""

    def _on_close(self, state: State) -> None:
        """Last of all, however the run ends."""


class _NewHistory(BuiltIn):
    _priority = Priority.NEW_HISTORY

    def on_epoch_end(self, state: State) -> None:
        state.history.append(recordable(state.metrics))


class _FullHistory(BuiltIn):
    """Only checkpoints come later, and they must hold the event as done."""

    _priority = Priority.FULL_HISTORY

    def on_batch_end(self, state: State) -> None:
        run_of(state).pending_event = None

    def on_epoch_end(self, state: State) -> None:
        state.history[-1].update(recordable(state.metrics))
        run_of(state).pending_event = None


class Hooks:
    """The callbacks of one loop."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self.callbacks = check_callbacks(callbacks)
        self._built_in = [each for each in self.callbacks if isinstance(each, BuiltIn)]
        self.evaluates = any(each._priority == Priority.EVALUATION for each in self._built_in)
        ordered = sorted([*self.callbacks, _NewHistory(), _FullHistory()], key=_priority_of)
        self._listeners = {event: _listeners(ordered, event) for event in EVENTS}
        stepping = sorted(ordered, key=lambda each: not getattr(each, "_completes_step", False))
        self._listeners["on_batch_end"] = _listeners(stepping, "on_batch_end")
        # The last checkpoint must hold the run as it would go on, so it comes before callbacks
        # that tidy up, as early stopping does by putting the best weights back.
        closing = sorted(ordered, key=lambda each: _priority_of(each) == Priority.ORDINARY)
        self._listeners["on_run_end"] = _listeners(closing, "on_run_end")
        ours = sorted(self._built_in, key=lambda each: each._priority != Priority.FIRST)
        for event in ("_on_setup", "_on_resume", "_on_ready", "_on_interrupt", "_on_close"):
            self._listeners[event] = _listeners(ours, event)

    def emit(self, event: str, state: State) -> None:
        for listener in self._listeners[event]:
            listener(state)

    @property
    def saves(self) -> bool:
        return any(each._priority == Priority.CHECKPOINT for each in self._built_in)

    @property
    def runs_user_code(self) -> bool:
        ours = [each for each in self._built_in if type(each).__module__.startswith("torchferry.")]
        return len(ours) < len(self.callbacks) or any(each._runs_user_code for each in ours)

    def added_metrics(self) -> list[str] | None:
        """The metrics that the callbacks will add, if they are all known."""
        added = [each._added_metrics() for each in self._built_in]
        if self.runs_user_code or None in added:
            return None
        return [name for names in added for name in names or ()]

    def have_all_run(self) -> bool:
        return all(each._has_run() for each in self._built_in)

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self._stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, callback in self._stateful().items():
            if name in state:
                callback.load_state_dict(state[name])

    def own_state(self) -> dict[str, Any]:
        states = {k: v._own_state() for k, v in self._stateful().items() if isinstance(v, BuiltIn)}
        return {name: state for name, state in states.items() if state is not None}

    def load_own_state(self, ranks: Sequence[Mapping[str, Any]]) -> None:
        for name, callback in self._stateful().items():
            if isinstance(callback, BuiltIn):
                callback._load_own_state([own[name] for own in ranks if name in own])

    def _stateful(self) -> dict[str, Any]:
        """Keyed by class name and number, so that adding a callback does not displace others."""
        seen: Counter[str] = Counter()
        named = {}
        for callback in self.callbacks:
            if hasattr(callback, "state_dict"):
                name = type(callback).__name__
                named[f"{name}_{seen[name]}" if seen[name] else name] = callback
                seen[name] += 1
        return named


def _priority_of(callback: object) -> Priority:
    return callback._priority if isinstance(callback, BuiltIn) else Priority.ORDINARY


def _listeners(callbacks: Iterable[object], event: str) -> list[Callable[[State], object]]:
    return [getattr(callback, event) for callback in callbacks if hasattr(callback, event)]


def check_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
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
