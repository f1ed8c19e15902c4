"""The bases of all streams: `IterableSource` for batches, and `Windows` for runs of rows."""

import functools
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
from torchferry._data.shard import SharedStream, in_lockstep, split_rows
from torchferry._data.source import Chunk, IndexedSource, Reading, Shard, StreamSource, Traits
from torchferry._progress import length_of
from torchferry.tree import _spec


class IterableSource(StreamSource):
    """A loader that can only be read from its start. Every rank reads all, and keeps its part."""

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
            return self._as_steps(self._all_chunks(), shard)
        return self._own_chunks(shard)

    def _set_epoch(self, epoch: int | None) -> None:
        for owner in self._epoch_owners():
            if epoch is not None and (set_epoch := getattr(owner, "set_epoch", None)):
                set_epoch(epoch)

    def _epoch_owners(self) -> list[object]:
        """Return what may have a `set_epoch`. An attribute would be searched for generators."""
        return [self.loader, getattr(self.loader, "dataset", None)]

    def _all_chunks(self) -> Iterator[Chunk]:
        return map(Chunk, self.loader)

    def _own_chunks(self, shard: Shard) -> Iterator[Chunk]:
        """Open this rank's part of the loader."""
        strategy = shard.strategy
        if self.traits.is_local and shard.mode == "ordered":
            raise ValueError(
                "This loader is in dist.local or has a distributed sampler, so the ranks' rows "
                "have no one order. Give every rank all of the data, or drop distributed=True to "
                "let each predict its own."
            )
        if self.traits.is_local:
            return self._as_steps(self._all_chunks(), shard)
        # The ranks shuffle alike if they read from one state. When a run over an endless loader
        # stops, only the last rank has read every batch of its last step.
        states = strategy.all_gather_object(self.state_dict())
        self.load_state_dict(states[-1] if self.traits.is_endless else states[0])
        shared = SharedStream(self._all_chunks, strategy)
        if shard.mode == "ordered":
            own: Iterator[Chunk] = shared.chunks
        elif self.traits.reads_lazily:
            own = split_rows(shared.chunks, strategy, fill=False)
        else:
            own = itertools.islice(shared.chunks, strategy.rank, None, strategy.world_size)
        own = self._as_steps(own, shard)
        # Only in `fit`, `Recipe` and `evaluate` do all ranks come to the end of the stream.
        return shared.check_after(own) if shard.mode == "lockstep" or shard.has_target else own

    def _as_steps(self, chunks: Iterator[Chunk], shard: Shard) -> Iterator[Chunk]:
        """Drop items with no rows, over which a loss is NaN, and keep training ranks in step."""

        def count_of(chunk: Chunk) -> int:
            if chunk.rows is not None:
                return count(chunk.rows)
            return rows_of_batch(chunk.data, self.traits, shard.has_target) or 1

        if shard.has_target and not (self.traits.is_batched or self.traits.is_length_exact):
            chunks = itertools.filterfalse(_is_empty, chunks)
        if shard.mode == "lockstep" and not shard.is_whole:
            chunks = in_lockstep(chunks, count_of, shard.strategy)
        return chunks

    def length(self, shard: Shard) -> int | None:
        return self.traits.length if shard.is_whole else None

    @functools.cached_property
    def _generators(self) -> Generators:
        return Generators(self.loader)

    def state_dict(self) -> Any:
        return self._generators.states()

    def load_state_dict(self, state: Any, /) -> None:
        self._generators.restore(state)


def has_distributed_sampler(loader: object) -> bool:
    """Whether a loader's sampler or batch sampler has `num_replicas`, and so divides the rows."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    return any(hasattr(sampler, "num_replicas") for sampler in (*samplers, batch_sampler))


def _is_empty(chunk: Chunk) -> bool:
    batch = chunk.data
    inputs = batch[0] if type(batch) in (tuple, list) and batch else batch
    return chunk.rows is None and count_rows(inputs) == 0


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
