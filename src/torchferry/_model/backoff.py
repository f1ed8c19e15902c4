"""`Backoff`: halve a batch that runs out of memory, and all that follow it."""

import errno
import math
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from torchferry._batch.index import count, part
from torchferry._convert.devices import is_accelerator, is_out_of_memory
from torchferry._data.source import BatchRef

T = TypeVar("T")

_DEVICE_FAULT = re.compile(r"(CUDA|CUDA driver|HIP|cuDNN|NCCL) error")


def may_be_a_rows_fault(error: Exception, device: torch.device | None) -> bool:
    """Whether a row may have caused the error. A full disk or a failed device is no row's fault."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return False
    is_from_device = isinstance(error, torch.AcceleratorError) or _DEVICE_FAULT.match(str(error))
    if is_from_device and not is_out_of_memory(error):
        return False
    if device is not None and is_accelerator(device):
        torch.accelerator.synchronize(device)  # It raises if an earlier kernel has failed.
    return True


class Backoff:
    """Cuts batches to at most `limit` elements, which is set once memory has run out."""

    def __init__(self) -> None:
        self.limit: int | None = None

    def run(
        self, compute: Callable[[BatchRef], T], batch: BatchRef
    ) -> Iterator[tuple[BatchRef, T]]:
        """Each piece of the batch with its result. If the batch fits, it is its own only piece."""
        for piece in self.pieces(batch):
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

    def halve(self, batch: BatchRef, error: Exception) -> bool:
        """Lower the limit, if that can cure the error."""
        rows = count(batch.rows)
        if rows < 2 or not is_out_of_memory(error) or not batch.source.can_split():
            return False
        half = math.ceil(rows / 2) * batch.length
        self.limit = min(half, self.limit or half)
        return True

    def pieces(self, batch: BatchRef) -> Iterator[BatchRef]:
        """Cut the batch to the limit."""
        rows = count(batch.rows)
        if self.limit is None or rows * batch.length <= self.limit or not batch.source.can_split():
            yield batch
            return
        start = 0
        while start < rows:  # The limit may fall meanwhile.
            size = max(self.limit // batch.length, 1)
            yield batch._replace(rows=part(batch.rows, start, start + size))
            start += size
