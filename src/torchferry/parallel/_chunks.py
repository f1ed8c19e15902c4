"""A parallel map over chunks whose size adapts to the time that they take."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, TimeoutError
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

from torchferry.parallel import _child, _pickling
from torchferry.parallel._workers import Worker, WorkerGroup

_CHUNK_SECONDS = 0.05  # Long beside a round trip, and short enough to share the last items evenly.
_CHUNK_BYTES = 4 << 20
_MAX_GROWTH = 64  # One quick chunk says little about the next.
_MAX_READ = 1024  # Items are read before their size is known.

Outcome = tuple[list[Any], BaseException | None]
"""A chunk's results, and the error that ended it early."""


def read_chunk(items: Iterator[Any], count: int, *, exact: bool) -> list[Any]:
    """Up to `count` items. Unless `exact`, a slow source gives what it has after a moment."""
    chunk = []
    count = count if exact else min(count, _MAX_READ)
    deadline = math.inf if exact else perf_counter() + _CHUNK_SECONDS
    for item in items:
        chunk.append(item)
        if len(chunk) >= count or perf_counter() > deadline:
            break
    return chunk


def next_size(count: int, seconds: float, message_bytes: int = 0) -> int:
    """The size of the next chunk, given what one of `count` items took."""
    growth = min(
        _MAX_GROWTH, _CHUNK_SECONDS / max(seconds, 1e-9), _CHUNK_BYTES / max(message_bytes, 1)
    )
    return max(1, int(count * growth))


class Job:
    """One function mapped over many items.

    The caller's thread reads and adds items, and the group's threads cut chunks from them.
    """

    def __init__(
        self,
        group: WorkerGroup,
        fn: Callable[..., Any],
        size: int | None,
        *,
        is_factory: bool = False,
    ) -> None:
        self._group, self._is_factory = group, is_factory
        self._function = _pickling.pack_request(fn, group.classes)
        self._token = object()
        self._fixed, self._size = size is not None, size or 1
        self._lock = threading.RLock()
        self._waiting: deque[tuple[int, list[Any], int]] = deque()  # First index, items, taken.
        self._running = self._added = 0
        self._done: SimpleQueue[tuple[int, Outcome]] = SimpleQueue()
        self._abandoned = False

    def add(self, items: list[Any]) -> None:
        if items:
            with self._lock:
                self._waiting.append((self._added, items, 0))
                self._added += len(items)
                self._dispatch()

    def results(
        self,
        source: Iterator[Any] | None,
        *,
        ordered: bool,
        buffersize: int | None = None,
        deadline: float | None = None,
    ) -> Generator[tuple[int, list[Any]], None, None]:
        """Yield each chunk's first index and results, reading at most `buffersize` items ahead."""
        yielded = 0
        early: dict[int, Outcome] = {}
        try:
            while source is not None or yielded < self._added:
                size = self._size if self._fixed else min(self._size, _MAX_READ)
                room = (buffersize or 2 * self._group.size * size) - (self._added - yielded)
                has_room = room > 0 if buffersize else room >= size
                if source is not None and has_room and self._done.empty():
                    items = read_chunk(source, min(size, room), exact=self._fixed)
                    source = source if items else None
                    self.add(items)
                    continue
                start, outcome = self._next_done(deadline)
                early[start] = outcome
                while (start := yielded if ordered else start) in early:
                    values, error = early.pop(start)
                    yielded += len(values)
                    yield start, values
                    if error is not None:
                        raise error
        finally:
            self._abandoned = True

    def _next_done(self, deadline: float | None) -> tuple[int, Outcome]:
        timeout = None if deadline is None else max(0, deadline - perf_counter())
        try:
            return self._done.get(timeout=timeout)
        except Empty:
            raise TimeoutError("The results were not ready within the timeout.") from None

    def _dispatch(self) -> None:
        while self._waiting and self._running < self._group.size and not self._abandoned:
            first, items, taken = self._waiting.popleft()
            left = len(items) - taken
            size = self._size
            if self._group.cancelling:
                size = left
            elif not self._fixed and not self._waiting:
                # Chunks shrink towards the end, so that the workers finish together.
                size = min(size, max(left // (4 * self._group.size), size // 8, 1))
            chunk = items[taken : taken + size]
            if len(chunk) < left:
                self._waiting.appendleft((first, items, taken + len(chunk)))
            future: Future[Outcome] = Future()
            future.add_done_callback(partial(self._finished, first + taken))
            self._running += 1
            self._group.run(partial(self._run, first + taken, chunk), future)

    def _run(self, start: int, chunk: list[Any], worker: Worker) -> Outcome:
        function = None if worker.job_token is self._token else self._function
        seconds = math.inf if self._fixed else 2 * _CHUNK_SECONDS
        worker.job_token, began = None, perf_counter()
        values, error = worker.call(_child.run_chunk, function, self._is_factory, chunk, seconds)
        worker.job_token = self._token
        with self._lock:
            if not self._fixed:
                self._size = next_size(len(values), perf_counter() - began, worker.message_bytes)
            if error is None and len(values) < len(chunk):
                self._waiting.appendleft((start, chunk, len(values)))
        return values, error

    def _finished(self, start: int, future: Future[Outcome]) -> None:
        try:
            outcome = future.result()
        except BaseException as error:
            outcome = [], error
        with self._lock:
            self._running -= 1
            self._dispatch()
        if outcome[0] or outcome[1] is not None:  # Else its time ran out before it began.
            self._done.put((start, outcome))
