"""`Epochs`: a stream of batches as the steps of a loop."""

import functools
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from torchferry._base.options import optional_integer
from torchferry._batch.index import count
from torchferry._batch.rows import count_rows
from torchferry._data.iterable import check_is_batch, check_keeps_all_rows, rows_of_batch
from torchferry._data.pipeline import InputPipeline, Loaded
from torchferry._data.resume import ResumableIterator
from torchferry._data.source import BatchRef, Chunk, Shard, Stateful, StreamSource, Traits
from torchferry.tree import leaves

_PREFETCH = 2
_READ_AHEAD_SECONDS = 0.0005


class Limits(NamedTuple):
    """The totals at which a run ends, whichever comes first."""

    epochs: float = math.inf
    steps: float = math.inf

    @classmethod
    def parse(cls, epochs: int | None, steps: int | None) -> "Limits":
        if epochs is None and steps is None:
            raise ValueError("Say how long to train: give epochs=, steps= or both.")
        epochs = optional_integer("epochs", epochs, least=0)
        steps = optional_integer("steps", steps, least=0)
        return cls(math.inf if epochs is None else epochs, math.inf if steps is None else steps)

    def are_reached(self, state: Any) -> bool:
        return bool(state.steps_done >= self.steps or state.epoch >= self.epochs)


@dataclass(slots=True)
class MicroBatch:
    """The rows of one forward pass on this rank: a whole batch, or a part of one."""

    chunk: Chunk
    raw: Any  # As read,
    prepared: Any  # after `prepare`,
    inputs: Any  # and on the device.
    rows: int  # 0 for a batch that only keeps this rank in step with the others.
    total_rows: int | None = None  # Of all ranks, if that is known without asking them.
    ref: BatchRef | None = None  # How to read a part again.
    weight: Any = 0.0  # The denominator of its mean loss: a number, or a tensor on the device.
    share: float = 1.0  # What that loss is multiplied by before the backward pass.
    is_time_first: bool = False  # Whether its rows are on axis 1.


def load_rows(pipeline: InputPipeline, ref: BatchRef, traits: Traits = Traits()) -> MicroBatch:  # noqa: B008
    """Read these rows, prepare them, and put them on the device."""
    loaded = pipeline.stages(ref)
    if not ref.source.can_split():  # Its rows are counted as a whole batch's are.
        loaded = loaded._replace(chunk=Chunk(loaded.raw))
    micro_batch = _counted(loaded, traits, has_target=True, is_as_read=pipeline.prepare is None)
    micro_batch.ref = ref
    return micro_batch


def _counted(loaded: Loaded, traits: Traits, has_target: bool, is_as_read: bool) -> MicroBatch:
    """Return a loaded batch with its rows counted. `is_as_read` says that no `prepare` ran."""
    chunk = loaded.chunk
    if chunk.share is not None and (is_as_read or not chunk.share.rows):
        return MicroBatch(*loaded, chunk.share.rows, chunk.share.total if is_as_read else None)
    if chunk.rows is None:
        return MicroBatch(*loaded, rows_of_batch(loaded.inputs, traits, has_target) or 1)
    rows = count(chunk.rows)
    if not is_as_read and count_rows(loaded.inputs) != rows:
        rows = rows_of_batch(loaded.inputs, traits, has_target) or rows
    return MicroBatch(*loaded, rows)


class Splits(Stateful, Protocol):
    def split(self, chunk: Chunk) -> list[MicroBatch]: ...


