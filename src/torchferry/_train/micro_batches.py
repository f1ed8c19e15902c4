"""Micro-batches: `Cutter` chooses the pieces of a batch, and `EpochsInPieces` loads them."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from torchferry._base.options import check_integer
from torchferry._base.torch_private import all_tensors
from torchferry._batch.index import Index, count, part, positions
from torchferry._batch.placing import copied, unmarked
from torchferry._batch.rows import as_fields, count_rows, is_leaf
from torchferry._convert.arrays import Array
from torchferry._convert.devices import is_accelerator
from torchferry._convert.values import is_text
from torchferry._data.blocks import Block, LoaderBatch
from torchferry._data.epochs import Batch, Epochs
from torchferry._data.pipeline import InputPipeline
from torchferry._data.source import BatchRef, Chunk, IndexedSource, Shard, StreamSource
from torchferry._model.backoff import Backoff
from torchferry._model.calibration import Calibration, Calibrator
from torchferry._model.caller import Caller
from torchferry._model.sizing import Cost, Sizer
from torchferry.tree import _spec

MicroBatchSize = int | Literal["auto"]

_MIB = 2**20
# What one more piece costs, in the bytes that a forward pass could fill in that time. On the CPU it
# is reading the weights and adding up their gradients. On a GPU it is launching the kernels.
_OVERHEAD_OF_WEIGHTS = 0.25
_CPU_OVERHEAD = 4 * _MIB
_GPU_OVERHEAD = 2048 * _MIB
_CPU_CEILING = 4096 * _MIB  # There the system kills a process, and gives no error to back off from.


def read_micro_batch_size(size: object) -> MicroBatchSize | None:
    if size is None:
        return None
    if not isinstance(size, str):
        return check_integer("micro_batch_size", size)
    if size != "auto":
        raise ValueError(f'micro_batch_size must be a number, "auto" or None, not {size!r}.')
    return "auto"


class Cutter:
    """Sorts a batch's rows by length and cuts them. `probe` runs a loaded batch without effect."""

    def __init__(
        self,
        size: MicroBatchSize,
        model: Caller,
        pipeline: InputPipeline,
        probe: Callable[[Any], Any],
    ) -> None:
        self._size, self.backoff = size, Backoff()
        self._calibrator = Calibrator(model, pipeline, probe)
        self._is_on_gpu = model.device is not None and is_accelerator(model.device)

    def cut(self, source: IndexedSource, rows: Index) -> list[BatchRef]:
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
            rows, lengths = positions(rows)[order], lengths[order]
        tasks = (
            BatchRef(source, part(rows, start, stop), length=int(lengths[start]))
            for start, stop in itertools.pairwise(self._bounds(lengths, cost))
        )
        return [piece for task in tasks for piece in self.backoff.pieces(task)]

    def _bounds(self, lengths: Array, cost: Cost | None) -> list[int]:
        if self._size != "auto":
            return _even_bounds(len(lengths), self._size)
        if cost is None:
            return [0, len(lengths)]
        row_bytes = cost.touched * np.array([cost.scale(length) for length in lengths.tolist()])
        if self._is_on_gpu:
            return _cheapest_bounds(row_bytes, _GPU_OVERHEAD, np.inf)
        if row_bytes[0] == row_bytes[-1]:
            return _even_bounds(len(lengths), max(int(_CPU_CEILING / row_bytes[0]), 1))
        modules = self._calibrator.model.modules
        weights = sum(tensor.nbytes for module in modules for tensor in all_tensors(module))
        overhead = max(_OVERHEAD_OF_WEIGHTS * weights, _CPU_OVERHEAD)
        return _cheapest_bounds(row_bytes, overhead, _CPU_CEILING)

    def state_dict(self) -> dict[str, Any]:
        """A resumed run would probe other rows, and so might cut otherwise."""
        known = self._calibrator.calibration
        return {
            "size": self._size,
            "limit": self.backoff.limit,
            "cost": known.sizer and list(known.sizer.cost or ()),
            "prepared": known.sizes_prepared_rows,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["size"] == self._size:
            self.backoff.limit, cost = state["limit"], state["cost"]
            sizer = None if cost is None else Sizer(1, Cost(*cost) if cost else None)
            self._calibrator.calibration = Calibration(sizer, state["prepared"])


def _even_bounds(rows: int, most: int) -> list[int]:
    """A last piece of one row would fail in batch norm."""
    pieces = -(-rows // most)
    return [-(-rows * number // pieces) for number in range(pieces + 1)]


def _cheapest_bounds(row_bytes: Array, overhead: float, ceiling: float) -> list[int]:
    """Where to cut rows of falling size, so that padded bytes and overheads sum to the least."""
    rows = len(row_bytes)
    least, starts = np.zeros(rows + 1), [0] * (rows + 1)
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


class EpochsInPieces(Epochs):
    """Epochs whose batches are lists of pieces, each read and prepared on its own."""

    def __init__(
        self,
        source: StreamSource,
        pipeline: InputPipeline,
        shard: Shard,
        accumulate: int,
        cutter: Cutter,
    ) -> None:
        super().__init__(source, pipeline, shard, accumulate)
        self._cutter = cutter

    def _load(self, chunks: Iterator[Chunk]) -> Iterator[Batch]:
        for chunk in chunks:
            source, rows = self._rows_of(chunk)
            pieces = [self._piece(task) for task in self._cutter.cut(source, rows)]
            if chunk.share is not None and not chunk.share.rows:
                pieces = [piece._replace(rows=0) for piece in pieces]
            yield Batch(
                chunk,
                raw=[piece.raw for piece in pieces],
                prepared=[piece.prepared for piece in pieces],
                inputs=[piece.inputs for piece in pieces],
                rows=sum(piece.rows for piece in pieces),
                total=None,
                pieces=pieces,
            )

    def _rows_of(self, chunk: Chunk) -> tuple[IndexedSource, Index]:
        """A loader's batch is cut after `prepare`, unless it has text, which that will pad."""
        is_collated, prepare = self.source.traits.is_collated, self.pipeline.prepare
        if chunk.rows is not None and not is_collated:
            return chunk.data, chunk.rows
        batch = as_fields(copied(chunk.read()), collated=is_collated)
        texts = [leaf for leaf in _spec.split(batch, is_leaf)[0] if is_text(leaf)]
        source: LoaderBatch
        if not texts or not (source := _TextBatch(batch, texts)).can_split():
            rows = count_rows(batch)
            batch = batch if prepare is None else prepare(batch)
            kind = LoaderBatch if rows in (None, count_rows(unmarked(batch))) else _ReshapedBatch
            source = kind(batch, has_label=False)
        return source, slice(0, len(source))

    def _piece(self, task: BatchRef) -> Batch:
        loaded = self.pipeline.stages(task)
        if not task.source.can_split():  # Its rows are counted as a whole batch's are.
            loaded = loaded._replace(chunk=Chunk(loaded.raw))
        return self._counted(loaded)._replace(task=task)

    def halve(self, piece: Batch, error: Exception) -> bool:
        """Make all pieces smaller than this one from now on, if that can cure the error."""
        assert piece.task is not None
        return self._cutter.backoff.halve(piece.task, error)

    def reloaded(self, pieces: list[Batch]) -> list[Batch]:
        """The rows of these pieces, read again within the new limit."""
        tasks = [piece.task for piece in pieces if piece.task and piece.rows]
        return [self._piece(part) for task in tasks for part in self._cutter.backoff.pieces(task)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"pieces": self._cutter.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if "pieces" in state:
            self._cutter.load_state_dict(state["pieces"])


class _ReshapedBatch(LoaderBatch):
    """A loader's batch whose first axis `prepare` has changed, as it does to put time first."""

    def can_split(self) -> bool:
        return False


class _TextBatch(LoaderBatch):
    """A loader's batch that `prepare` has yet to tokenize."""

    is_prepared, varies = False, True

    def __init__(self, batch: Any, texts: list[Any]) -> None:
        super().__init__(batch, has_label=False)
        self._texts = texts

    def lengths(self, rows: Index) -> Array:
        picked = positions(rows).tolist()
        return np.array([sum(len(text[row]) for text in self._texts) for row in picked], np.int64)
