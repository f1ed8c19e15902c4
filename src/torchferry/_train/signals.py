"""Put off SIGTERM and Ctrl-C until the step has finished and been saved."""

import inspect
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any

_PATIENCE_SECONDS = 2.0


class Interrupted(BaseException):
    """Leaves a fetch or an evaluation, neither of which has changed the run, after a signal."""


class Signals:
    """The signal handlers of one run.

    While entered on the main thread, a signal only sets `received`. A second Ctrl-C acts.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}
        self._worker_error: RuntimeError | None = None
        self.received = 0
        self._is_fetching = self._has_fetched = False

    def __enter__(self) -> "Signals":
        for number in (signal.SIGTERM, signal.SIGINT) if self._enabled else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        self._enabled = False
        for number, handler in self._previous.items():
            if signal.getsignal(number) in (self._note, self._hold_back):
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process and number == signal.SIGTERM:  # A forked child.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number

    def _watch_workers(self) -> None:
        """torch reports a dead loader worker from a signal handler, perhaps half-way through an
        update. From here on that error waits for the next fetch."""
        if self._enabled and hasattr(signal, "SIGCHLD"):
            handler = signal.getsignal(signal.SIGCHLD)
            if getattr(handler, "__module__", "").startswith("torch."):
                self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, self._hold_back)

    def _hold_back(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous[number](number, frame)
        except RuntimeError as error:
            if self._is_fetching or not self._enabled:
                raise
            self._worker_error = error

    def begin_fetch(self) -> None:
        self._is_fetching = True
        if self._worker_error is not None:
            error, self._worker_error = self._worker_error, None
            raise error

    def end_fetch(self, is_first: bool = False) -> None:
        """`is_first` of an epoch, which may have started a loader's workers."""
        self._is_fetching = False
        if is_first or not self._has_fetched:
            self._has_fetched = True
            self._watch_workers()

    def explain(self, error: Exception) -> bool:
        """Whether a signal caused this error. It may have reached the workers a moment earlier."""
        if self._enabled and "DataLoader worker" in str(error) and "Caught " not in str(error):
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not self.received and time.monotonic() < deadline:
                time.sleep(0.02)
        return bool(self.received)

    def handle(self) -> bool:
        """Call the program's own handler. If it has one and that returns, the run goes on."""
        number, handler = self.received, self._previous.get(self.received, signal.SIG_IGN)
        if handler == signal.SIG_DFL:
            return False
        self.received = 0
        if callable(handler):
            handler(number, inspect.currentframe())
        return True

    def deliver(self) -> None:
        """Let the signal do what it would have done."""
        if self.received:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            signal.raise_signal(self.received)
