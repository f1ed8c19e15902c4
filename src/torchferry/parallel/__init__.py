"""Run functions in other processes. Nothing here imports torch."""

import builtins
import concurrent.futures
import itertools
import math
import os
import pickle
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Literal, ParamSpec, TypeVar

from torchferry._base.options import check_integer, optional_integer
from torchferry._progress import Progress, length_of
from torchferry.parallel._pickling import LazyRequest, cannot_send, copied_as_read, pack_request
from torchferry.parallel._workers import (
    THREAD_VARIABLES,
    Workers,
    add_results,
    count_cores,
    run_chunk,
    run_task,
)

__all__ = ["Pool", "generate", "map", "processes", "set_threads"]

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

_CHUNK_SECONDS = 0.05  # Long beside a round trip, and short enough to share the last items evenly.
_CHUNK_BYTES = 4 << 20
_MAX_CHUNK_ITEMS = 1024
_MAX_GROWTH = 64  # One quick chunk says little about the next.
_CHUNKS_PER_WORKER = 4


def map(
    fn: Callable[[T], R],
    items: Iterable[T],
    *,
    workers: int | None = None,
    total: int | None = None,
    progress: bool | None = None,
) -> list[R]:
    """Return `[fn(item) for item in items]`, computed by one process per core.

    Items are read as they are needed. The first error stops all workers, and none outlives the
    call. `workers=0` runs in this process. `total` is the progress bar's length.

    >>> map(lambda n: n * n, range(5), workers=2)
    [0, 1, 4, 9, 16]
    """
    _check_function("fn", fn)
    results = dict(
        generate(_factory_of(fn), items, workers=workers, total=total, progress=progress)
    )
    return [results[index] for index in range(len(results))]


def generate(
    factory: Callable[[], Callable[[list[T]], Iterable[R]]],
    items: Iterable[T],
    *,
    workers: int | None = None,
    chunksize: int | None = None,
    total: int | None = None,
    progress: bool | None = None,
) -> Generator[tuple[int, R], None, None]:
    """Build `factory()` once in each worker, and yield `(index, result)` as results come.

    What the factory built is called on the worker's share of the items, a list at a time, and
    gives one result for each. `chunksize` fixes the length of those lists. Memory stays bounded,
    and leaving the loop stops the workers.

    >>> def load_model():
    ...     return lambda words: [word.upper() for word in words]
    >>> sorted(generate(load_model, ["a", "b", "c"], workers=2))
    [(0, 'A'), (1, 'B'), (2, 'C')]
    """
    _check_function("factory", factory)
    length = length_of(items)
    count = _count_workers(workers) if length is None else min(_count_workers(workers), length)
    chunksize = optional_integer("chunksize", chunksize)
    total = optional_integer("total", total, least=0)
    display = Progress(length if total is None else total, show=progress)
    if count:
        chunks = _run_in_workers(factory, iter(items), count, chunksize, length)
    else:
        chunks = _run_here(factory, iter(items), chunksize or 1)

    def pairs() -> Generator[tuple[int, R], None, None]:
        with display, closing(chunks):
            for start, results in chunks:
                display.advance(len(results))
                yield from enumerate(results, start)

    return pairs()


_Chunks = Generator[tuple[int, list[Any]], None, None]
"""The index of each chunk's first item, with the chunk's results."""


def _run_here(factory: Callable[[], Any], items: Iterator[Any], size: int) -> _Chunks:
    start = 0
    while chunk := list(itertools.islice(items, size)):
        if start == 0:
            fn = factory()
        results: list[Any] = []
        add_results(fn, chunk, results)
        yield start, results
        start += size


def _run_in_workers(
    factory: Callable[[], Any],
    items: Iterator[Any],
    count: int,
    chunksize: int | None,
    length: int | None,
) -> _Chunks:
    """Yield chunks as they finish. Without `chunksize`, each is sized by what the last one cost."""
    size = chunksize or 1
    max_size = min(_MAX_CHUNK_ITEMS, _even_size(length, count)) if length else _MAX_CHUNK_ITEMS
    patience = math.inf if chunksize else _CHUNK_SECONDS
    starts: dict[Future[Any], int] = {}  # Of the chunks that have not been yielded.
    finished: SimpleQueue[Future[Any]] = SimpleQueue()
    items_read = 0
    with Workers(count, factory) as workers:
        items = copied_as_read(items, workers.sent_classes)
        while True:
            has_room = finished.empty() and len(starts) < 2 * count
            if has_room and (chunk := _read_chunk(items, size, patience)):
                future = workers.submit(run_chunk, None, pack_request(chunk, workers.sent_classes))
                future.add_done_callback(finished.put)
                starts[future] = items_read
                items_read += len(chunk)
            elif starts:
                future = finished.get()
                (results, error), seconds, size_in_bytes = future.result()
                if error is not None:
                    raise error
                growth = min(_CHUNK_SECONDS / seconds, _CHUNK_BYTES / size_in_bytes, _MAX_GROWTH)
                size = chunksize or max(1, min(int(len(results) * growth), max_size))
                yield starts.pop(future), results
            else:
                return


def _read_chunk(items: Iterator[T], size: int, patience: float) -> list[T]:
    """Read `size` items, or as many as a slow source gives in `patience` seconds."""
    chunk = []
    deadline = perf_counter() + patience
    for item in itertools.islice(items, size):
        chunk.append(item)
        if perf_counter() > deadline:
            break
    return chunk


