"""`IterableSource`, the source over any iterable of batches. The other streams build on it."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torchferry._batch.index import count
from torchferry._batch.rows import as_fields, count_rows, guess_fields, is_leaf, rows_in
from torchferry._convert.arrays import is_image
from torchferry._convert.values import NUMBERS
from torchferry._data import generators
from torchferry._data.resume import warn_inexact
from torchferry._data.shard import LaterBatches, in_lockstep, no_one_order, open_together
from torchferry._data.source import Chunk, Fingerprint, Shard, StreamSource, Traits
from torchferry._progress import length_of
from torchferry.tree import _spec


class IterableSource(StreamSource):
    """A loader that can only be read from its start. Ranks each read all, and keep their turn."""

    def __init__(self, loader: Iterable[Any], **traits: Any) -> None:
        self.loader = loader
        is_sequence = isinstance(loader, list | tuple)
        found: dict[str, Any] = {
            "length": length_of(loader),
            "is_length_exact": is_sequence,
            "is_batched": hasattr(loader, "batch_size"),
            "is_shuffled": getattr(loader, "shuffle", None) is True,
            "is_iterator": isinstance(loader, Iterator),
            "is_prefetch_safe": type(loader) in (list, tuple),
            "resumes": "settled" if is_sequence or isinstance(loader, range) else "replay",
        }
        self.traits = Traits(**found | traits)
        self._generators: list[Any] | None = None
        self._later_batches: LaterBatches | None = None

    def chunks(self, shard: Shard, epoch: int | None = None, skip: int = 0) -> Iterator[Chunk]:
        if epoch is not None:
            self._set_epoch(epoch)
        if shard.is_whole:
            return self._without_empty(self._all_chunks(), shard)
        self._later_batches = None
        chunks = self._local_chunks(shard) if self.traits.is_local else self._own_chunks(shard)
        chunks = self._without_empty(chunks, shard)
        if shard.mode == "lockstep":
            chunks = in_lockstep(chunks, lambda chunk: self._count(chunk, shard), shard.strategy)
        # Only in `fit`, `Recipe` and `evaluate` do all ranks come to the end of the stream.
        if self._later_batches is None or not (shard.mode == "lockstep" or shard.has_target):
            return chunks
        return itertools.chain(chunks, self._later_batches.compare(shard.strategy))

    def _without_empty(self, chunks: Iterator[Chunk], shard: Shard) -> Iterator[Chunk]:
        """A piece of a stream may have no rows, and a loss over none is NaN."""
        if not shard.has_target or self.traits.is_batched or self.traits.is_length_exact:
            return chunks
        return (chunk for chunk in chunks if chunk.rows is not None or not _is_empty(chunk.data))

    def _set_epoch(self, epoch: int) -> None:
        for owner in self._epoch_owners():
            if set_epoch := getattr(owner, "set_epoch", None):
                set_epoch(epoch)

    def _epoch_owners(self) -> list[object]:
        return [self.loader, getattr(self.loader, "dataset", None)]

    def _all_chunks(self) -> Iterator[Chunk]:
        return map(Chunk, self.loader)

    def _local_chunks(self, shard: Shard) -> Iterator[Chunk]:
        if shard.mode == "ordered":
            raise no_one_order()
        return self._all_chunks()

    def _own_chunks(self, shard: Shard) -> Iterator[Chunk]:
        chunks, is_alike = open_together(self._all_chunks, self.traits.length, shard.strategy)
        if not is_alike and shard.mode == "ordered":
            raise no_one_order()
        if not is_alike or shard.mode == "ordered":
            return chunks
        self._later_batches = LaterBatches()
        return self._deal(self._later_batches.watch(chunks), shard)

    def _deal(self, chunks: Iterator[Chunk], shard: Shard) -> Iterator[Chunk]:
        return itertools.islice(chunks, shard.strategy.rank, None, shard.strategy.world_size)

    def _count(self, chunk: Chunk, shard: Shard) -> int:
        if chunk.rows is not None:
            return count(chunk.rows)
        return rows_of_batch(chunk.data, self.traits, shard.has_target) or 1

    def length(self, shard: Shard) -> int | None:
        return self.traits.length if shard.is_whole else None

    def fingerprint(self) -> Fingerprint | None:
        return None

    def targets(self) -> Any:
        return None

    def resume_hazards(self, epochs_done: int) -> list[str]:
        return []

    def state_dict(self) -> Any:
        return [generators.get_state(generator) for generator in self._find_generators()]

    def load_state_dict(self, state: Any, /) -> None:
        found = self._find_generators()
        if len(state) != len(found):
            warn_inexact("it is not built like the one that was saved")
            return
        for generator, saved in zip(found, state, strict=True):
            generators.set_state(generator, saved)

    def _find_generators(self) -> list[Any]:
        if self._generators is None:
            self._generators = generators.find_generators(self.loader)
        return self._generators


def _is_empty(batch: Any) -> bool:
    inputs = batch[0] if type(batch) in (tuple, list) and batch else batch
    return count_rows(inputs) == 0


def rows_of_batch(batch: Any, traits: Traits, has_target: bool) -> int | None:
    """The rows of a loader's batch. One for a supervised step is known to be made of fields."""
    is_known = has_target or traits.is_collated
    fields = as_fields(batch, collated=traits.is_collated) if is_known else guess_fields(batch)
    rows = count_rows(fields, has_target)
    if rows and traits.batch_size and rows > traits.batch_size:
        # The targets of all samples may be joined, as for CTC, or have time as their first axis.
        first = count_rows(fields)
        return first if first and first <= traits.batch_size else rows
    return rows


def warn_of_samples(reason: str) -> None:
    warnings.warn(
        f"{reason}, but each item of an iterable is taken for a whole batch. "
        "If they are single rows, pass ferry.Rows(data).",
        stacklevel=4,
    )


def check_is_batch(item: Any, traits: Traits, has_target: bool) -> None:
    """Warn if a stream's first item is plainly one sample: bare text or an image, or one label."""
    if traits.is_batched:
        return
    fields = as_fields(item, collated=False)
    leaves = _spec.split(fields, is_leaf)[0]
    is_bare = any(isinstance(leaf, str | bytes) or is_image(leaf) for leaf in leaves)
    label = fields[1] if has_target and type(fields) is tuple and len(fields) == 2 else None
    if is_bare and all(rows_in(leaf) is None for leaf in leaves):
        warn_of_samples(f"data yielded a {type(item).__name__} that holds no rows")
    elif isinstance(label, NUMBERS) or getattr(label, "shape", None) == ():
        warn_of_samples("data yielded inputs with a single label")


def warn_if_rows_are_dropped(traits: Traits) -> None:
    if traits.drops_last:
        warnings.warn(
            "This loader has drop_last=True, so its last rows are left out of the result. "
            "Turn drop_last off, except for training.",
            stacklevel=4,
        )
