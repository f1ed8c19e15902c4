"""Mapping a function over items that travel to the workers in chunks."""

import functools
import itertools
import math
import os
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from torchferry._progress import length_of
from torchferry.parallel import _pickling, _workers
from torchferry.parallel._workers import Workers

ChunkFunction = Callable[[list[Any], list[Any]], None]
"""Takes a chunk's items and a list, to which it appends their results."""

Chunks = Generator[tuple[int, list[Any]], None, None]
"""The index of each chunk's first item, with the chunk's results."""

_CHUNK_SECONDS = 0.05  # Long beside a round trip, and short enough to share the last items evenly.
_CHUNK_BYTES = 4 << 20
_MAX_CHUNK_ITEMS = 1024
_MAX_GROWTH = 64  # One quick chunk says little about the next.
_CHUNKS_PER_WORKER = 4


def each(fn: Callable[[Any], Any], items: list[Any], results: list[Any]) -> None:
    """Call `fn` on each item. The built-in `map` would take a `StopIteration` for the end."""
    for item in items:
        results.append(fn(item))


class FromFactory:
    """A chunk function that calls `factory()` at its first chunk, and then what that returned."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._fn: Any = None

    def __call__(self, items: list[Any], results: list[Any]) -> None:
        if self._fn is None:
            self._fn = self._factory()
        if not callable(self._fn):
            raise TypeError(
                f"factory() returned {type(self._fn).__name__}. It must return a function "
                "that takes a list of items and yields one result for each."
            )
        count = len(items)
        results += self._fn(items)
        if len(results) != count:
            raise ValueError(
                f"The function from factory() gave {len(results)} results for {count} items. "
                "It must give one for each item, in order."
            )


class _Reader:
    """Cuts items into chunks of `chunksize`, or of a size that adapts to what chunks cost."""

    def __init__(self, items: Iterable[Any], workers: int, chunksize: int | None) -> None:
        self._items = iter(items)
        self._is_fixed = chunksize is not None
        self._size = chunksize or 1
        self._max_size = _MAX_CHUNK_ITEMS
        if workers and (length := length_of(items)):
            self._max_size = min(self._max_size, _even_size(length, workers))

    def read(self) -> list[Any]:
        """Return the next chunk. Unless the size is fixed, a slow source gives what it has."""
        chunk = []
        deadline = math.inf if self._is_fixed else perf_counter() + _CHUNK_SECONDS
        for item in self._items:
            chunk.append(item)
            if len(chunk) >= self._size or perf_counter() > deadline:
                break
        return chunk

    def adapt(self, count: int, seconds: float, size_in_bytes: int = 1) -> None:
        """Size the next chunk by what one of `count` items took."""
        if not self._is_fixed:
            growth = min(_CHUNK_SECONDS / max(seconds, 1e-9), _CHUNK_BYTES / size_in_bytes)
            self._size = max(1, min(int(count * min(growth, _MAX_GROWTH)), self._max_size))


def run(
    fn: ChunkFunction, items: Iterable[Any], count: int, chunksize: int | None = None
) -> Chunks:
    """Yield chunks as they finish, from `count` workers that last as long as the generator."""
    reader = _Reader(items, count, chunksize)
    return _run_in_workers(fn, reader, count) if count else _run_here(fn, reader)


def _run_here(fn: ChunkFunction, reader: _Reader) -> Chunks:
    start = 0
    while chunk := reader.read():
        results: list[Any] = []
        began = perf_counter()
        fn(chunk, results)
        reader.adapt(len(results), perf_counter() - began)
        yield start, results
        start += len(results)


def _run_in_workers(fn: ChunkFunction, reader: _Reader, count: int) -> Chunks:
    starts: dict[Future[Any], int] = {}  # Of the chunks that have not been yielded.
    finished: SimpleQueue[Future[Any]] = SimpleQueue()
    items_read = 0
    with Workers(count, fn) as workers:
        while True:
            if finished.empty() and len(starts) < 2 * count and (chunk := reader.read()):
                request = _pickling.pack_request(chunk, workers.sent_classes)
                future = workers.submit(_run_chunk, None, request)
                future.add_done_callback(finished.put)
                starts[future] = items_read
                items_read += len(chunk)
            elif starts:
                future = finished.get()
                (results, error), seconds, size_in_bytes = future.result()
                if error is not None:
                    raise error
                reader.adapt(len(results), seconds, size_in_bytes)
                yield starts.pop(future), results
            else:
                return


def run_in_order(
    submit: Callable[..., Future[Any]],
    fn: ChunkFunction,
    items: Iterator[Any],
    *,
    workers: int,
    sent_classes: set[type],
    chunksize: int | None,
    buffersize: int | None,
    timeout: float | None,
) -> Iterator[Any]:
    """Submit all items now, or the first `buffersize`, and return an iterator of the results."""
    deadline = None if timeout is None else perf_counter() + timeout
    job = os.urandom(8), _pickling.pack_request(fn, sent_classes)
    first_items = list(itertools.islice(items, buffersize))
    size = chunksize or _even_size(len(first_items), workers)
    futures: deque[Future[Any]] = deque()

    def submit_chunks(new_items: list[Any]) -> None:
        for start in range(0, len(new_items), size):
            request = _pickling.LazyRequest(new_items[start : start + size], sent_classes)
            futures.append(submit(_run_chunk, job, request))

    def chunks() -> Iterator[list[Any]]:
        try:
            while futures:
                seconds_left = None if deadline is None else deadline - perf_counter()
                try:
                    results, error = futures[0].result(seconds_left)[0]
                except pickle.PicklingError as cause:
                    raise _pickling.cannot_send("it cannot be pickled") from cause
                futures.popleft()
                yield results
                if error is not None:
                    raise error
                if buffersize:
                    submit_chunks(list(itertools.islice(items, len(results))))
        finally:
            for future in futures:
                future.cancel()

    submit_chunks(first_items)
    return itertools.chain.from_iterable(chunks())


def _even_size(length: int, workers: int) -> int:
    return max(1, math.ceil(length / (_CHUNKS_PER_WORKER * workers)))


# What follows runs in a worker.


def _run_chunk(job: tuple[bytes, bytes] | None, request: bytes) -> tuple[object, float, int]:
    """Return the results with the error that ended them, the time taken and the bytes moved."""
    began = perf_counter()
    results: list[Any] = []
    error = None
    try:
        _function_of(job)(_pickling.unpack_request(request), results)
    except BaseException as raised:
        error = _pickling.ErrorReply(raised)
    _workers.flush_output()
    reply = _pickling.Reply((results, error))
    return reply, perf_counter() - began, len(request) + len(reply.data)


@functools.lru_cache(maxsize=1)
def _function_of(job: tuple[bytes, bytes] | None) -> Any:
    """Unpickle a job's function once. A job is a random id and that function, or else `None`."""
    return _pickling.unpack_request(_workers.first_request if job is None else job[1])
