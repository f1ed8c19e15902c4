"""`Splitter` cuts a batch into micro-batches, and `CutCheck` sees that this changes nothing."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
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
from torchferry._data.pipeline import InputPipeline
from torchferry._data.source import BatchRef, Chunk, IndexedSource, Traits
from torchferry._model.backoff import Backoff
from torchferry._model.calibration import Calibration, Calibrator
from torchferry._model.modes import EvalMode
from torchferry._model.probe import agree, is_always_wrong, probe_context, rounding_of
from torchferry._model.row_check import Findings, RowCheck, last_rows
from torchferry._model.sizing import Cost, Sizer
from torchferry._strategy.ddp import wrappers_in
from torchferry._train.epochs import MicroBatch, load_rows
from torchferry._train.loss_weight import LossWeight, Scored, is_joined
from torchferry.tree import _spec

MicroBatchSize = int | Literal["auto"]

_SEARCHED_BATCHES = 4  # Rows that do not tell their lengths are read twice to find padding.
_MIB = 2**20
# What one more pass costs, in the bytes that a forward pass could fill in that time. On the CPU it
# is reading the weights and adding up their gradients. On a GPU it is launching the kernels.
_OVERHEAD_OF_WEIGHTS = 0.25
_CPU_OVERHEAD = 4 * _MIB
_GPU_OVERHEAD = 2048 * _MIB
_CPU_CEILING = 4096 * _MIB  # There the system kills a process, and gives no error to back off from.


def parse_micro_batch_size(size: object) -> MicroBatchSize | None:
    if not isinstance(size, str):
        return None if size is None else check_integer("micro_batch_size", size)
    if size != "auto":
        raise ValueError(f'micro_batch_size must be a number, "auto" or None, not {size!r}.')
    return "auto"


class Splitter:
    """Sorts a batch's rows by length, cuts them into micro-batches, and loads each on its own.

    If padding changes a row's loss, the batch is prepared whole and then cut, so that each row
    keeps the padding that it has there. If rows interact, the batch stays whole.
    """

    def __init__(
        self, size: MicroBatchSize, weigh: LossWeight, pipeline: InputPipeline, traits: Traits
    ) -> None:
        model = weigh.supervised.caller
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
        self._calibrator = Calibrator(model, pipeline, weigh.supervised.probe)
        self._check = CutCheck(weigh, pipeline)
        self._norms = [m for root in model.modules for m in root.modules() if is_batch_norm(m)]
        self._searched = 0

    def split(self, chunk: Chunk) -> list[MicroBatch]:
        """Return the micro-batches of one batch, the longest first."""
        source, rows = self._rows_of(chunk)
        if not source.is_prepared and self._padding_leaks(BatchRef(source, rows)):
            source = LoaderBatch(self._pipeline.prepared(BatchRef(source, rows)), has_label=False)
            rows = slice(0, len(source))
        micro_batches = self.load(self._cut(source, rows))
        if chunk.share is not None and not chunk.share.rows:
            for micro_batch in micro_batches:
                micro_batch.rows = 0
        return micro_batches

    def load(self, refs: list[BatchRef]) -> list[MicroBatch]:
        """Load these rows, in smaller parts if memory has run out before."""
        smaller = [part for ref in refs for part in self.backoff.pieces(ref)]
        if len(smaller) > len(refs) and (reason := self._why_whole(refs[0].source)):
            raise ValueError(f"A batch does not fit in memory, and cannot be cut: {reason}")
        return [load_rows(self._pipeline, ref, self._traits) for ref in smaller]

    def _padding_leaks(self, ref: BatchRef) -> bool:
        findings = self._check.findings
        self._searched += 1
        if findings.leaks is None and ref.source.varies:
            self._check.groups(ref, None)
        elif findings.leaks is None and self._searched <= _SEARCHED_BATCHES:
            with probe_context():
                self._check.groups(ref, self._pipeline.prepare and self._pipeline.read(ref))
        return bool(findings.leaks)

    def _why_whole(self, source: IndexedSource) -> str | None:
        """Return why parts of this source's batches would give another update, if they would."""
        if not source.can_split():
            return (
                "not all of its fields have its rows along their first axis. Pass the dataset as "
                "ferry.Rows(dataset), with the loader's collate_fn as prepare=."
            )
        if any(layer.training for layer in self._norms):
            return (
                "batch norm in train mode would see one part at a time. Put those layers in eval "
                "mode, or use a smaller batch_size with accumulate=."
            )
        if self._check.mixes_rows(source):
            return (
                "a row's output or loss depends on the other rows. If the batch has time as its "
                "first axis, put the rows first. Otherwise use a smaller batch_size."
            )
        return None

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
            source = LoaderBatch(batch, has_label=False)
            if rows not in (None, count_rows(unmarked(batch))):  # As when it puts time first.
                source.keep_whole()
        return source, slice(0, len(source))

    def _cut(self, source: IndexedSource, rows: Index) -> list[BatchRef]:
        if reason := self._why_whole(source):
            if self._size != "auto" and self._size < count(rows):
                raise ValueError(f"micro_batch_size cannot cut this batch: {reason}")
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

    def check_sync_batch_norm(self, world_size: int) -> None:
        training = [layer for layer in self._norms if layer.training]
        if world_size > 1 and any(type(layer) is nn.SyncBatchNorm for layer in training):
            raise ValueError(
                "SyncBatchNorm needs every rank to make the same calls, and micro_batch_size gives "
                "each its own number of them. Use accumulate=, or put those layers in eval mode."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return what has been measured. A resumed run would probe other rows."""
        known = self._calibrator.calibration
        return {
            "size": self._size,
            "limit": self.backoff.limit,
            "cost": known.sizer and list(known.sizer.cost or ()),
            "prepared": known.sizes_prepared_rows,
            "leaks": self._check.findings.leaks,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["size"] == self._size:
            self.backoff.limit = state["limit"]
            self._check.findings.leaks = state.get("leaks")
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


class CutCheck(RowCheck):
    """A `RowCheck` that also compares the loss of two rows with that of each alone.

    With `minds_shapes`, an output that has room for padding counts as changed by it.
    """

    def __init__(
        self, weigh: LossWeight, pipeline: InputPipeline, minds_shapes: bool = False
    ) -> None:
        caller = weigh.supervised.caller
        tolerance = functools.cache(lambda: rounding_of(caller.modules, caller.autocast))
        super().__init__(pipeline, lambda source, rows: None, tolerance, Findings())
        self._weigh = weigh
        self._minds_shapes = minds_shapes

    def score(self, source: IndexedSource, rows: tuple[int, ...]) -> Scored:
        """Run these rows forward without changing the model."""
        batch = load_rows(self.pipeline, BatchRef(source, np.array(rows)))
        with EvalMode(self._weigh.modules), torch.no_grad():
            scored = self._weigh.score(batch)
        return scored._replace(output=copied(scored.output))

    def _differs(self, source: IndexedSource, rows: tuple[int, ...], tolerance: float) -> bool:
        def scores() -> list[Scored]:
            return [self.score(source, picked) for picked in (rows, rows[:1], rows[1:])]

        def is_same(scored: list[Scored]) -> bool:
            whole, *parts = scored
            for together, alone in last_rows(whole.output, parts[1].output, len(rows)):
                is_compared = self._minds_shapes or _shape(together) == _shape(alone)
                if is_compared and not agree(together, alone, tolerance):
                    return False
            if "loss" not in whole.losses:
                return True
            losses = [part.losses["loss"] for part in parts]
            weights = None if self._weigh.is_sum() else [part.weights["loss"] for part in parts]
            return is_joined(whole.losses["loss"], losses, weights, tolerance)

        return bool(is_always_wrong(scores, is_same))


def _shape(row: object) -> object:
    return getattr(row, "shape", None)