@contextmanager
def processes(fn: Callable[..., R], args: Iterable[tuple[Any, ...]]) -> Iterator[list[Future[R]]]:
    """Run `fn(*arguments)` in a process of its own for each tuple in `args`, while the block runs.

    Leaving the block waits for them. If one fails, the rest are killed and its error is raised.

    >>> with processes(pow, [(2, 3), (3, 2)]) as futures:
    ...     pass
    >>> [future.result() for future in futures]
    [8, 9]
    """
    _check_function("fn", fn)
    calls = []
    for index, arguments in enumerate(args):
        if not isinstance(arguments, (tuple, list)):
            raise TypeError(
                f"args[{index}] is {type(arguments).__name__}, not a tuple of arguments. "
                "Write a single argument as (value,)."
            )
        calls.append(partial(fn, *arguments))
    with ExitStack() as stack:
        futures = []
        for call in calls:
            process = stack.enter_context(Workers(1, call, sharing_cores=len(calls)))
            futures.append(process.submit(run_task, None))
        yield list(futures)
        for future in concurrent.futures.as_completed(futures):
            future.result()


class Pool(Executor):
    """A `concurrent.futures.Executor` whose workers start at once and stay until shutdown.

    A worker that dies fails the unfinished tasks, and later tasks get new workers. An exception
    that leaves the `with` block kills the workers. `Pool(0)` runs each task in this process.

    >>> with Pool(2) as pool:
    ...     pool.submit(lambda: 6 * 7).result(), list(pool.map(pow, [2, 3], [3, 2]))
    (42, [8, 9])
    """

    def __init__(self, workers: int | None = None) -> None:
        self._count = _count_workers(workers)
        self._sent_classes: set[type] = set()
        self._is_open = True
        self._lock = threading.Lock()
        self._workers = self._start_workers() if self._count else None

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Schedule `fn(*args, **kwargs)`, on a copy of the arguments as they are now."""
        _check_function("fn", fn)
        self._check_open()
        future: Future[R] = Future()
        try:
            if self._count:
                request = pack_request(partial(fn, *args, **kwargs), self._sent_classes)
                return self._submit(run_task, request)
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
    ) -> Iterator[R]:
        """Yield the results in order. Each worker gets four chunks, unless `chunksize` is given.

        As with every executor, all items are read at once. With `buffersize`, at most that many
        are read ahead of the results that have been taken.
        """
        _check_function("fn", fn)
        self._check_open()
        chunksize = optional_integer("chunksize", chunksize)
        buffersize = optional_integer("buffersize", buffersize)
        if not iterables:
            raise TypeError("map needs at least one iterable.")
        items, *others = builtins.map(iter, iterables)
        if others:
            fn = partial(_spread, fn)
            items = zip(items, *others, strict=False)
        if not self._count:
            done = builtins.map(partial(self.submit, fn), items)
            return (future.result() for future in (done if buffersize else list(done)))

        deadline = None if timeout is None else perf_counter() + timeout
        job = os.urandom(8), pack_request(_factory_of(fn), self._sent_classes)
        if buffersize:  # With no bound, copies of what all the items share could fill the memory.
            items = copied_as_read(items, self._sent_classes)
        first_items = list(itertools.islice(items, buffersize))
        size = chunksize or _even_size(len(first_items), self._count)
        futures: deque[Future[Any]] = deque()

        def submit_chunks(new_items: list[Any]) -> None:
            for start in range(0, len(new_items), size):
                request = LazyRequest(new_items[start : start + size], self._sent_classes)
                futures.append(self._submit(run_chunk, job, request))

        def chunks() -> Iterator[list[R]]:
            try:
                while futures:
                    seconds_left = None if deadline is None else deadline - perf_counter()
                    try:
                        results, error = futures[0].result(seconds_left)[0]
                    except pickle.PicklingError as cause:
                        raise cannot_send("it cannot be pickled") from cause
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

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and let the workers exit once the submitted ones are done."""
        self._is_open = False
        if self._workers is not None:
            self._workers.close(wait=wait, cancel_futures=cancel_futures)

    def __exit__(self, kind: object, *details: object) -> Literal[False]:
        if kind is not None and self._workers is not None:
            self._workers.kill()
        self.shutdown()
        return False

    def _start_workers(self) -> Workers:
        workers = Workers(self._count, finish_at_exit=True)
        weakref.finalize(self, workers.close, wait=False).atexit = False
        return workers

    def _submit(self, fn: Callable[..., Any], *args: object) -> Future[Any]:
        with self._lock:
            self._check_open()
            assert self._workers is not None
            try:
                return self._workers.submit(fn, *args)
            except BrokenExecutor:
                self._workers = self._start_workers()
                return self._workers.submit(fn, *args)

    def _check_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("The pool has been shut down. Make a new one.")


def set_threads(n: int) -> None:
    """Give torch, BLAS and OpenMP `n` threads, in this process and in those it starts later.

    A pool's worker gets `n` or its share of the cores, whichever is less.
    """
    from threadpoolctl import threadpool_limits

    n = check_integer("n", n)
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(n)))  # For libraries not yet loaded.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(n)
    threadpool_limits(n)


def _factory_of(fn: Callable[[T], R]) -> Callable[[], Callable[[list[T]], Iterator[R]]]:
    """Return a factory, as `generate` takes, of a function that calls `fn` on each item."""
    # The built-in `map` would take a `StopIteration` from `fn` for the end of the items.
    return lambda: lambda items: (fn(item) for item in items)


def _spread(fn: Callable[..., R], args: tuple[Any, ...]) -> R:
    return fn(*args)


def _even_size(length: int, workers: int) -> int:
    return max(1, math.ceil(length / (_CHUNKS_PER_WORKER * workers)))


def _check_function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}.")


def _count_workers(workers: int | None) -> int:
    return count_cores() if workers is None else check_integer("workers", workers, least=0)
