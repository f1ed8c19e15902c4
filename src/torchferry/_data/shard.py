"""What sources need in order to divide their rows among the ranks."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchferry import rng
from torchferry._batch.digest import digest
from torchferry._data.source import Chunk, Fingerprint, Share
from torchferry._strategy import Strategy
from torchferry._strategy.ddp import common_seed


def differs_by_rank(fingerprint: Fingerprint | None, strategy: Strategy) -> bool:
    found = [each for each in strategy.all_gather_object(fingerprint) if each is not None]
    if len({each.sure for each in found}) > 1:
        return True
    if len({each.likely for each in found}) > 1:
        warnings.warn(
            "The ranks' datasets have one length but hold different values. They are taken to be "
            "the same data, and shared out. If you split it by hand, give each rank the whole.",
            UserWarning,
            stacklevel=2,
        )
    return False


def check_same_rows(fingerprint: Callable[[], Fingerprint | None], strategy: Strategy) -> None:
    if strategy.world_size > 1 and differs_by_rank(fingerprint(), strategy):
        raise ValueError(
            "The ranks were given different data. Give each the whole of it, and seed whatever "
            "makes or splits it: torchferry shares out the rows itself."
        )


def open_together(
    loader: Iterable[Any], length: int | None, strategy: Strategy
) -> tuple[Iterator[Chunk], bool]:
    """Open a stream with one random state on all ranks, and say whether it then begins alike."""
    chunks = _with_own_randomness(loader, common_seed(strategy))
    head = list(itertools.islice(chunks, 1))
    beginnings = strategy.all_gather_object((digest([chunk.data for chunk in head]), length))
    return itertools.chain(head, chunks), len(set(beginnings)) == 1


def _with_own_randomness(loader: Iterable[Any], seed: int) -> Iterator[Chunk]:
    with rng.fork():
        rng.seed(seed)
        chunks, state = map(Chunk, loader), rng.state()
    while True:
        with rng.fork():
            rng.restore(state)
            chunk, state = next(chunks, None), rng.state()
        if chunk is None:
            return
        yield chunk


def in_lockstep(
    chunks: Iterator[Chunk], count: Callable[[Chunk], int], strategy: Strategy
) -> Iterator[Chunk]:
    """Equally many chunks on all ranks. One that has run out repeats its last, with no rows."""
    spare = None
    for number in itertools.count():
        chunk = next(chunks, None)
        rows = 0 if chunk is None else count(chunk)
        total, idle = strategy.all_reduce([rows, chunk is None])
        if not total:
            return
        spare = chunk or spare
        if idle and not number:  # A rank with no batch at all borrows one.
            lent = strategy.all_gather_object(chunk and Chunk(chunk.read()))
            spare = spare or next(filter(None, lent))
        assert spare is not None
        yield spare._replace(share=Share(rows, int(total)))
