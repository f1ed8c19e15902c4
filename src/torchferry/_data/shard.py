"""Dividing data among the ranks, and the check that they all hold the same.

The rule: every rank holds the same data, unless its loader is in `dist.local` or has a distributed
sampler. Dividing different data would leave rows out, so the ranks first compare a sample of it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torchferry import rng
from torchferry._batch.digest import digest, field_digests, sampled_rows
from torchferry._batch.index import count, part, positions
from torchferry._data.generators import fixed_seed
from torchferry._data.source import Chunk, IndexedSource, Share
from torchferry._strategy import Strategy
from torchferry._strategy.ddp import common_seed

Sample = dict[str, list[str | None]]
"""For each field of a few rows, the digests of its values."""

_FINGERPRINT = "fingerprint"
_RELOADS = 4  # A random flip, say, often gives the same item twice.
_FIRST_BATCHES = 16


def check_same(value: object, what: str, strategy: Strategy) -> None:
    """Raise on every rank unless all ranks pass equal values."""
    if any(other != value for other in strategy.all_gather_object(value)):
        raise ValueError(
            f"The ranks hold different data: their {what} differ, so dividing it would leave rows "
            "out. Give every rank all of the data, and the same seed for whatever makes, splits, "
            "shuffles or augments it. If each rank holds only its own rows, pass "
            "ferry.dist.local(loader) to fit, evaluate or Recipe, or drop distributed=True from "
            "predict. ferry.Batches makes a loader of columns, Rows or a Dataset."
        )


def check_same_rows(source: IndexedSource, strategy: Strategy) -> None:
    """Raise unless this source has the same length and the same sample of rows on every rank."""
    if strategy.world_size == 1:
        return
    check_same(len(source), "numbers of rows", strategy)
    rows = [slice(row, row + 1) for row in sampled_rows(len(source)).tolist()]
    check_same_sample(lambda: load_sample(source, source.take, rows, source.fingerprint), strategy)


def load_sample(
    owner: object, load: Callable[[Any], Any], keys: Iterable[Any], fingerprint: Callable[[], Any]
) -> Sample:
    """Load a few rows with the global generators and `owner`'s seeded, and digest their fields."""
    sample: Sample = defaultdict(list)
    with fixed_seed(owner):
        for key in keys:
            with suppress(Exception):  # The row will fail again in its turn, with its own error.
                for path, value in field_digests(load(key)).items():
                    sample[path].append(value)
        return {**sample, _FINGERPRINT: [fingerprint()]}


def check_same_sample(load: Callable[[], Sample], strategy: Strategy) -> None:
    """Raise if a field of the sample differs between ranks, unless it also differs between loads.

    Such a field has random numbers that no seed reaches. Only then, or if no row could be loaded,
    does the fingerprint count, since it also changes with a dataset's caches.
    """
    first = load()
    samples = strategy.all_gather_object(first)
    fields = {field for sample in samples for field in sample}
    differing = {f for f in fields if any(sample.get(f) != first.get(f) for sample in samples)}
    if fields != {_FINGERPRINT} and differing <= {_FINGERPRINT}:
        return
    for _ in range(_RELOADS):
        if not differing:
            return
        again = load()
        varying = {field for field in differing if again.get(field) != first.get(field)}
        differing = differing.difference(*strategy.all_gather_object(varying))
    check_same({field: first.get(field) for field in differing}, "rows", strategy)


class SharedStream:
    """One epoch of a stream that every rank reads in full, from the same global random state.

    The first batch is compared at once. Later ones are noted for the end, since the ranks reach
    them at different times.
    """

    def __init__(self, open_chunks: Callable[[], Iterator[Chunk]], strategy: Strategy) -> None:
        self._strategy = strategy
        self._count = 0
        self._digests: list[object] = []
        rest = self._read(open_chunks, common_seed(strategy))
        first = list(itertools.islice(rest, 1))
        self._check()
        self.chunks = itertools.chain(first, rest)

    def check_after(self, own: Iterator[Chunk]) -> Iterator[Chunk]:
        """Yield this rank's part of the stream, and then compare all that has been read."""
        yield from own
        self._check()

    def _check(self) -> None:
        """Raise unless the ranks have read the same batches so far."""
        check_same((self._count, self._digests), "batches", self._strategy)

    def _read(self, open_chunks: Callable[[], Iterator[Chunk]], seed: int) -> Iterator[Chunk]:
        with rng.fork():
            rng.seed(seed)
            chunks = open_chunks()
            state = rng.state()
        while True:
            with rng.fork():
                rng.restore(state)
                chunk = next(chunks, None)
                state = rng.state()
            if chunk is None:
                return
            self._note(chunk)
            yield chunk

    def _note(self, chunk: Chunk) -> None:
        self._count += 1
        # Hashing every batch on every rank would hold up the device.
        if self._count > _FIRST_BATCHES and self._count.bit_count() > 1:
            return
        if chunk.rows is None:
            self._digests.append(field_digests(chunk.data))
        else:
            self._digests.append(digest([chunk.data.fingerprint(), positions(chunk.rows)]))


def split_rows(chunks: Iterator[Chunk], strategy: Strategy, *, fill: bool) -> Iterator[Chunk]:
    """Yield this rank's rows of each chunk. With `fill`, one that gets none runs a filler batch."""
    for chunk in chunks:
        assert chunk.rows is not None
        total = count(chunk.rows)
        each, extra = divmod(total, strategy.world_size)
        start = strategy.rank * each + min(strategy.rank, extra)
        rows = each + (strategy.rank < extra)
        if rows:
            yield Chunk(chunk.data, part(chunk.rows, start, start + rows), Share(rows, total))
        elif fill:
            yield chunk._replace(share=Share(0, total))


def in_lockstep(
    chunks: Iterator[Chunk], count_rows: Callable[[Chunk], int], strategy: Strategy
) -> Iterator[Chunk]:
    """Yield equally many chunks on all ranks. One that has run out repeats its last as a filler."""
    last = None
    for number in itertools.count():
        chunk = next(chunks, None)
        rows = 0 if chunk is None else count_rows(chunk)
        total, idle_ranks = strategy.all_reduce([rows, chunk is None])
        if not total:
            return
        last = chunk or last
        if idle_ranks and number == 0:  # A rank with no batch at all borrows one.
            offered = strategy.all_gather_object(chunk and Chunk(chunk.read()))
            last = last or next(filter(None, offered))
        assert last is not None
        yield last._replace(share=Share(rows, int(total)))
