"""Cut blocks into tasks: which rows make a batch, in which order, and on which rank."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from torchferry._batch.index import Index, count, part, positions
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block
from torchferry._data.source import BatchRef
from torchferry._progress import Progress
from torchferry._strategy import Strategy

_WINDOW_ROWS = 4096
_WINDOW_BATCHES = 16
# A batch ends at a row this much shorter than its first, however much budget is left.
_SHORTEST_FRACTION = 0.75


class Size(Protocol):
    def __call__(self, length: int | None = None) -> int: ...


class Batching(NamedTuple):
    """`size(length)` rows of a length make a batch. Rows are sorted by `lengths`, if given."""

    size: Size
    lengths: Callable[[Index], Array] | None = None
    shortest_fraction: float = _SHORTEST_FRACTION


def plan(
    blocks: Iterable[Block],
    batching: Callable[[Block], Batching],
    strategy: Strategy,
    done_in: Callable[[Block], Array | None] = lambda block: None,
    progress: Progress | None = None,
) -> Iterator[BatchRef]:
    """This rank's tasks, less the rows that an earlier run has done.

    Batches are cut before those rows are dropped, so a resumed run forms the same ones.
    """
    for block in blocks:
        done = done_in(block)
        span = _own_rows(block, strategy, done)
        if progress is not None:
            if len(block.source) == progress.total:
                progress.total = count(span)
            progress.skip(0 if done is None else int(done[span].sum()))
        # Even a block that is done may settle the sizes, or a resumed run would pick others.
        for rows, length in _cut(span, batching(block), done):
            if done is not None and (finished := done[rows]).any():
                if finished.all():
                    continue
                rows = positions(rows)[~finished] if block.source.can_split() else rows
            yield BatchRef(block.source, rows, block.start, length)


def _cut(span: slice, batching: Batching, done: Array | None) -> Iterator[tuple[Index, int]]:
    """The rows of each batch, and the length of its longest."""
    size = batching.size()
    if batching.lengths is None:
        for start in range(0, count(span), size):
            yield part(span, start, start + size), 1
        return
    width = _WINDOW_ROWS * -(-_WINDOW_BATCHES * size // _WINDOW_ROWS)
    for start in range(0, count(span), width):
        window = part(span, start, start + width)
        if done is None or not done[window].all():
            yield from _by_length(positions(window), batching.lengths(window), batching)


def _by_length(rows: Array, lengths: Array, batching: Batching) -> Iterator[tuple[Index, int]]:
    # The longest come first, so that a lack of memory shows at once.
    order = np.argsort(-lengths, kind="stable")
    falling, rows = -lengths[order], rows[order]
    first = 0
    while first < len(rows):
        longest = -int(falling[first])
        similar = np.searchsorted(falling, -longest * batching.shortest_fraction, side="right")
        last = min(first + batching.size(longest), int(similar))
        yield rows[first:last], max(longest, 1)
        first = last


def _own_rows(block: Block, strategy: Strategy, done: Array | None) -> slice:
    """This rank's rows of a block: a run that holds an even part of the elements left to do."""
    whole, rank, ranks = slice(0, len(block.source)), strategy.rank, strategy.world_size
    if ranks == 1 or block.owner is not None:
        return whole if block.owner in (None, rank) else slice(0, 0)
    if (not block.source.varies and done is None) or (done is not None and done.all()):
        return slice(whole.stop * rank // ranks, whole.stop * (rank + 1) // ranks)
    work = np.maximum(block.source.lengths(whole), 1)
    if done is not None:
        work = work * ~done
    # A row goes to the rank whose part holds its middle.
    middles = np.cumsum(work) - work / 2
    bounds = work.sum() * np.array([rank, rank + 1]) / ranks
    return slice(*np.searchsorted(middles, bounds).tolist())
