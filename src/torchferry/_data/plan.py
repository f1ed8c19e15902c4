"""Cut a block into batches: which rows, in which order, and for which rank."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from torchferry._batch.index import Index, count, part, positions
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block, LoaderBatch, can_split
from torchferry._model.sizing import Sizer
from torchferry._strategy.group import rank, world_size

_WINDOW_ROWS = 4096
_WINDOW_BATCHES = 16
# A batch ends at a row this much shorter than its first, however much budget is left.
_SHORTEST_FRACTION = 0.75

Lengths = Callable[[Index], Array]


class Job(NamedTuple):
    """One batch: rows of a block, and the length that they are padded to."""

    block: Block
    rows: Index
    length: int = 1

    @property
    def elements(self) -> int:
        return count(self.rows) * self.length


def jobs(
    block: Block, span: slice, sizer: Sizer, lengths: Lengths | None, done: Array | None
) -> Iterator[Job]:
    """The batches of a span of rows, sorted by any `lengths`, less the rows that are `done`.

    Batches are cut before done rows are dropped, so a resumed run forms the same ones.
    """
    cut = _sorted(block, span, sizer, lengths, done) if lengths else _in_order(block, span, sizer())
    for job in cut:
        if done is None or not (finished := done[job.rows]).any():
            yield job
        elif not finished.all():
            left = positions(job.rows)[~finished] if can_split(block.source) else job.rows
            yield job._replace(rows=left)


def _in_order(block: Block, span: slice, size: int) -> Iterator[Job]:
    for start in range(span.start, span.stop, size):
        yield Job(block, slice(start, min(start + size, span.stop)))


def _sorted(
    block: Block, span: slice, sizer: Sizer, measure: Lengths, done: Array | None
) -> Iterator[Job]:
    width = _WINDOW_ROWS * -(-_WINDOW_BATCHES * sizer() // _WINDOW_ROWS)
    for start in range(0, count(span), width):
        window = part(span, start, start + width)
        if done is not None and done[window].all():
            continue
        lengths = measure(window)
        # The longest come first, so that a lack of memory shows at once.
        order = np.argsort(-lengths, kind="stable")
        falling, rows = -lengths[order], positions(window)[order]
        first = 0
        while first < len(rows):
            longest = -int(falling[first])
            similar = np.searchsorted(falling, -longest * _SHORTEST_FRACTION, side="right")
            last = min(first + sizer(longest), int(similar))
            yield Job(block, rows[first:last], max(longest, 1))
            first = last


def share(block: Block, number: int, done: Array | None) -> slice:
    """This rank's rows of a block: a run that holds an even part of the elements left to do."""
    whole = slice(0, block.source.rows)
    if block.is_mine or isinstance(block.source, LoaderBatch):
        return whole if block.is_mine or number % world_size() == rank() else slice(0, 0)
    if not block.source.varies and done is None:
        cuts = [whole.stop * turn // world_size() for turn in (rank(), rank() + 1)]
        return slice(*cuts)
    work = np.maximum(block.source.lengths(whole), 1)
    if done is not None:
        work = work * ~done
    # A row goes to the rank whose part holds its middle.
    middles = np.cumsum(work) - work / 2
    bounds = work.sum() * np.array([rank(), rank() + 1]) / world_size()
    return slice(*np.searchsorted(middles, bounds).tolist())
