"""One prediction, from data to result."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchferry._base.files import PathLike
from torchferry._batch.index import Index, count, positions
from torchferry._convert.arrays import Array
from torchferry._convert.devices import CPU
from torchferry._data import plan
from torchferry._data.blocks import Block, LoaderBatch, Zeros, can_split, open_blocks
from torchferry._data.columns import Columns
from torchferry._data.plan import Job
from torchferry._model.sizing import PROBE_ROWS, Sizer, sizer_for
from torchferry._predict.options import Options
from torchferry._predict.runner import Emit, Runner
from torchferry._predict.sinks.memory import MemorySink
from torchferry._predict.spec import Layout
from torchferry._progress import Progress, length_of
from torchferry._strategy.group import world_size
from torchferry.dist._gather import exchange_trees
from torchferry.tree import _spec


@dataclass
class Knowledge:
    """What probing has shown of a model on one kind of data. A `Predictor` keeps it."""

    sizer: Sizer | None = None
    is_checked: bool = False
    prepares_rows: bool = False  # Whether the sizer's lengths are sizes of prepared rows.
    encoding: dict[str, Any] | None = None


class Prediction:
    def __init__(
        self,
        data: Any,
        options: Options,
        distributed: bool = False,
        known: dict[Any, Knowledge] | None = None,
    ) -> None:
        self._options, self._data = options, data
        self._shared = distributed and world_size() > 1
        self._blocks, self._total = open_blocks(data, options, self._shared)
        self._runner = Runner(options)
        self._first: Block | None = None
        self._disk: Any = None
        self._source = source = self._blocks[0].source if type(self._blocks) is list else None
        if known is not None and type(source) is Columns:
            key = (source.signature(), self._runner.caller.device)
            self._knowledge = known.get(key) or known.setdefault(key, Knowledge())
            if self._knowledge.encoding is None:
                self._knowledge.encoding = source.encoding()
            if not source.check_encoding(self._knowledge.encoding, "the first call", lenient=True):
                self._knowledge.encoding = {}  # One warning is enough.
        else:
            self._knowledge = Knowledge()
        self._runner.is_checked = self._knowledge.is_checked

    @property
    def _layout(self) -> Layout:
        assert self._runner.layout is not None
        return self._runner.layout

    def whole(self) -> Any:
        """The result in memory."""
        sink = MemorySink(self._total or self._expected_rows(), self._options.tensors)
        with self._runner.eval_mode:
            if self._shared:
                self._gather_into(sink)
            else:
                for _ in self._run(lambda index, leaves: sink.put(index, leaves, self._layout)):
                    pass
            if not sink.rows:
                sink.put(slice(0, 0), self._no_rows(), self._layout)
        return _spec.build(self._layout.spec, sink.leaves(), "output")

    def pieces(self) -> Iterator[Any]:
        """The result in order, a batch at a time, or a window at a time where rows are sorted."""
        tensors = self._options.tensors
        sink, start = MemorySink(None, tensors), 0
        ready: list[MemorySink] = []

        def emit(index: Index, leaves: list[Any]) -> None:
            nonlocal sink, start
            sink.put(index, leaves, self._layout)
            if sink.is_whole():
                ready.append(sink)
                start += sink.rows
                sink = MemorySink(None, tensors, start)

        for _ in self._run(emit):
            while ready:
                yield _spec.build(self._layout.spec, ready.pop(0).leaves(), "output")

    def to_disk(self, out: PathLike, resume: bool) -> Any:
        """The result in files, memory-mapped."""
        from torchferry._predict.sinks.disk import DiskSink

        if type(self._source) is Columns:
            self._source.check_labels_are_whole()
        modules = self._runner.caller.modules
        with (
            self._runner.eval_mode,
            DiskSink(out, resume, modules, self._total, self._shared) as disk,
        ):
            self._disk = disk
            for _ in self._run(lambda index, leaves: disk.put(index, leaves, self._layout)):
                pass
            if not disk.is_open:
                disk.open(self._no_rows(), self._layout)
            leaves = disk.finish(self._options.tensors)
        return _spec.build(self._layout.spec, leaves, "output")

    def plain_rows(self) -> int:
        """Afterwards: how many such rows make one batch of plain tensors, with no check due."""
        forms = [form for form in self._layout.forms if form.kind != "none"]
        if self._runner.has_backed_off or not all(isinstance(f.dtype, torch.dtype) for f in forms):
            return 0
        if not self._runner.is_checked:
            return 1 if self._total == 1 else 0
        sizer = self._knowledge.sizer
        return self._options.batch_size or (sizer() if sizer else PROBE_ROWS)

    def _gather_into(self, sink: MemorySink) -> None:
        mine, places = MemorySink(None, tensors=True), [np.empty(0, np.int64)]

        def emit(index: Index, leaves: list[Any]) -> None:
            mine.put(slice(mine.rows, mine.rows + count(index)), leaves, self._layout)
            places.append(positions(index))

        for _ in self._run(emit):
            pass
        if self._runner.layout is None:
            self._no_rows()
        for index, leaves in exchange_trees((np.concatenate(places), mine.leaves())):
            if len(index):
                sink.put(index, self._layout.checked(leaves, len(index)), self._layout)

    def _run(self, emit: Emit) -> Iterator[None]:
        total = self._total if not self._shared else None
        display = Progress(total or self._expected_rows(), show=self._options.progress, unit="row")

        def counted(index: Index, leaves: list[Any]) -> None:
            emit(index, leaves)
            display.advance(count(index))

        sizer = self._knowledge.sizer
        is_one_batch = sizer is not None and self._total is not None and self._total <= sizer()
        with display:
            yield from self._runner.run(self._jobs(display), counted, overlap=not is_one_batch)
        self._knowledge.is_checked = self._runner.is_checked

    def _jobs(self, display: Progress) -> Iterator[Job]:
        for number, block in enumerate(self._blocks):
            source = block.source
            if self._first is None or not self._first.source.rows:
                self._first = block
            if not source.rows:
                continue
            done = None if self._disk is None else self._visit(block)
            span = plan.share(block, number, done) if self._shared else slice(0, source.rows)
            if self._shared and source.rows == self._total:
                display.total = count(span)
            if done is not None:
                display.skip(int(done[span].sum()))
            # Even a block that is done may settle the sizes, or a resumed run would pick others.
            yield from plan.jobs(block, span, *self._batching(block), done)

    def _visit(self, block: Block) -> Array | None:
        """Check a block against the result on disk, and tell which of its rows are done."""
        source = block.source
        done: Array | None = self._disk.visit(block, self._options.prepare)
        if block.start == 0 and can_split(source):
            rows = min(source.rows, PROBE_ROWS)
            self._disk.check_model(lambda: self._runner.try_rows(source, slice(0, rows)), rows)
        if self._shared and not self._disk.is_open:
            self._disk.open(self._runner.look(Job(block, slice(0, source.rows))), self._layout)
        return done

    def _batching(self, block: Block) -> tuple[Sizer, plan.Lengths | None]:
        """How many rows make a batch, and the lengths by which rows are sorted, if they are."""
        source, chosen, known = block.source, self._options.batch_size, self._knowledge
        if type(source) is LoaderBatch:
            must_cut = chosen is not None and chosen < source.rows and can_split(source)
            return Sizer(chosen if chosen and must_cut else source.rows), None
        if size := chosen or block.size:
            return Sizer(size), None
        if source.rows <= PROBE_ROWS:
            return known.sizer or Sizer(PROBE_ROWS), None
        if known.sizer is None:
            caller, cost = self._runner.caller, self._runner.measure(source)
            # A GPU would wait for the extra preparing, and minds padding less.
            if cost and self._options.prepare and caller.device in (None, CPU):
                finer = cost.by_prepared_size()
                cost, known.prepares_rows = finer or cost, finer is not None
            known.sizer = sizer_for(cost, caller.modules, caller.device)
        if known.prepares_rows:
            return known.sizer, functools.partial(self._runner.prepared_sizes, source)
        return known.sizer, source.lengths if source.varies else None

    def _no_rows(self) -> list[Any]:
        """The output's leaves, from a call on some rows or on zeros, and cut to no rows."""
        block = self._first
        if block is None or (not block.source.rows and block.source.take(slice(0, 0)) is None):
            raise ValueError(
                "data is empty and does not show the shape of a row, so neither can the result. "
                "If it is an iterator, it may be spent: make a new one."
            )
        if not block.source.rows:
            block = Block(0, Zeros(block.source, has_text=self._options.prepare is not None))
        leaves = self._runner.look(Job(block, slice(0, block.source.rows)))
        if self._disk is not None:
            return leaves
        return [None if leaf is None else leaf[:0] for leaf in leaves]

    def _expected_rows(self) -> int | None:
        """A guess for a loader, which only saves the result from growing as it goes."""
        if self._shared or getattr(self._data, "batch_size", None) is None:
            return None
        rows = length_of(getattr(self._data, "sampler", None))
        return rows and min(rows, len(self._data) * self._data.batch_size)
