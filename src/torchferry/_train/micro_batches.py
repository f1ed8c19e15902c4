"""`MicroBatch`, what one forward pass runs on, and `Splitter`, which cuts a batch into several."""

import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import nn

from torchferry._base.options import check_integer
from torchferry._base.torch_private import all_tensors, is_batch_norm
from torchferry._batch.index import Index, count, part, positions
from torchferry._batch.placing import copied, unmarked
from torchferry._batch.rows import as_fields, count_rows, is_leaf
from torchferry._convert.arrays import Array
from torchferry._convert.devices import is_accelerator
from torchferry._convert.values import is_text
from torchferry._data.blocks import Block, LoaderBatch
from torchferry._data.iterable import rows_of_batch
from torchferry._data.pipeline import InputPipeline, Loaded
from torchferry._data.source import BatchRef, Chunk, IndexedSource, Traits
from torchferry._model.backoff import Backoff
from torchferry._model.calibration import Calibration, Calibrator
from torchferry._model.caller import Caller
from torchferry._model.sizing import Cost, Sizer
from torchferry._strategy.ddp import wrappers_in
from torchferry.tree import _spec

MicroBatchSize = int | Literal["auto"]

_MIB = 2**20
# What one more pass costs, in the bytes that a forward pass could fill in that time. On the CPU it
# is reading the weights and adding up their gradients. On a GPU it is launching the kernels.
_OVERHEAD_OF_WEIGHTS = 0.25
_CPU_OVERHEAD = 4 * _MIB
_GPU_OVERHEAD = 2048 * _MIB
_CPU_CEILING = 4096 * _MIB  # There the system kills a process, and gives no error to back off from.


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


def count_loaded(loaded: Loaded, traits: Traits, has_target: bool, is_as_read: bool) -> MicroBatch:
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


def parse_micro_batch_size(size: object) -> MicroBatchSize | None:
    if not isinstance(size, str):
        return None if size is None else check_integer("micro_batch_size", size)
    if size != "auto":
        raise ValueError(f'micro_batch_size must be a number, "auto" or None, not {size!r}.')
    return "auto"


