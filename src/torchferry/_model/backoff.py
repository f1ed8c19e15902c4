"""`Backoff`: halve a batch that runs out of memory, and all that follow it."""

import errno
import re
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from torchferry._batch.index import count, part, positions
from torchferry._convert.devices import is_accelerator, is_out_of_memory
from torchferry._data.source import BatchRef

T = TypeVar("T")

_DEVICE_FAULT = re.compile(r"(CUDA|CUDA driver|HIP|cuDNN|NCCL) error")


class RowsFailed(Exception):
    """Carries an error that one of a task's rows may be to blame for."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def may_be_a_rows_fault(error: Exception, device: torch.device | None) -> bool:
    """It is not if the disk is full or the device has failed, which would fail every later row."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return False
    is_from_device = isinstance(error, torch.AcceleratorError) or _DEVICE_FAULT.match(str(error))
    if is_from_device and not is_out_of_memory(error):
        return False
    if device is not None and is_accelerator(device):
        torch.accelerator.synchronize(device)  # It raises if an earlier kernel has failed.
    return True


class Backoff:
    """Runs tasks in pieces of at most `limit` elements, which is set once memory has run out.

    After `RowsFailed` it halves the task until it can tell `fail` the places of the rows at fault.
    """

    def __init__(self) -> None:
        self.limit: int | None = None
        self.fail: Callable[[int, Exception], None] | None = None

    def run(self, compute: Callable[[BatchRef], T], task: BatchRef) -> Iterator[tuple[BatchRef, T]]:
        """Each piece of the task with its result. If the task fits, it is its own only piece."""
        for piece in self.pieces(task):
            again = [piece]
            try:
                result = compute(piece)
            except RowsFailed as failed:
                if not self.halve(piece, failed.error):
                    again = self._bisect(piece, failed.error)
            except (RuntimeError, MemoryError) as error:
                if not self.halve(piece, error):
                    raise
            else:
                yield piece, result
                del result
                continue
            # Only now that the traceback is gone is the failed call's memory free.
            for smaller in again:
                yield from self.run(compute, smaller)

    def _bisect(self, task: BatchRef, error: Exception) -> list[BatchRef]:
        rows = count(task.rows)
        if rows > 1 and task.source.can_split():
            halves = part(task.rows, 0, rows // 2), part(task.rows, rows // 2, rows)
            return [task._replace(rows=half) for half in halves]
        assert self.fail is not None
        traceback.clear_frames(error.__traceback__)  # The error may be kept, and its tensors not.
        for place in positions(task.places).tolist():
            self.fail(place, error)
        return []

    def halve(self, task: BatchRef, error: Exception) -> bool:
        """Lower the limit, if that can cure the error."""
        rows = count(task.rows)
        if rows < 2 or not is_out_of_memory(error) or not task.source.can_split():
            return False
        half = -(-rows // 2) * task.length
        self.limit = min(half, self.limit or half)
        return True

    def pieces(self, task: BatchRef) -> Iterator[BatchRef]:
        rows, start = count(task.rows), 0
        if self.limit is None or rows * task.length <= self.limit or not task.source.can_split():
            yield task
            return
        while start < rows:
            size = max(self.limit // task.length, 1)
            yield task._replace(rows=part(task.rows, start, start + size))
            start += size
