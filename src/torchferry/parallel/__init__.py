"""Run functions in other processes. Nothing here imports torch."""

import builtins
import concurrent.futures
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, Literal, ParamSpec, TypeVar

from torchferry._base.options import check_integer, optional_integer
from torchferry._progress import Progress, length_of
from torchferry.parallel import _chunks, _pickling
from torchferry.parallel._workers import THREAD_VARIABLES, Workers, count_cores, run_task

__all__ = ["Pool", "generate", "map", "processes", "set_threads"]

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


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
    count = _count_workers(workers, items)
    display = _progress_for(items, total, progress)
    results = {}
    chunks = _chunks.run(partial(_chunks.each, fn), items, count, None if count else 1)
    with display, closing(chunks):
        for start, values in chunks:
            results[start] = values
            display.advance(len(values))
    return [value for start in sorted(results) for value in results[start]]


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
    count = _count_workers(workers, items)
    chunksize = optional_integer("chunksize", chunksize)
    display = _progress_for(items, total, progress)
    chunks = _chunks.run(_chunks.FromFactory(factory), items, count, chunksize)

    def pairs() -> Generator[tuple[int, R], None, None]:
        with display, closing(chunks):
            for start, values in chunks:
                display.advance(len(values))
                yield from enumerate(values, start)

    return pairs()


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
                request = _pickling.pack_request(partial(fn, *args, **kwargs), self._sent_classes)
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
        items = iter(iterables[0])
        if len(iterables) > 1:
            fn = partial(_spread, fn)
            items = zip(items, *iterables[1:], strict=False)
        if not self._count:
            futures = builtins.map(partial(self.submit, fn), items)
            return (future.result() for future in (futures if buffersize else list(futures)))
        return _chunks.run_in_order(
            self._submit,
            partial(_chunks.each, fn),
            items,
            workers=self._count,
            sent_classes=self._sent_classes,
            chunksize=chunksize,
            buffersize=buffersize,
            timeout=timeout,
        )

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
        workers = Workers(self._count, finish_at_exit=True, sent_classes=self._sent_classes)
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


def _spread(fn: Callable[..., R], args: tuple[Any, ...]) -> R:
    return fn(*args)


def _check_function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}.")


def _progress_for(items: object, total: int | None, show: bool | None) -> Progress:
    total = optional_integer("total", total, least=0)
    return Progress(length_of(items) if total is None else total, show=show)


def _count_workers(workers: int | None, items: object = None) -> int:
    """Return `workers` or the number of cores, but no more than there are items."""
    count = optional_integer("workers", workers, least=0)
    count = count_cores() if count is None else count
    length = length_of(items)
    return count if length is None else min(count, length)
