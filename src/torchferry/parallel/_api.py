"""The public entry points: `map`, `generate`, `processes` and `Pool`."""

import builtins
import concurrent.futures
import itertools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import closing, contextmanager
from functools import partial
from time import perf_counter
from typing import Any, Literal, ParamSpec, TypeVar

from torchferry._base.options import optional_integer
from torchferry._progress import Progress, length_of
from torchferry.parallel import _child, _pickling
from torchferry.parallel._chunks import Job, next_size, read_chunk
from torchferry.parallel._threads import cores
from torchferry.parallel._workers import WorkerGroup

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
    count = _worker_count(workers, items)
    display = _progress_for(items, total, progress)
    source = iter(items)
    with display:
        if count == 0:
            results = []
            for item in source:
                results.append(fn(item))
                display.advance()
            return results
        chunks = {}
        with WorkerGroup(count) as group:
            for start, values in Job(group, fn, None).results(source, ordered=False):
                chunks[start] = values
                display.advance(len(values))
    return [value for start in sorted(chunks) for value in chunks[start]]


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
    count = _worker_count(workers, items)
    chunksize = optional_integer("chunksize", chunksize)
    display = _progress_for(items, total, progress)
    source = iter(items)

    def in_process() -> Generator[tuple[int, list[R]], None, None]:
        fn, start, size = None, 0, 1
        while chunk := read_chunk(source, chunksize or size, exact=chunksize is not None):
            fn = _child.build(factory) if fn is None else fn
            began = perf_counter()
            values = _child.call_on_list(fn, chunk)
            size = next_size(len(values), perf_counter() - began)
            yield start, values
            start += len(values)

    def in_workers() -> Generator[tuple[int, list[R]], None, None]:
        with WorkerGroup(count) as group:
            yield from Job(group, factory, chunksize, is_factory=True).results(
                source, ordered=False
            )

    def pairs() -> Generator[tuple[int, R], None, None]:
        with display, closing(in_workers() if count else in_process()) as chunks:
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
    calls: list[object] = []
    for index, arguments in enumerate(args):
        if not isinstance(arguments, (tuple, list)):
            raise TypeError(
                f"args[{index}] is {type(arguments).__name__}, not a tuple of arguments. "
                "Write a single argument as (value,)."
            )
        calls.append((fn, arguments, {}))
    with WorkerGroup(len(calls), calls) as group:
        yield list(group.first_futures)
        for future in concurrent.futures.as_completed(group.first_futures):
            future.result()


class Pool(Executor):
    """A `concurrent.futures.Executor` whose workers start at once and stay until shutdown.

    A worker that dies fails its own task and is replaced. An exception that leaves the `with`
    block kills the workers. `Pool(0)` runs each task in this process.

    >>> with Pool(2) as pool:
    ...     pool.submit(lambda: 6 * 7).result(), list(pool.map(pow, [2, 3], [3, 2]))
    (42, [8, 9])
    """

    def __init__(self, workers: int | None = None) -> None:
        self._group = WorkerGroup(_worker_count(workers), drain_at_exit=True)
        self._open = True
        weakref.finalize(self, self._group.close, wait=False).atexit = False

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Schedule `fn(*args, **kwargs)`, on a copy of the arguments as they are now."""
        self._check(fn)
        future: Future[R] = Future()
        try:
            if self._group.size == 0:
                future.set_result(fn(*args, **kwargs))
                return future
            request = _pickling.pack_request((fn, args, kwargs), self._group.classes)
        except Exception as error:
            future.set_exception(error)
        else:
            self._group.run(lambda worker: worker.request(request), future)
        return future

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
    ) -> Iterator[R]:
        """Yield the results in order. Chunks size themselves unless `chunksize` is given.

        As with every executor, all items are read at once. With `buffersize`, at most that many
        are read ahead of the results that have been taken.
        """
        self._check(fn)
        chunksize = optional_integer("chunksize", chunksize)
        buffersize = optional_integer("buffersize", buffersize)
        deadline = None if timeout is None else perf_counter() + timeout
        if not iterables:
            raise TypeError("map needs at least one iterable.")
        source: Iterator[Any] = iter(iterables[0])
        if len(iterables) > 1:
            fn, source = partial(_spread, fn), zip(source, *iterables[1:], strict=False)
        if self._group.size == 0:
            futures = builtins.map(partial(self.submit, fn), source)
            return (future.result() for future in (futures if buffersize else list(futures)))
        job = Job(self._group, fn, chunksize)
        job.add(list(itertools.islice(source, buffersize) if buffersize else source))
        chunks = job.results(
            source if buffersize else None, ordered=True, buffersize=buffersize, deadline=deadline
        )
        return itertools.chain.from_iterable(self._lists(chunks))

    def _lists(self, chunks: Iterator[tuple[int, list[R]]]) -> Iterator[list[R]]:
        """A method, so that the pool lives as long as its results are being read."""
        for _, values in chunks:
            yield values

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and let the workers exit once the submitted ones are done."""
        self._open = False
        self._group.close(wait=wait, cancel=cancel_futures)

    def __exit__(self, kind: object, *details: object) -> Literal[False]:
        self._open = False
        self._group.__exit__(kind)
        return False

    def _check(self, fn: object) -> None:
        _check_function("fn", fn)
        if not self._open:
            raise RuntimeError("The pool has been shut down. Make a new one.")


def _spread(fn: Callable[..., R], args: tuple[Any, ...]) -> R:
    return fn(*args)


def _check_function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}.")


def _progress_for(items: object, total: int | None, show: bool | None) -> Progress:
    total = optional_integer("total", total, least=0)
    return Progress(length_of(items) if total is None else total, show=show)


def _worker_count(workers: int | None, items: object = None) -> int:
    """One worker per core, but none that would have nothing to do."""
    count = optional_integer("workers", workers, least=0)
    count = cores() if count is None else count
    length = length_of(items)
    return count if length is None else min(count, length)