class Epochs:
    """Shards a stream, loads its batches, and groups them into steps. It can be resumed.

    A batch is a list of micro-batches: those that `splitter` chooses, or else the whole as one.
    `is_data_fixed` says that no callback writes into the data during an epoch.
    """

    def __init__(
        self,
        source: StreamSource,
        pipeline: InputPipeline,
        shard: Shard,
        accumulate: int = 1,
        splitter: Splits | None = None,
        is_data_fixed: bool = False,
    ) -> None:
        self.pipeline = pipeline
        self.shard = shard
        self.cursor = ResumableIterator(source, shard)
        self.source = source
        self._accumulate = accumulate
        self._splitter = splitter
        self._is_data_fixed = is_data_fixed
        self._length = source.length(shard)
        self._batches: Iterator[list[MicroBatch]] | None = None
        if shard.mode != "lockstep":
            check_keeps_all_rows(source.traits)

    def next_step(self) -> list[list[MicroBatch]]:
        """Return the batches of the next step, or none at the end of the epoch."""
        if self._batches is None:
            self._batches = self._load(self._chunks())
        batches = list(itertools.islice(self._batches, self._accumulate))
        if not batches:
            self._batches = None
        return batches

    def _chunks(self) -> Iterator[Chunk]:
        chunks = self.cursor.chunks()
        if not self.pipeline.for_model or (first := next(chunks, None)) is None:
            return chunks
        if first.rows is None:
            check_is_batch(first.data, self.source.traits, self.shard.has_target)
        return itertools.chain([first], chunks)

    def _load(self, chunks: Iterator[Chunk]) -> Iterator[list[MicroBatch]]:
        if self._splitter is not None:
            return map(self._splitter.split, chunks)
        traits = self.source.traits
        is_as_read = self.pipeline.prepare is None
        # Read early, a batch that draws random numbers would put a checkpoint's generators ahead
        # of its place in the data. An evaluation is never resumed.
        is_safe = traits.is_prefetch_safe or (traits.is_fresh and self.shard.mode != "lockstep")
        stream = self.pipeline.stream(chunks, traits, _PREFETCH if is_safe and is_as_read else 0)
        batches = ([_counted(one, traits, self.shard.has_target, is_as_read)] for one in stream)
        if self.shard.mode != "lockstep":
            return _minding_time_first(batches, traits.batch_size if traits.length != 1 else None)
        is_alone_on_host = self.shard.is_whole and self.pipeline.streams is None
        if is_safe and is_as_read and is_alone_on_host and self._is_data_fixed:
            return _in_bursts(batches)
        return batches

    def for_callbacks(self, batches: list[list[MicroBatch]]) -> tuple[Any, Any]:
        """Return `State.batch` and `State.device_batch`: lists only where the user asked for it."""
        if self._splitter is None and self._accumulate == 1:
            return batches[0][0].raw, batches[0][0].inputs
        if self._splitter is None:
            return [whole.raw for (whole,) in batches], [whole.inputs for (whole,) in batches]
        raw = [[each.raw for each in batch] for batch in batches]
        inputs = [[each.inputs for each in batch] for batch in batches]
        return (raw[0], inputs[0]) if self._accumulate == 1 else (raw, inputs)

    @property
    def is_at_end(self) -> bool:
        """Whether an open epoch is known to have no more batches."""
        is_known = self.cursor.is_open and self.source.traits.is_length_exact
        return is_known and self.cursor.position == self._length

    def end_epoch(self, epochs_before: int) -> None:
        """Close the epoch, and raise if it had no batches."""
        batches: float = self.cursor.position
        if self.shard.mode != "lockstep":  # One rank may rightly have had none.
            (batches,) = self.shard.strategy.all_reduce([batches])
        if not batches:
            raise ValueError(
                f"The data gave no batches in epoch {epochs_before + 1}. It may be empty, "
                "smaller than one batch with drop_last, or an iterator that is spent."
            )
        self.cursor.end_epoch()

    def check_limits(self, limits: Limits) -> None:
        """Raise if the data cannot give that many epochs."""
        if limits.steps == math.inf and self.source.traits.is_endless:
            raise ValueError("A cycle never ends an epoch, so give steps=.")
        if limits.steps == math.inf and limits.epochs > 1 and self.source.traits.is_iterator:
            raise ValueError(
                f"The data is an iterator, which will be spent after 1 of {limits.epochs} epochs. "
                "Pass something that can be opened again, such as a DataLoader, or give steps=."
            )

    def totals(self, limits: Limits, epoch: int, steps_done: int) -> Limits:
        """Return the epochs and steps that the run will end with. Infinity stands for unknown."""
        if self.source.traits.is_endless:
            return Limits(epoch, limits.steps)
        if not self._length:
            return limits if math.inf in limits else Limits()
        # Counted from where the run is, since earlier epochs may have had another length.
        per_epoch = math.ceil(self._length / self._accumulate)
        left = math.ceil(max(self._length - self.cursor.position, 0) / self._accumulate)
        epoch_start = steps_done + left - per_epoch
        steps = min(limits.steps, epoch_start + (limits.epochs - epoch) * per_epoch)
        return Limits(epoch + (steps - epoch_start) // per_epoch, steps)

    def rewind(self) -> None:
        """Forget batches that were fetched and never finished."""
        self._batches = None
        self.cursor.rewind()

    def close(self) -> None:
        """Let the loader's workers go now. Left to the garbage collector, each takes seconds."""
        self._batches = None
        self.cursor.close()

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """A digest of a sample of the data, which also covers data that is too slow to hash."""
        return self.source.fingerprint()

    def state_dict(self) -> dict[str, Any]:
        pieces = {} if self._splitter is None else {"pieces": self._splitter.state_dict()}
        return self.cursor.state_dict() | {"length": self.source.traits.length} | pieces

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches = None
        self.cursor.load_state_dict(state)
        if self._splitter is not None and "pieces" in state:
            self._splitter.load_state_dict(state["pieces"])


def _minding_time_first(
    batches: Iterator[list[MicroBatch]], batch_size: int | None
) -> Iterator[list[MicroBatch]]:
    """Count the rows on axis 1, if all tensors of the first batch have its samples there."""
    is_time_first = None
    for (batch,) in batches:
        if is_time_first is not False:
            samples = batch_size if batch.chunk.rows is None else count(batch.chunk.rows)
            shapes = [leaf.shape for leaf in leaves(batch.inputs) if isinstance(leaf, Tensor)]
            widths = {shape[1] for shape in shapes if len(shape) > 1}
            is_time_first = is_time_first or (batch.rows != samples and widths == {samples})
            if is_time_first and len(widths) == 1:
                batch.rows = widths.pop()
                batch.is_time_first = True
        yield [batch]


def _in_bursts(batches: Iterator[list[MicroBatch]]) -> Iterator[list[MicroBatch]]:
    """Yield the same batches, but load as many at a time as take half a millisecond."""
    # A step leaves the loading code out of the processor's caches. For a small model, running it
    # cold for each batch adds a tenth to the epoch.
    while True:
        burst = []
        deadline = time.perf_counter() + _READ_AHEAD_SECONDS
        for batch in batches:
            burst.append(batch)
            if time.perf_counter() > deadline:
                break
        if not burst:
            return
        yield from burst
