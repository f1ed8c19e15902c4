"""Cut blocks into batches: which rows make one, in which order, and on which rank."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from torchferry._batch.index import Index, count, part, positions
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block
from torchferry._data.source import BatchRef
from torchferry._strategy import Strategy

_RUN_ROWS = 2**20
_STRIPES_A_RANK = 16
_LARGEST_SHARE = 1.1  # Of an even one. Beyond it, dealing out whole groups leaves ranks idle.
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
    blocks: Iterable[Block], batching: Callable[[Block], Batching], strategy: Strategy
) -> Iterator[BatchRef]:
    """This rank's batches."""
    for block in blocks:
        for rows in own_rows(block, strategy):
            yield from cut_into_batches(block, rows, batching(block))


def deal(group_rows: list[int], strategy: Strategy) -> set[int] | None:
    """The numbers of the groups that this rank gets, or `None` if that is uneven.

    Each group goes to the rank that has the fewest rows so far.
    """
    loads, own = [0] * strategy.world_size, set()
    for number, rows in enumerate(group_rows):
        owner = loads.index(min(loads))
        if owner == strategy.rank:
            own.add(number)
        loads[owner] += rows
    return own if 0 < max(loads) <= _LARGEST_SHARE * sum(loads) / strategy.world_size else None


def own_rows(block: Block, strategy: Strategy, multiple: int | None = None) -> Iterator[Index]:
    """This rank's rows of a block, in runs of bounded length that `multiple` divides.

    Ranks share a block in stripes, so that long rows, or new rows at its end, go to all of them.
    """
    if block.owner not in (None, strategy.rank):
        return
    multiple = multiple or 1
    run_rows = multiple * math.ceil(_RUN_ROWS / multiple)
    for start in range(0, block.rows, run_rows):
        run = slice(start, min(start + run_rows, block.rows))
        if block.owner is not None or strategy.world_size == 1:
            yield run
            continue
        stripe = max(count(run) // (_STRIPES_A_RANK * strategy.world_size), 1)
        owners = np.arange(count(run)) // stripe % strategy.world_size
        if len(own := start + np.flatnonzero(owners == strategy.rank)):
            yield own


def cut_into_batches(block: Block, rows: Index, batching: Batching) -> Iterator[BatchRef]:
    """These rows of a block as batches.

    If the first batches are left out of `rows`, the others stay the same. So a run that is resumed
    gives the bits of an unbroken one.
    """
    size = batching.size()
    if batching.lengths is None:
        for start in range(0, count(rows), size):
            yield BatchRef(block.source, part(rows, start, start + size), block.start)
        return
    width = _WINDOW_ROWS * math.ceil(_WINDOW_BATCHES * size / _WINDOW_ROWS)
    numbers = positions(rows)
    for window in np.split(numbers, np.flatnonzero(np.diff(numbers // width)) + 1):
        for batch, length in _by_length(window, batching.lengths(window), batching):
            yield BatchRef(block.source, batch, block.start, length)


def _by_length(rows: Array, lengths: Array, batching: Batching) -> Iterator[tuple[Index, int]]:
    """The rows of each batch, and the length of its longest."""
    # The longest come first, so that a lack of memory shows at once.
    order = np.argsort(-lengths, kind="stable")
    negated, rows = -lengths[order], rows[order]
    first = 0
    while first < len(rows):
        longest = -int(negated[first])
        similar = np.searchsorted(negated, -longest * batching.shortest_fraction, side="right")
        last = min(first + batching.size(longest), int(similar))
        yield rows[first:last], max(longest, 1)
        first = last
