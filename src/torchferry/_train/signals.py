"""Stopping cleanly: signals wait until the step is saved, and ranks agree on where to stop."""

import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, TypeVar

from torchferry._strategy import Strategy

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0
_VOTE_SECONDS = 0.1
_MAX_STEPS_BETWEEN_VOTES = 64


class Interrupted(BaseException):
    """Leaves a fetch or an evaluation, neither of which has changed the run, after a signal."""


class Signals:
    """The signal handlers of one run."""

    def __init__(self) -> None:
        self.received = 0
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}  # The handlers that ours have replaced.
        self._worker_error: RuntimeError | None = None
        self._is_active = False
        self._is_fetching = False
        self._has_fetched = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """On the main thread, hold SIGTERM and one Ctrl-C in `received` until the block ends."""
        vars(self).update(vars(Signals()))
        self._is_active = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGTERM, signal.SIGINT) if self._is_active else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._note)
        try:
            yield
        finally:
            self._is_active = False
            for replaced, handler in self._previous.items():
                if signal.getsignal(replaced) in (self._note, self._hold_back):
                    signal.signal(replaced, handler)
        if self.received:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            signal.raise_signal(self.received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process and number == signal.SIGTERM:  # A forked child.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number

    def call_handler(self) -> bool:
        """Pass the signal to the program's own handler, and return whether the run goes on."""
        number = self.received
        handler = self._previous.get(number, signal.SIG_IGN)
        if handler == signal.SIG_DFL:
            return False
        self.received = 0
        if callable(handler):
            handler(number, inspect.currentframe())
        return True

    def fetch(self, load: Callable[[], T], is_first: bool) -> T:
        """Return `load()`, or raise the error of a loader worker that has died since the last.

        torch raises that from a signal handler, perhaps half-way through an update, so it is held
        back until here. `is_first` marks an epoch's first fetch, which may start workers.
        """
        if not self._is_active:
            return load()
        self._is_fetching = True
        try:
            if (error := self._worker_error) is not None:
                self._worker_error = None
                raise error
            return load()
        finally:
            self._is_fetching = False
            if (is_first or not self._has_fetched) and hasattr(signal, "SIGCHLD"):
                self._has_fetched = True
                if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
                    self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, self._hold_back)

    def _hold_back(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous[number](number, frame)
        except RuntimeError as error:
            if self._is_fetching or not self._is_active:
                raise
            self._worker_error = error

    def has_caused(self, error: Exception) -> bool:
        """Whether a signal caused this error. It may have reached the workers a moment earlier."""
        if self._is_active and "DataLoader worker" in str(error) and "Caught " not in str(error):
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not self.received and time.monotonic() < deadline:
                time.sleep(0.02)
        return bool(self.received)


class StopVote:
    """All-reduces the stop flag and the signal, so that every rank exits on the same step.

    Without `every_step` only a signal can stop one rank, so quick steps vote less often.
    """

    def __init__(self, strategy: Strategy, every_step: bool) -> None:
        self._strategy = strategy
        self._max_gap = 1 if every_step else _MAX_STEPS_BETWEEN_VOTES
        self._gap = 1
        self._steps = 0
        self._since = time.monotonic()

    def __call__(self, is_stopping: bool, number: int, *, now: bool) -> tuple[bool, int]:
        """Return the stop and the signal that all ranks agree on. Between votes there is none."""
        self._steps += 1
        if not (now or is_stopping or self._steps >= self._gap):
            return False, 0
        pace = (time.monotonic() - self._since) / self._steps
        stop, agreed, pace = self._strategy.all_reduce([is_stopping, number, pace], largest=True)
        affordable = int(_VOTE_SECONDS / max(pace, 1e-6))
        self._gap = max(min(affordable, 2 * self._gap, self._max_gap), 1)
        self._steps = 0
        self._since = time.monotonic()
        return bool(stop), int(agreed)