class Splitter:
    """Sorts a batch's rows by length, cuts them into micro-batches, and loads each on its own.

    `probe` runs the model on a loaded batch without effect, so that "auto" can measure it.
    """

    def __init__(
        self,
        size: MicroBatchSize,
        model: Caller,
        pipeline: InputPipeline,
        traits: Traits,
        probe: Callable[[Any], Any],
    ) -> None:
        if wrappers_in(model.modules):
            raise TypeError(
                "micro_batch_size cannot work through a DDP wrapper of your own, which needs the "
                "same calls on every rank. Pass the unwrapped model: fit wraps it."
            )
        self.backoff = Backoff()
        self._size = size
        self._model = model
        self._pipeline = pipeline
        self._traits = traits
        self._calibrator = Calibrator(model, pipeline, probe)
        self._norms = [m for root in model.modules for m in root.modules() if is_batch_norm(m)]
        self._has_warned = False

    def split(self, chunk: Chunk) -> list[MicroBatch]:
        """Return the micro-batches of one batch, the longest first."""
        micro_batches = self.load(self._cut(*self._rows_of(chunk)))
        if chunk.share is not None and not chunk.share.rows:
            for micro_batch in micro_batches:
                micro_batch.rows = 0
        return micro_batches

    def load(self, refs: list[BatchRef]) -> list[MicroBatch]:
        """Load these rows, in smaller parts if memory has run out before."""
        return [self._load(smaller) for ref in refs for smaller in self.backoff.pieces(ref)]

    def _load(self, ref: BatchRef) -> MicroBatch:
        loaded = self._pipeline.stages(ref)
        if not ref.source.can_split():  # Its rows are counted as a whole batch's are.
            loaded = loaded._replace(chunk=Chunk(loaded.raw))
        micro_batch = count_loaded(loaded, self._traits, True, self._pipeline.prepare is None)
        micro_batch.ref = ref
        return micro_batch

    def _rows_of(self, chunk: Chunk) -> tuple[IndexedSource, Index]:
        """Return the rows to cut. A loader's batch is prepared first, unless it has text to pad."""
        if chunk.rows is not None and not self._traits.is_collated:
            return chunk.data, chunk.rows
        batch = as_fields(copied(chunk.read()), collated=self._traits.is_collated)
        texts = [leaf for leaf in _spec.split(batch, is_leaf)[0] if is_text(leaf)]
        source: LoaderBatch
        if not texts or not (source := _TextBatch(batch, texts)).can_split():
            rows = count_rows(batch)
            if self._pipeline.prepare is not None:
                batch = self._pipeline.prepare(batch)
            kind = LoaderBatch if rows in (None, count_rows(unmarked(batch))) else _ReshapedBatch
            source = kind(batch, has_label=False)
        return source, slice(0, len(source))

    def _cut(self, source: IndexedSource, rows: Index) -> list[BatchRef]:
        if not source.can_split():
            if self._size != "auto" and self._size < count(rows):
                raise ValueError(
                    "micro_batch_size cannot cut this batch, since not all of its fields have its "
                    "rows along their first axis. Pass the dataset as ferry.Rows(dataset), with "
                    "the loader's collate_fn as prepare=."
                )
            return [BatchRef(source, rows)]
        cost = None
        measure: Callable[[Index], Array] | None = source.lengths if source.varies else None
        if self._size == "auto":
            sizer, measure, _ = self._calibrator.batching(Block(source))
            cost = sizer.cost if isinstance(sizer, Sizer) else None
        lengths = np.ones(count(rows), np.int64)
        if measure is not None:
            lengths = np.maximum(measure(rows), 1)
            order = np.argsort(-lengths, kind="stable")  # So a lack of memory shows at once.
            rows = positions(rows)[order]
            lengths = lengths[order]
        bounds = itertools.pairwise(self._bounds(lengths, cost))
        return [BatchRef(source, part(rows, a, b), length=int(lengths[a])) for a, b in bounds]

    def _bounds(self, lengths: Array, cost: Cost | None) -> list[int]:
        """Return the boundaries of the micro-batches, for rows of these falling lengths."""
        if self._size != "auto":
            return split_evenly(len(lengths), self._size)
        if cost is None:
            return [0, len(lengths)]
        row_bytes = cost.touched * np.array([cost.scale(length) for length in lengths.tolist()])
        if self._model.device is not None and is_accelerator(self._model.device):
            return split_cheaply(row_bytes, _GPU_OVERHEAD, np.inf)
        if row_bytes[0] == row_bytes[-1]:
            return split_evenly(len(lengths), max(int(_CPU_CEILING / row_bytes[0]), 1))
        weights = sum(tensor.nbytes for m in self._model.modules for tensor in all_tensors(m))
        overhead = max(_OVERHEAD_OF_WEIGHTS * weights, _CPU_OVERHEAD)
        return split_cheaply(row_bytes, overhead, _CPU_CEILING)

    def check_batch_norm(self, world_size: int) -> None:
        """Warn once of batch norm in train mode, and refuse `SyncBatchNorm` on several ranks."""
        training = [layer for layer in self._norms if layer.training]
        if world_size > 1 and any(type(layer) is nn.SyncBatchNorm for layer in training):
            raise ValueError(
                "SyncBatchNorm needs every rank to make the same calls, and micro_batch_size gives "
                "each its own number of them. Use accumulate=, or put those layers in eval mode."
            )
        if training and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "In train mode, batch norm sees one micro-batch at a time, so the update is not "
                "that of the whole batch. Put those layers in eval mode, or drop micro_batch_size.",
                RuntimeWarning,
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        """Return what has been measured. A resumed run would probe other rows."""
        known = self._calibrator.calibration
        return {
            "size": self._size,
            "limit": self.backoff.limit,
            "cost": known.sizer and list(known.sizer.cost or ()),
            "prepared": known.sizes_prepared_rows,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["size"] == self._size:
            self.backoff.limit = state["limit"]
            cost = state["cost"]
            sizer = None if cost is None else Sizer(1, Cost(*cost) if cost else None)
            self._calibrator.calibration = Calibration(sizer, state["prepared"])


def split_evenly(num_rows: int, max_size: int) -> list[int]:
    """Return the boundaries of the fewest near-equal micro-batches of at most `max_size` rows."""
    # Equal sizes avoid a final micro-batch of one row, which batch norm rejects.
    num_splits = math.ceil(num_rows / max_size)
    return [math.ceil(num_rows * number / num_splits) for number in range(num_splits + 1)]


def split_cheaply(row_bytes: Array, overhead: float, ceiling: float) -> list[int]:
    """Return the boundaries at which padded bytes and overheads sum to the least.

    The rows are of falling size, and no micro-batch of several may exceed `ceiling` bytes.
    """
    rows = len(row_bytes)
    least = np.zeros(rows + 1)  # The least cost of the rows before each boundary,
    starts = [0] * (rows + 1)  # and where the last micro-batch then starts.
    for stop in range(1, rows + 1):
        padded = row_bytes[:stop] * np.arange(stop, 0, -1)
        padded[:-1][padded[:-1] > ceiling] = np.inf
        totals = least[:stop] + padded + overhead
        starts[stop] = int(totals.argmin())
        least[stop] = totals[starts[stop]]
    bounds = [rows]
    while bounds[-1]:
        bounds.append(starts[bounds[-1]])
    return bounds[::-1]


class _ReshapedBatch(LoaderBatch):
    """A loader's batch whose first axis `prepare` has changed, as it does to put time first."""

    def can_split(self) -> bool:
        return False


class _TextBatch(LoaderBatch):
    """A loader's batch that `prepare` has yet to tokenize."""

    is_prepared = False
    varies = True

    def __init__(self, batch: Any, texts: list[Any]) -> None:
        super().__init__(batch, has_label=False)
        self._texts = texts

    def lengths(self, rows: Index) -> Array:
        picked = positions(rows).tolist()
        return np.array([sum(len(text[row]) for text in self._texts) for row in picked], np.int64)
