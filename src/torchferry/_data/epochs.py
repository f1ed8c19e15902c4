"""`Epochs`: a stream as the steps of a training loop."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchferry._batch.index import count
from torchferry._batch.rows import count_rows
from torchferry._data.iterable import check_is_batch, rows_of_batch, warn_if_rows_are_dropped
from torchferry._data.pipeline import InputPipeline, Loaded
from torchferry._data.resume import ResumableIterator
from torchferry._data.source import BatchRef, Chunk, Shard, StreamSource

_PREFETCH = 2


class Batch(NamedTuple):
    """One batch of a step: as read, as prepared, and on the device, with its rows on this rank.

    `total` is the rows of all ranks together, if that is known without asking them.
    """

    chunk: Chunk
    raw: Any
    prepared: Any
    inputs: Any
    rows: int
    total: int | None
    pieces: Sequence["Batch"] = ()  # Its micro-batches, if it has been cut.
    task: BatchRef | None = None  # How to read a micro-batch again.


class Epochs:
    """Shards a stream, loads its batches, and groups them into steps. It can be resumed."""

    def __init__(
        self, source: StreamSource, pipeline: InputPipeline, shard: Shard, accumulate: int = 1
    ) -> None:
        self.source, self.pipeline, self.accumulate = source, pipeline, accumulate
        self.shard, traits = shard, source.traits
        self.place = ResumableIterator(source, shard)
        self.length = source.length(shard)
        # Read early, a batch that draws random numbers would put a checkpoint's generators ahead
        # of its place in the data. An evaluation is never resumed.
        is_safe = traits.is_prefetch_safe or (traits.is_fresh and shard.mode != "lockstep")
        self._depth = _PREFETCH if is_safe and pipeline.prepare is None else 0
        self._batches: Iterator[Batch] | None = None
        self._is_unseen = pipeline.for_model
        if shard.mode != "lockstep":
            warn_if_rows_are_dropped(traits)

    def next_step(self) -> list[Batch]:
        """The batches of the next step, or none at the end of the epoch."""
        if self._batches is None:
            self._batches = self._load(self._chunks())
        batches = list(itertools.islice(self._batches, self.accumulate))
        if not batches:
            self._batches = None
        return batches

    def _load(self, chunks: Iterator[Chunk]) -> Iterator[Batch]:
        return map(self._counted, self.pipeline.stream(chunks, self.source.traits, self._depth))

    def _chunks(self) -> Iterator[Chunk]:
        for chunk in self.place.chunks():
            if self._is_unseen and chunk.rows is None:
                check_is_batch(chunk.data, self.source.traits, self.shard.has_target)
            self._is_unseen = False
            yield chunk

    def _counted(self, loaded: Loaded) -> Batch:
        chunk, share, is_as_read = loaded.chunk, loaded.chunk.share, self.pipeline.prepare is None
        if share is not None and (is_as_read or not share.rows):
            return Batch(*loaded, share.rows, share.total if is_as_read else None)
        rows = None
        if chunk.rows is None or not is_as_read:
            rows = rows_of_batch(loaded.inputs, self.source.traits, self.shard.has_target)
        if rows and chunk.rows is not None and count_rows(loaded.inputs) == count(chunk.rows):
            rows = count(chunk.rows)  # Whatever `prepare` has made of the targets.
        return Batch(*loaded, rows or (1 if chunk.rows is None else count(chunk.rows)), None)

    @property
    def is_at_end(self) -> bool:
        """Whether an open epoch is known to have no more batches."""
        is_known = self.place.is_open and self.source.traits.is_length_exact
        return is_known and self.place.position == self.length

    def rewind(self) -> None:
        """Forget batches that were fetched and never finished."""
        self._batches = None
        self.place.rewind()

    def close(self) -> None:
        """Let the loader's workers go now. Left to the garbage collector, each takes seconds."""
        self._batches = None
        self.place.close()

    def state_dict(self) -> dict[str, Any]:
        return self.place.state_dict() | {"length": self.source.traits.length, "data": self._data}

    @functools.cached_property
    def _data(self) -> str | None:
        found = self.source.fingerprint()
        return None if found is None else found.likely

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        length = self.source.traits.length
        if state["is_open"] and state["length"] != length:
            warnings.warn(
                f"An epoch had {state['length']} batches when this run was saved and now has "
                f"{length}, so the rest of this one will skip or repeat rows.",
                RuntimeWarning,
                stacklevel=2,
            )
        elif state.get("data") not in (None, self._data) and self._data is not None:
            warnings.warn(
                "This run was saved with other data, and goes on from where it was. "
                "To train afresh, give Checkpoint a new folder.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._batches = None
        self.place.load_state_dict(state)
