"""The order in which copies and compute overlap. Nothing here knows of a device."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


def ahead(items: Iterable[T], start: Callable[[T], U], depth: int) -> Iterator[tuple[T, Future[U]]]:
    """Yield each item with `start(item)`, which another thread runs up to `depth` items early.

    `items` is read in the caller's thread, so its random draws keep their order. Its error comes
    after the items before.
    """
    source = iter(items)
    queue: deque[tuple[T, Future[U]]] = deque()
    failure: Exception | None = None
    with ThreadPoolExecutor(1, thread_name_prefix="torchferry-staging") as thread:
        while True:
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            queue.append((item, thread.submit(start, item)))
            del item
            if len(queue) > depth:
                yield queue.popleft()
        while queue:
            yield queue.popleft()
    if failure is not None:
        raise failure


class Behind(Generic[T]):
    """Finishes each item, in order, only once `depth` later ones have been started."""

    def __init__(self, finish: Callable[[T], None], depth: int) -> None:
        self._finish, self._depth = finish, depth
        self._queue: deque[T] = deque()

    def add(self, item: T) -> None:
        self._queue.append(item)
        if len(self._queue) > self._depth:
            self._finish(self._queue.popleft())

    def drain(self) -> None:
        while self._queue:
            self._finish(self._queue.popleft())
