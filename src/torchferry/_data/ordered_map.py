"""The one read-ahead: a map that starts items early and yields their results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def lookahead(items: Iterable[T], depth: int) -> Iterator[T]:
    """Yield each item once `depth` later ones have been read.

    An error in reading, Ctrl-C included, is raised after the items that came before it.
    """
    source = iter(items)
    queue: deque[T] = deque()
    while True:
        try:
            queue.append(next(source))
        except StopIteration:
            break
        except (Exception, KeyboardInterrupt):
            yield from queue
            raise
        if len(queue) > depth:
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
