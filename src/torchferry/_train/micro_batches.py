"""`MicroBatch`, what one forward pass runs on."""

from dataclasses import dataclass
from typing import Any

from torchferry._batch.index import count
from torchferry._batch.rows import count_rows
from torchferry._data.iterable import rows_of_batch
from torchferry._data.pipeline import Loaded
from torchferry._data.source import BatchRef, Chunk, Traits


@dataclass(slots=True)
class MicroBatch:
    """The rows of one forward pass on this rank: a whole batch, or a part of one."""

    chunk: Chunk
    raw: Any  # As read,
    prepared: Any  # after `prepare`,
    inputs: Any  # and on the device.
    rows: int  # 0 for a batch that only keeps this rank in step with the others.
    total_rows: int | None = None  # Of all ranks, if that is known without asking them.
    ref: BatchRef | None = None  # How to read a part again.
    weight: Any = 0.0  # The denominator of its mean loss: a number, or a tensor on the device.
    share: float = 1.0  # What that loss is multiplied by before the backward pass.
    is_time_first: bool = False  # Whether its rows are on axis 1.


def count_loaded(loaded: Loaded, traits: Traits, has_target: bool, is_as_read: bool) -> MicroBatch:
    """Return a loaded batch with its rows counted. `is_as_read` says that no `prepare` ran."""
    chunk = loaded.chunk
    if chunk.share is not None and (is_as_read or not chunk.share.rows):
        return MicroBatch(*loaded, chunk.share.rows, chunk.share.total if is_as_read else None)
    if chunk.rows is None:
        return MicroBatch(*loaded, rows_of_batch(loaded.inputs, traits, has_target) or 1)
    rows = count(chunk.rows)
    if not is_as_read and count_rows(loaded.inputs) != rows:
        rows = rows_of_batch(loaded.inputs, traits, has_target) or rows
    return MicroBatch(*loaded, rows)
