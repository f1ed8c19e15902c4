"""The bases of all streams: `IterableSource` for batches, and `Windows` for runs of rows."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from torchferry._batch.encoding import Encoding
from torchferry._batch.index import count
from torchferry._batch.rows import as_fields, count_rows, is_leaf, rows_in, size_of_batch
from torchferry._convert.arrays import is_image
from torchferry._convert.values import NUMBERS
from torchferry._data.generators import Generators
from torchferry._data.resume import refuse_inexact
from torchferry._data.shard import SharedStream, in_lockstep
from torchferry._data.source import Chunk, IndexedSource, Reading, Shard, StreamSource, Traits
from torchferry._progress import length_of
from torchferry._strategy import Strategy
from torchferry.tree import _spec


class IterableSource(StreamSource):
    """A loader that can only be read from its start. Every rank reads all, and keeps its turn."""

    _generators: Generators | None = None
    _shared: SharedStream | None = None  # The open epoch, if all ranks read it.

    def __init__(self, loader: Iterable[Any], **traits: Any) -> None:
        self.loader = loader
        is_sequence = isinstance(loader, list | tuple)
        defaults: dict[str, Any] = {
            "length": length_of(loader),
            "is_length_exact": is_sequence,
            "is_batched": hasattr(loader, "batch_size"),
            "is_shuffled": getattr(loader, "shuffle", None) is True,
            "is_local": has_distributed_sampler(loader),
            "is_iterator": isinstance(loader, Iterator),
            "is_prefetch_safe": type(loader) in (list, tuple),
            "resumes": "settled" if is_sequence or isinstance(loader, range) else "replay",
        }
        self.traits = Traits(**defaults | traits)

    def chunks(self, shard: Shard, epoch: int | None = None, skip: int = 0) -> Iterator[Chunk]:
        self._set_epoch(epoch)
        if shard.is_whole:
            return self._without_empty(self._all_chunks(), shard)
        chunks = self._local_chunks(shard) if self.traits.is_local else self._own_chunks(shard)
        chunks = self._without_empty(chunks, shard)
        if shard.mode == "lockstep":
            chunks = in_lockstep(chunks, lambda chunk: self._count(chunk, shard), shard.strategy)
        shared = self._shared
        self._shared = None
        # Only in `fit`, `Recipe` and `evaluate` do all ranks come to the end of the stream.
        if shared is not None and (shard.mode == "lockstep" or shard.has_target):
            return _checked_at_end(chunks, shared)
        return chunks

    def _set_epoch(self, epoch: int | None) -> None:
        for owner in self._epoch_owners():
            if epoch is not None and (set_epoch := getattr(owner, "set_epoch", None)):
                set_epoch(epoch)

    def _epoch_owners(self) -> list[object]:
        """Return the objects that may have a `set_epoch`."""
        return [self.loader, getattr(self.loader, "dataset", None)]

    def _all_chunks(self) -> Iterator[Chunk]:
        return map(Chunk, self.loader)

    def _local_chunks(self, shard: Shard) -> Iterator[Chunk]:
        """Open a loader that holds only this rank's rows."""
        if shard.mode == "ordered":
            raise ValueError(
                "This loader is in dist.local or has a distributed sampler, so the ranks' rows "
                "have no one order. Give every rank all of the data, or drop distributed=True to "
                "let each predict its own."
            )
        return self._all_chunks()

    def _own_chunks(self, shard: Shard) -> Iterator[Chunk]:
        """Open this rank's part of a loader that every rank holds."""
        self.load_state_dict(self._common_state(shard.strategy))
        self._shared = SharedStream(self._all_chunks, shard.strategy)
        chunks = self._shared.chunks
        return chunks if shard.mode == "ordered" else self._divide(chunks, shard.strategy)

    def _common_state(self, strategy: Strategy) -> Any:
        """Return the state from which all ranks read, so that they shuffle alike."""
        return strategy.on_rank_zero(self.state_dict)

    def _divide(self, chunks: Iterator[Chunk], strategy: Strategy) -> Iterator[Chunk]:
        return itertools.islice(chunks, strategy.rank, None, strategy.world_size)

    def _without_empty(self, chunks: Iterator[Chunk], shard: Shard) -> Iterator[Chunk]:
        """Drop the items of a stream that have no rows, since a loss over none is NaN."""
        if not shard.has_target or self.traits.is_batched or self.traits.is_length_exact:
            return chunks
        return (chunk for chunk in chunks if chunk.rows is not None or not _is_empty(chunk.data))

    def _count(self, chunk: Chunk, shard: Shard) -> int:
        if chunk.rows is not None:
            return count(chunk.rows)
        return rows_of_batch(chunk.data, self.traits, shard.has_target) or 1

    def length(self, shard: Shard) -> int | None:
        return self.traits.length if shard.is_whole else None

    def state_dict(self) -> Any:
        return self._found_generators().states()

    def load_state_dict(self, state: Any, /) -> None:
        if not self._found_generators().restore(state):
            refuse_inexact("it is not built like the one that was saved")

    def _found_generators(self) -> Generators:
        if self._generators is None:
            self._generators = Generators(self.loader)
        return self._generators


