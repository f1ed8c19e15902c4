"""What sources need in order to divide their rows among the ranks."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torchferry import rng
from torchferry._batch.digest import digest
from torchferry._batch.index import positions
from torchferry._convert.arrays import is_image
from torchferry._convert.values import is_values
from torchferry._data.generators import find_generators, get_state, preserving_generators, set_state
from torchferry._data.source import Chunk, Fingerprint, IndexedSource, Share
from torchferry._strategy import Strategy
from torchferry._strategy.ddp import common_seed
from torchferry.tree import _spec
from torchferry.tree._walk import apply

_compared: set[int] = set()


def differs_by_rank(fingerprint: Fingerprint | None, strategy: Strategy) -> bool:
    found = [each for each in strategy.all_gather_object(fingerprint) if each is not None]
    if len({each.sure for each in found}) > 1:
        return True
    if len({each.likely for each in found}) > 1:
        warn_may_be_split(
            "The ranks' datasets have one length but hold different values. They are taken to be "
            "the same data, and shared out."
        )
    return False


def check_same_rows(source: IndexedSource, strategy: Strategy) -> None:
    if strategy.world_size == 1:
        return
    if differs_by_rank(source.fingerprint(), strategy):
        raise ValueError(
            "The ranks were given different data. Give each the whole of it, and seed whatever "
            "makes or splits it: torchferry shares out the rows itself."
        )
    dataset = source.opaque_dataset()
    if dataset is not None:
        compare_items(dataset, lambda rows: [leaf_digests(dataset[row]) for row in rows], strategy)


def warn_may_be_split(finding: str) -> None:
    warnings.warn(
        f"{finding} If each rank holds only its own rows, say so with ferry.dist.local(loader).",
        stacklevel=3,
    )


def no_one_order() -> ValueError:
    return ValueError(
        "The ranks' streams differ: they were given different data, so their rows have no one "
        "order. Give every rank the whole of it, "
        "or drop distributed=True to let each predict its own."
    )


def compare_items(
    dataset: object, load: Callable[[list[int]], Iterable[list[str]]], strategy: Strategy
) -> None:
    """Warn if the ranks get other items from a Dataset, given the same random state.

    `load` gives the digests of the items with these numbers. Each Dataset is asked only once.
    """
    if id(dataset) in _compared:
        return
    own, digests = find_generators(dataset), []
    start, states = strategy.broadcast(lambda: (rng.state(), [get_state(each) for each in own]))
    for _ in range(2):
        # An item that fails will do so again in its turn, on one rank and with its own error.
        with rng.fork(), preserving_generators(dataset), suppress(Exception):
            rng.restore(start)
            for generator, state in zip(own, states, strict=True):
                set_state(generator, state)
            items = load([0, len(dataset) - 1])  # type: ignore[arg-type]
            digests.append([leaf for item in items for leaf in item])
    # Of an item with an unseeded augmentation, the label can still be compared.
    steady = [a if a == b else None for a, b in zip(*digests, strict=False)] if digests[1:] else []
    leaves = zip(*strategy.all_gather_object(steady), strict=False)
    with suppress(TypeError):  # A list cannot be weakly referred to, and costs nothing to ask.
        weakref.finalize(dataset, _compared.discard, id(dataset))
        _compared.add(id(dataset))
    if any(None not in leaf and len(set(leaf)) > 1 for leaf in leaves):
        warn_may_be_split(
            "The ranks' datasets have one length but give different items. They are taken to be "
            "the same data, and shared out."
        )


def leaf_digests(item: Any) -> list[str]:
    return [deep_digest(leaf) for leaf in _spec.split(item, is_values)[0]]


def deep_digest(batch: Any) -> str:
    """`digest`, which also looks at the attributes of objects that the library does not know."""

    def opened(leaf: Any) -> Any:
        is_known = hasattr(leaf, "shape") or callable(leaf) or is_image(leaf)
        return leaf if is_known else getattr(leaf, "__dict__", leaf)

    try:
        return digest(apply(opened, apply(opened, batch, is_values), is_values))
    except ValueError:  # Its attributes refer back to it.
        return digest(batch)


def _digest_of(chunk: Chunk) -> str:
    if chunk.rows is None:
        return deep_digest(chunk.data)
    return digest([chunk.data.fingerprint(), positions(chunk.rows)])


def open_together(
    open_chunks: Callable[[], Iterator[Chunk]], length: int | None, strategy: Strategy
) -> tuple[Iterator[Chunk], bool]:
    """Open a stream with one random state on all ranks, and say whether it then begins alike."""
    chunks = _with_own_randomness(open_chunks, common_seed(strategy))
    head = list(itertools.islice(chunks, 1))
    beginnings = strategy.all_gather_object((*map(_digest_of, head), length))
    return itertools.chain(head, chunks), len(set(beginnings)) == 1


def _with_own_randomness(open_chunks: Callable[[], Iterator[Chunk]], seed: int) -> Iterator[Chunk]:
    with rng.fork():
        rng.seed(seed)
        chunks, state = open_chunks(), rng.state()
    while True:
        with rng.fork():
            rng.restore(state)
            chunk, state = next(chunks, None), rng.state()
        if chunk is None:
            return
        yield chunk


class LaterBatches:
    """Digests of batches 2, 4, 8 and so on of streams that began alike, to compare at the end."""

    def __init__(self) -> None:
        self._digests: list[str] = []
        self._count = 0

    def watch(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            self._count += 1
            if self._count > 1 and self._count.bit_count() == 1:
                self._digests.append(_digest_of(chunk))
            yield chunk

    def compare(self, strategy: Strategy) -> Iterator[Chunk]:
        """It yields nothing, so that it can be chained to the stream."""
        if len(set(strategy.all_gather_object((self._count, *self._digests)))) > 1:
            warn_may_be_split(
                "The ranks' streams began alike and were shared out, but differed later, so rows "
                "have been left out."
            )
        yield from ()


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
