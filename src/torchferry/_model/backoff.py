"""`Backoff`: halve a batch that runs out of memory, and all that follow it."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from torchferry._batch.index import count, part
from torchferry._convert.devices import is_out_of_memory
from torchferry._data.source import Task

T = TypeVar("T")


class Backoff:
    """Runs tasks in pieces of at most `limit` elements, which is set once memory has run out."""

    def __init__(self) -> None:
        self.limit: int | None = None

    def run(self, compute: Callable[[Task], T], task: Task) -> Iterator[tuple[Task, T]]:
        """Each piece of the task with its result. If the task fits, it is its own only piece."""
        for piece in self.pieces(task):
            try:
                result = compute(piece)
            except (RuntimeError, MemoryError) as error:
                if not self.halve(piece, error):
                    raise
            else:
                yield piece, result
                del result
                continue
            # Only now that the traceback is gone is the failed call's memory free.
            yield from self.run(compute, piece)

    def halve(self, task: Task, error: Exception) -> bool:
        """Lower the limit, if that can cure the error."""
        rows = count(task.rows)
        if rows < 2 or not is_out_of_memory(error) or not task.source.can_split():
            return False
        half = -(-rows // 2) * task.length
        self.limit = min(half, self.limit or half)
        return True

    def pieces(self, task: Task) -> Iterator[Task]:
        rows, start = count(task.rows), 0
        if self.limit is None or rows * task.length <= self.limit or not task.source.can_split():
            yield task
            return
        while start < rows:
            size = max(self.limit // task.length, 1)
            yield task._replace(rows=part(task.rows, start, start + size))
            start += size
