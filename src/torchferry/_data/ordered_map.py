"""Read-ahead: a map that starts items early and yields their results in order."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def lookahead(items: Iterable[T], depth: int | Callable[[T], int]) -> Iterator[T]:
    """Yield each item once `depth` later ones have been read. A function is asked for each item.

    An error in reading, Ctrl-C included, is raised after the items that came before it.
    """
    source = iter(items)
    queue: deque[T] = deque()
    while True:
        try:
            queue.append(next(source))
            wanted = depth(queue[-1]) if callable(depth) else depth
        except StopIteration:
            break
        except (Exception, KeyboardInterrupt):
            yield from queue
            raise
        while len(queue) > wanted:
            yield queue.popleft()
    while queue:
        yield queue.popleft()


def ordered_map(
    fn: Callable[[T], U], items: Iterable[T], executor: Executor, depth: int
) -> Generator[U, None, None]:
    """`map`, with `fn` run by the executor up to `depth` items early. It shuts the executor down.

    `items` is read in the caller's thread, so that its random draws keep their order.
    """
    futures: Iterator[Future[U]] = (executor.submit(fn, item) for item in items)
    try:
        for future in lookahead(futures, depth):
            yield future.result()
    finally:
        executor.shutdown(cancel_futures=True)


def map_in_waves(
    fn: Callable[[T], U], items: Iterable[T], executor: Executor, size: int
) -> Generator[U, None, None]:
    """Like `ordered_map`, but `size` items at a time, so that no worker is busy at a yield."""
    source = iter(items)
    with executor:
        while True:
            futures: list[Future[U]] = []
            try:
                for item in itertools.islice(source, size):
                    futures.append(executor.submit(fn, item))
            finally:  # Also the results from before an error in reading.
                wait(futures)
                yield from (future.result() for future in futures)
            if not futures:
                return
