"""`Calibrator`: every probe call, and what is learnt from them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchferry._batch.encoding import SameEncoding
from torchferry._batch.index import Index, count, positions
from torchferry._batch.placing import copied
from torchferry._batch.ragged import Ragged
from torchferry._batch.rows import is_column
from torchferry._convert import frames
from torchferry._convert.arrays import Array
from torchferry._convert.devices import CPU
from torchferry._convert.values import is_values
from torchferry._data.blocks import Block
from torchferry._data.pipeline import InputPipeline
from torchferry._data.plan import Batching
from torchferry._data.source import BatchRef, IndexedSource
from torchferry._model.caller import Caller
from torchferry._model.probe import fork_rng, probe_context, rounding_of
from torchferry._model.row_check import Findings, RowCheck
from torchferry._model.sizing import PROBE_ROWS, Cost, Sizer, bytes_in, measure, sizer_for
from torchferry.tree import _spec
from torchferry.tree._nodes import node_of
from torchferry.tree._paths import Path
from torchferry.tree._walk import apply

_NO_FINDINGS = Findings(mixes_rows=False, leaks=False)
_DEEPEST = 12  # A cycle is for the walk to refuse.


@dataclass
class Calibration:
    """What probes have shown of a model on one kind of data. A `Predictor` keeps it."""

    sizer: Sizer | None = None
    sizes_prepared_rows: bool = False  # Whether the sizer's lengths are bytes of prepared input.
    is_checked: bool = False  # Whether the output has been seen at two batch sizes.
    row_lists: dict[Path, bool] = field(default_factory=dict)  # Whether each has an item a row.
    findings: Findings = field(default_factory=Findings)
    same_encoding: SameEncoding = field(
        default_factory=lambda: SameEncoding("the first call", may_rename=True)
    )


class Sample(NamedTuple):
    """What a probe gave: by path, the shape of each array and the length of each list."""

    rows: int
    shapes: dict[Path, tuple[int, ...]]

    @classmethod
    def of(cls, output: Any, rows: int) -> "Sample":
        shapes = {
            path: tuple(part.shape) if has_shape(part) else (len(part),)
            for path, part in parts_of(output)
            if has_shape(part) or type(part) in (list, tuple)
        }
        return cls(rows, shapes)


def parts_of(part: Any, path: Path = Path()) -> Iterator[tuple[Path, Any]]:  # noqa: B008
    """Every container and leaf of an output, but not the items of a column."""
    yield path, part
    if len(path) < _DEEPEST and not is_column(part) and (node := node_of(type(part))):
        keys, values, _ = node.split(part)
        for key, value in zip(keys, values, strict=True):
            yield from parts_of(value, Path((*path, key)))


def has_shape(leaf: object) -> bool:
    if isinstance(leaf, Tensor):
        return not leaf.is_nested
    return isinstance(leaf, np.ndarray | np.generic)


class Calibrator:
    """Makes each probe when it is first needed. Probes leave the random state as it was.

    `call` takes what the pipeline loads. `batch_size` is the user's own.
    """

    def __init__(
        self,
        model: Caller,
        pipeline: InputPipeline,
        call: Callable[[Any], Any],
        batch_size: int | None = None,
    ) -> None:
        self.model = model
        self.calibration = Calibration()
        self._pipeline = pipeline
        self._call = call
        self._batch_size = batch_size
        self.may_probe = True  # Otherwise each row is known to get an output of its own.
        self._samples: dict[int, Sample] = {}  # By their number of rows.
        self._measured: tuple[IndexedSource, Any] | None = None  # The output for rows 0 and 1.
        self._tolerance = functools.cache(
            functools.partial(rounding_of, model.modules, model.autocast)
        )

    @property
    def row_check(self) -> RowCheck:
        findings = self.calibration.findings if self.may_probe else _NO_FINDINGS
        return RowCheck(self._pipeline, self._output, self._tolerance, findings)

    def _output(self, source: IndexedSource, rows: tuple[int, ...]) -> Any:
        """A probe's output. For the first, that of the measuring probe may stand in."""
        measured = self._measured
        self._measured = None
        if measured is not None and (measured[0], rows) == (source, (0, 1)):
            return measured[1]
        output = self._on_host(self._call(self._load(source, np.array(rows))))
        self._samples[len(rows)] = Sample.of(output, len(rows))
        return output

    def _on_host(self, output: Any) -> Any:
        streams = self._pipeline.streams
        return copied(output) if streams is None else streams.download(output)()

    def batching(self, block: Block) -> Batching:
        """How to cut a block: as the user or its loader says, or else by what a row costs."""
        source = block.source
        chosen = self._batch_size
        known = self.calibration
        self.settle_dtype(source)
        if source.is_prepared:
            must_cut = chosen is not None and chosen < len(source) and source.can_split()
            return Batching(Sizer(chosen if chosen and must_cut else len(source)))
        if chosen:
            return Batching(Sizer(chosen))
        if len(source) <= PROBE_ROWS:
            return Batching(known.sizer or Sizer(PROBE_ROWS))
        if known.sizer is None:
            cost = self._measure(source)
            # A GPU would wait for the extra preparing, and minds padding less.
            is_cheap = self.model.device in (None, CPU) and not source.reads_files
            finer = (
                cost.by_prepared_size() if cost and self._pipeline.prepare and is_cheap else None
            )
            known.sizes_prepared_rows = finer is not None
            known.sizer = sizer_for(finer or cost, self.model.modules, self.model.device)
        if known.sizes_prepared_rows:
            return Batching(known.sizer, functools.partial(self._prepared_sizes, source))
        batching = Batching(known.sizer, source.lengths if source.varies else None)
        is_generative = known.sizer.cost is not None and known.sizer.cost.is_generative
        return batching._replace(shortest_fraction=0) if is_generative else batching

    def settle_dtype(self, source: IndexedSource) -> None:
        if self.model.is_dtype_in_doubt:
            rows = slice(0, min(len(source), PROBE_ROWS) if source.can_split() else len(source))
            with probe_context():
                self.model.settle_dtype(lambda: self._try(source, rows))

    def _measure(self, source: IndexedSource) -> Cost | None:
        outputs: list[Any] = []
        loaded: list[Index] = []

        def load(rows: Index) -> Any:
            loaded.append(rows)
            return self._load(source, rows)

        def call(inputs: Any) -> Any:
            output = self._call(inputs)
            self._samples[PROBE_ROWS] = Sample.of(output, PROBE_ROWS)
            outputs.append(output)
            return output

        try:
            with probe_context():
                cost = measure(source, load, call, self.model.modules)
            if positions(loaded[-1]).tolist() == [0, 1]:
                self._measured = source, self._on_host(outputs[-1])
            return cost
        except Warning:
            raise
        except Exception:  # If the fault is not the measuring, the first real batch will show it.
            return None

    def _prepared_sizes(self, source: IndexedSource, rows: Index) -> Array:
        """The bytes that each of these rows sends to the model when it is prepared alone."""
        sizes = np.zeros(count(rows), np.int64)
        with fork_rng():
            for number, row in enumerate(positions(rows).tolist()):
                with suppress(Exception):  # Its batch will show the fault.
                    sizes[number] = bytes_in(self._load(source, slice(row, row + 1)))
        return sizes

    @property
    def has_sample(self) -> bool:
        return bool(self._samples)

    def sample_unlike(self, batch: BatchRef) -> Sample | None:
        """The output for another number of rows than the batch has, if that can be had."""
        rows = 1 if count(batch.rows) == PROBE_ROWS else PROBE_ROWS
        sample = self._samples.get(rows) or self._repeat(batch, rows)
        self.calibration.is_checked |= sample is not None
        return sample

    def resample(self, batch: BatchRef) -> list[Sample]:
        """The outputs for the batch's first row, repeated twice and three times."""
        return [sample for rows in (2, 3) if (sample := self._repeat(batch, rows))]

    def _repeat(self, batch: BatchRef, rows: int) -> Sample | None:
        if not (self.may_probe and batch.source.can_split()):
            return None
        with probe_context():
            output = self._try(batch.source, np.full(rows, positions(batch.rows)[0]))
        return None if output is None else Sample.of(output, rows)

    def example_batch(self, block: Block | None, takes_no_rows: bool) -> BatchRef:
        """A few rows, or zeros, whose output shows the form of a result that has no rows."""
        if block is None or (not len(block.source) and block.source.take(slice(0, 0)) is None):
            raise ValueError(
                "data is empty and does not show the shape of a row, so neither can the result. "
                "If it is an iterator, it may be spent: make a new one."
            )
        source = block.source
        if not len(source) and not takes_no_rows:
            source = _Zeros(source)
        rows = min(len(source), PROBE_ROWS) if source.can_split() else len(source)
        return BatchRef(source, slice(0, rows))

    def _load(self, source: IndexedSource, rows: Index) -> Any:
        return self._pipeline.load(BatchRef(source, rows))

    def _try(self, source: IndexedSource, rows: Index) -> Any:
        try:
            return self._call(self._load(source, rows))
        except Exception:  # The model may take one size only. The real batches are still checked.
            return None


class _Zeros(IndexedSource):
    """Rows of zeros, shaped like those of a source that has none."""

    def __init__(self, source: IndexedSource) -> None:
        self._empty = source.take(slice(0, 0))

    def __len__(self) -> int:
        # No rows can be made up for a frame that `prepare` reads, so the call gets none.
        return 0 if any(map(frames.is_tabular, _spec.split(self._empty)[0])) else PROBE_ROWS

    def take(self, rows: Index, pin: bool = False) -> Any:
        def fill(leaf: Any) -> Any:
            if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim:
                shape = (count(rows), *(size or 1 for size in leaf.shape[1:]))
                if isinstance(leaf, Tensor):
                    return leaf.new_zeros(shape)
                return np.zeros(shape, leaf.dtype)
            if isinstance(leaf, Ragged):
                return Ragged.from_offsets(leaf.values, [0] * (count(rows) + 1))
            if type(leaf) is list:
                return [""] * count(rows)
            return leaf

        return apply(fill, self._empty, is_values)