def has_distributed_sampler(loader: object) -> bool:
    """Whether a loader's sampler or batch sampler has `num_replicas`, and so divides the rows."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    return any(hasattr(sampler, "num_replicas") for sampler in (*samplers, batch_sampler))


def _checked_at_end(chunks: Iterator[Chunk], shared: SharedStream) -> Iterator[Chunk]:
    yield from chunks
    shared.check()


def _is_empty(batch: Any) -> bool:
    inputs = batch[0] if type(batch) in (tuple, list) and batch else batch
    return count_rows(inputs) == 0


def rows_of_batch(batch: Any, traits: Traits, has_target: bool) -> int | None:
    """Count the rows of a loader's batch."""
    if has_target or traits.is_collated:
        batch = as_fields(batch, collated=traits.is_collated)
    rows = size_of_batch(batch, has_target)
    if rows and traits.batch_size and rows > traits.batch_size:
        # The targets of all samples may be joined, as for CTC, or have time as their first axis.
        first = count_rows(batch)
        return first if first and first <= traits.batch_size else rows
    return rows


def not_batches(reason: str) -> TypeError:
    return TypeError(
        f"{reason}, but each item of an iterable is taken for a whole batch. If they are single "
        "rows, pass ferry.Rows(data). If they are batches, pass DataLoader(data, batch_size=None)."
    )


def check_is_batch(item: Any, traits: Traits, has_target: bool) -> None:
    """Raise if a stream's first item is plainly one sample: bare text or an image, or one label."""
    if traits.is_batched:
        return
    fields = as_fields(item, collated=False)
    leaves = _spec.split(fields, is_leaf)[0]
    is_bare = any(isinstance(leaf, str | bytes) or is_image(leaf) for leaf in leaves)
    label = fields[1] if has_target and type(fields) is tuple and len(fields) == 2 else None
    if is_bare and all(rows_in(leaf) is None for leaf in leaves):
        raise not_batches(f"data yielded a {type(item).__name__} that holds no rows")
    if isinstance(label, NUMBERS) or getattr(label, "shape", None) == ():
        raise not_batches("data yielded inputs with a single label")


def check_keeps_all_rows(traits: Traits) -> None:
    if traits.drops_last:
        raise ValueError(
            "This loader has drop_last=True, so its last rows would be left out of the result. "
            "Turn drop_last off, except for training."
        )


class Windows(IterableSource):
    """A stream whose chunks are windows: indexed sources over the next few rows."""

    def __init__(self, loader: Iterable[Any], reading: Reading, **traits: Any) -> None:
        super().__init__(loader, length=None, is_batched=False, is_fresh=True, **traits)
        self.reading = reading

    def windows(
        self, multiple: int | None, random: np.random.RandomState | None = None
    ) -> Iterator[IndexedSource]:
        """All rows, once. Each window but the last holds a multiple of `multiple` rows.

        With `random` the caller shuffles each window, so they should be large and in a drawn order.
        """
        raise NotImplementedError

    def encoding(self) -> Encoding:
        """Return the column names and categories that every window shares."""
        return {}

    def _all_chunks(self) -> Iterator[Chunk]:
        windows = self.windows(self.reading.batch_size)
        return (Chunk(window, slice(0, len(window))) for window in windows)
