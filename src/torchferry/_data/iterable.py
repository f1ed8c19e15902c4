"""`IterableSource`, the source over any iterable of batches. The other streams build on it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torchferry._batch.index import count
from torchferry._batch.rows import as_fields, count_rows, guess_fields
from torchferry._data import generators
from torchferry._data.resume import warn_inexact
from torchferry._data.shard import in_lockstep, open_together
from torchferry._data.source import Chunk, Fingerprint, Shard, StreamSource, Traits
from torchferry._progress import length_of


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

    def chunks(self, shard: Shard, epoch: int | None = None, skip: int = 0) -> Iterator[Chunk]:
        if epoch is not None:
            self._set_epoch(epoch)
        if shard.is_whole:
            return self._all_chunks()
        chunks = self._own_chunks(shard)
        if shard.mode != "lockstep":
            return chunks
        return in_lockstep(chunks, lambda chunk: self._count(chunk, shard), shard.strategy)

    def _set_epoch(self, epoch: int) -> None:
        for owner in self._epoch_owners():
            if set_epoch := getattr(owner, "set_epoch", None):
                set_epoch(epoch)

    def _epoch_owners(self) -> list[object]:
        return [self.loader, getattr(self.loader, "dataset", None)]

    def _all_chunks(self) -> Iterator[Chunk]:
        return map(Chunk, self.loader)

    def _own_chunks(self, shard: Shard) -> Iterator[Chunk]:
        strategy = shard.strategy
        chunks, is_alike = open_together(self.loader, self.traits.length, strategy)
        if shard.mode == "ordered" and not is_alike:
            raise ValueError(
                "The ranks' streams differ, so their rows have no one order. Give every rank the "
                "whole stream, or drop distributed=True to let each predict its own."
            )
        if shard.mode == "ordered" or not is_alike:
            return chunks
        return itertools.islice(chunks, strategy.rank, None, strategy.world_size)

    def _count(self, chunk: Chunk, shard: Shard) -> int:
        if chunk.rows is not None:
            return count(chunk.rows)
        return rows_of_batch(chunk.data, self.traits, shard.has_target) or 1

    def length(self, shard: Shard) -> int | None:
        return self.traits.length if shard.is_whole else None

    def fingerprint(self) -> Fingerprint | None:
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


def rows_of_batch(batch: Any, traits: Traits, has_target: bool) -> int | None:
    """The rows of a loader's batch. One for a supervised step is known to be made of fields."""
    is_known = has_target or traits.is_collated
    fields = as_fields(batch, collated=traits.is_collated) if is_known else guess_fields(batch)
    return count_rows(fields, has_target)
