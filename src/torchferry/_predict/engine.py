"""`Engine`: run a task over blocks of rows, a batch at a time."""

import functools
import itertools
import math
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from torchferry._batch.fields import columns_used
from torchferry._batch.index import Index, count, positions, take
from torchferry._batch.placing import Send, copied, unmarked
from torchferry._batch.rows import split_labels
from torchferry._convert import frames
from torchferry._convert.arrays import Array
from torchferry._convert.devices import CPU, as_device, is_accelerator, is_out_of_memory
from torchferry._convert.values import is_values
from torchferry._data.blocks import Block, Blocks
from torchferry._data.ordered_map import lookahead, map_in_waves, ordered_map
from torchferry._data.pipeline import InputPipeline
from torchferry._data.plan import Batching, cut_into_batches, own_rows
from torchferry._data.source import BatchRef, IndexedSource, Reading, Shard, announced
from torchferry._data.streams import Context, thread_context
from torchferry._model.backoff import Backoff, may_be_a_rows_fault
from torchferry._model.calibration import Calibrator
from torchferry._model.caller import Caller, parse_prepare
from torchferry._model.modes import EvalMode
from torchferry._model.optimized import check_optimized_weights
from torchferry._model.probe import probe_context
from torchferry._predict.options import Options
from torchferry._predict.spec import OutputSpec
from torchferry._progress import Progress
from torchferry._strategy import ALONE, Strategy
from torchferry.tasks._library import library_task
from torchferry.tasks._rows import unzipped
from torchferry.tasks._task import ModelTask, Task
from torchferry.tree._walk import apply

_IN_FLIGHT = 2  # Batches that each worker, or the download stream, is ahead.

Select = Callable[[Block, Index, Progress], Index]
"""Picks, from some rows of a block, those that need computing."""


@dataclass(slots=True)
class Result:
    """A batch on its way. In the end `value` is the leaves of its output, unless it has failed.

    The leaves are valid only until the next result is asked for.
    """

    batch: BatchRef
    value: Any = None
    keys: Array | None = None
    error: Exception | None = None
    is_missing: bool = False  # Whether it has failed for lack of an input, without being tried.


def task_of(options: Options) -> Task:
    if options.call is None:
        if isinstance(options.model, Task):
            return options.model
        if options.prepare is None and (task := library_task(options.model)):
            return task
    return ModelTask(options.model, options.call)


class Engine:
    """Runs one prediction. With `allows_failures`, a row that raises is a result with an error."""

    def __init__(
        self,
        options: Options,
        strategy: Strategy = ALONE,
        *,
        allows_failures: bool = False,
        is_first_call: bool = True,
        names_columns: bool = False,
    ) -> None:
        self.options, self.strategy, self._allows_failures = options, strategy, allows_failures
        self.task = task = task_of(options)
        device = as_device(options.device)
        self.caller = Caller(task, type(task).__call__, device, options.autocast, task.modules)
        self.caller.needs_watching = task.needs_watching
        if device is not None and self.caller.device == device:
            task.moved_to(device)
        if is_first_call:
            check_optimized_weights(task.modules)
        self.eval_mode = EvalMode(task.modules)
        prepare = parse_prepare(options.prepare)
        self.reading = Reading(
            is_raw=prepare is not None or task.takes_raw_rows,
            has_label=options.has_label,
            batch_size=options.batch_size,
            columns=columns_used(prepare),
        )
        # `prepare` may run ahead on another thread, but need not be safe beside itself.
        self._preparing = threading.RLock() if options.threads == 1 else nullcontext()
        self._placer = self.caller.placer(options.dtype)
        self.prepare = prepare
        self.pipeline = InputPipeline(prepare and self._prepare, self._place, self.caller.device)
        self.calibrator = Calibrator(self.caller, self.pipeline, self.forward, options.batch_size)
        self.calibrator.may_probe = task.needs_probes
        self._names_columns = names_columns
        self.backoff = Backoff()
        self.keys_of: Callable[[BatchRef, Any], Array] | None = None  # Given a batch as read.
        self.spec: OutputSpec | None = None
        self.first_block: Block | None = None  # So far, and with rows if any had some.
        self.is_idle_between_results = False

    def open(self, data: Any) -> Blocks:
        source = self.task.open(data, self.reading)
        shard = Shard(self.strategy, "ordered")
        is_read_ahead = self._workers() != (0, 0)
        return Blocks(source, shard, self.reading, self.prepare, keep=is_read_ahead)

    def run(
        self, blocks: Iterable[Block], expected: int | None, select: Select | None = None
    ) -> Iterator[Result]:
        """The results of this rank's rows, in the order in which they are computed."""
        threads = torch.get_num_threads()
        share = expected and math.ceil(expected / self.strategy.world_size)
        with Progress(share, show=self.options.progress, unit="row") as progress:
            batches = announced(self._batches(blocks, select, progress))
            try:
                # Lazy modules take their shape in the first batch, so that runs on this thread.
                started = itertools.chain(
                    self._execute(itertools.islice(batches, 1)),
                    self._execute(batches, *self._workers()),
                )
                for result in self._downloaded(started):
                    yield result
                    progress.advance(count(result.batch.rows))
                    result.value = None  # The leaves may be views of far larger tensors.
            finally:
                if self.options.threads > 1:
                    torch.set_num_threads(threads)

    def _batches(
        self, blocks: Iterable[Block], select: Select | None, progress: Progress
    ) -> Iterator[BatchRef]:
        for block in blocks:
            if self.first_block is None or not len(self.first_block.source):
                self.first_block = block
            if block.source.is_prepared and block.owner in (None, self.strategy.rank):
                self._check_rows(block)  # Before `select` takes a batch apart that must stay whole.
            for rows in own_rows(block, self.strategy, self.options.batch_size):
                rows = rows if select is None else select(block, rows, progress)
                if count(rows):
                    batching = self._batching(block)
                    self._check_rows(block)
                    yield from cut_into_batches(block, rows, batching)

    def _check_rows(self, block: Block) -> None:
        self.calibrator.settle_dtype(block.source)
        self.calibrator.row_check.check_source(block.source)

    def _execute(
        self, batches: Iterable[BatchRef], preparers: int = 0, callers: int = 0
    ) -> Iterator[Result]:
        """Read, load and call each batch. One that fails goes round again, in halves."""
        fitting = (Result(piece) for batch in batches for piece in self.backoff.pieces(batch))
        read = self._without_leaks(self._stage(self._read, fitting, 0))
        loaded = self._stage(self._load, read, preparers)
        for result in self._stage(self._call, loaded, callers):
            batch, error = result.batch, result.error
            if error is None:
                result.value = self._leaves(batch, result.value)
                yield result
            elif self.backoff.halve(batch, error):
                yield from self._execute([batch])
            elif not self._allows_failures:
                raise error
            elif count(batch.rows) > 1 and batch.source.can_split():
                yield from self._execute(batch.halves())
            else:
                yield result

    def _read(self, result: Result) -> None:
        result.value = self.pipeline.read(result.batch)
        if self.keys_of is not None:
            result.keys = self.keys_of(result.batch, result.value)

    def _without_leaks(self, results: Iterator[Result]) -> Iterator[Result]:
        """If padding changes the model's outputs, only rows of one length share a batch."""
        row_check = self.calibrator.row_check
        for result in results:
            batch, read, keys = result.batch, result.value, result.keys
            if result.error or not (groups := row_check.groups(batch, read)):
                yield result
                continue
            for group in groups:
                alike = Result(batch._replace(rows=positions(batch.rows)[group]))
                if type(read) is list:
                    alike.value = take(read, group)
                    alike.keys = None if keys is None else keys[group]
                    yield alike
                else:
                    yield from self._stage(self._read, iter([alike]), 0)

    def _load(self, result: Result) -> None:
        result.value = self.pipeline.start(result.batch, result.value)

    def _call(self, result: Result) -> None:
        inputs, result.value = result.value(), None
        output = self.forward(inputs)
        # On a worker, the next call may overwrite the output before it is looked at.
        result.value = copied(output) if self.options.threads > 1 else output

    def _downloaded(self, results: Iterator[Result]) -> Iterator[Result]:
        """The host waits only for earlier downloads, so it starts a batch while others run."""
        if (streams := self.pipeline.streams) is None:
            yield from results
            return
        started = ((result, streams.download(result.value)) for result in results)
        for result, receive in lookahead(started, _IN_FLIGHT):
            result.value = receive()
            yield result

    def _workers(self) -> tuple[int, int]:
        """How many threads prepare batches, and how many call the model. 0 means this one."""
        device, threads = self.caller.device, self.options.threads
        has_streams = self.pipeline.streams is not None
        if device is not None and is_accelerator(device) and not has_streams:
            return 0, 0  # Such a device, as MPS is, cannot take work from two threads.
        if threads > 1:
            return threads, threads
        return int(has_streams and self.reading.is_raw), 0

    def _stage(
        self, step: Callable[[Result], None], results: Iterator[Result], workers: int
    ) -> Iterator[Result]:
        """Apply `step` to each result, in order, and keep an error that halving may cure."""

        def attempt(result: Result) -> Result:
            try:
                if result.error is None:
                    step(result)
            except Exception as error:
                is_rows = self._allows_failures and may_be_a_rows_fault(error, self.caller.device)
                if not (is_rows or is_out_of_memory(error)):
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold the call's tensors.
                result.value, result.error = None, error
            return result

        def on_worker(item: tuple[Result, Context]) -> Result:
            with item[1]():
                return attempt(item[0])

        if not workers:
            return map(attempt, results)
        items = ((result, thread_context(self.caller.device)) for result in results)
        share = functools.partial(_use_cores, max(torch.get_num_threads() // workers, 1))
        pool = ThreadPoolExecutor(workers, "torchferry-predict", share)
        mapping = map_in_waves if self.is_idle_between_results and workers > 1 else ordered_map
        return mapping(on_worker, items, pool, _IN_FLIGHT * workers)

    def _prepare(self, batch: Any) -> Any:
        assert self.prepare is not None
        with self._preparing:
            return self.prepare(batch)

    def _place(self, batch: Any, send: Send) -> Any:
        """The task's inputs on the device, and the labels, which stay on the host."""
        inputs, labels = self._split(batch)
        # The labels may be the very tensor that the model is about to write into.
        kept = _Labels(copied(unmarked(labels))) if labels else None
        with self._preparing:
            inputs = self.task.prepare(inputs)
        return self._placer(inputs, send), kept

    def _split(self, batch: Any) -> tuple[Any, tuple[Any, ...]]:
        if not self.options.has_label:
            return batch, ()
        is_rows = type(batch) is list and self.task.takes_raw_rows
        batch = unzipped(batch) if is_rows else split_labels(batch)
        if not isinstance(batch, tuple | list) or len(batch) < 2 or is_values(batch):
            raise TypeError(
                'has_label needs batches of (inputs, label, ...) or mappings with "labels", but '
                f"got a {type(batch).__name__} without labels. Pick them with "
                'prepare=ferry.prepare_batch("x", "y"), or drop has_label.'
            )
        return batch[0], tuple(batch[1:])

    def forward(self, placed: Any) -> Any:
        """The output for what the pipeline has loaded, in eval mode and without gradients."""
        inputs, labels = placed
        # Not inference_mode, whose tensors would break a model that caches them and trains later.
        with self.eval_mode, torch.set_grad_enabled(False):
            output = self.caller(inputs)
        if self._names_columns and type(output) is not torch.Tensor:
            output = apply(_by_column, output, is_values, "output")
        return output if labels is None else (output, *labels.values)

    def _leaves(self, batch: BatchRef, output: Any) -> list[Any]:
        """The leaves of an output, checked against the first output."""
        if self.spec is None:
            output = copied(output)  # A probe may write into the same buffer.
            self.spec = OutputSpec(output, batch, self.calibrator, self.options.has_label)
        return self.spec.leaves(output, count(batch.rows))

    def _batching(self, block: Block) -> Batching:
        """How to cut a block: as the user or a loader says, as the task knows, or by probes."""
        source, task = block.source, self.task
        if task.takes_raw_rows and not (self.options.batch_size or source.is_prepared):
            lengths = functools.partial(self._lengths, source)
            # Rows that are at hand can be read once more for next to nothing.
            if source.is_deterministic and lengths(slice(0, min(len(source), 2))) is not None:
                is_cpu = self.caller.device in (None, CPU)
                sized = Batching(lambda length=None: task.batch_size(length or 64) or 1, lengths)
                on_cpu = sized._replace(shortest_fraction=task.cpu_shortest_fraction)
                return on_cpu if is_cpu else sized
            if size := task.batch_size():
                is_sorted = source.varies and size > 1
                return Batching(lambda length=None: size, source.lengths if is_sorted else None, 0)
        assert self.first_block is not None
        if self.calibrator.calibration.sizer is None and not self.first_block.source.is_prepared:
            self.calibrator.batching(self.first_block)  # Even if done, so that a resume agrees.
        return self.calibrator.batching(block)

    def _lengths(self, source: IndexedSource, rows: Index) -> Any:
        batch = source.take(rows)
        inputs, _ = self._split(batch if self.prepare is None else self._prepare(batch))
        return self.task.lengths(inputs)

    def probe(self, batch: BatchRef) -> tuple[OutputSpec, list[Any]]:
        """The spec and the leaves of a batch's output. It is no part of the run."""
        self.calibrator.settle_dtype(batch.source)
        output = copied(self.forward(self.pipeline.load(batch)))
        has_label = self.options.has_label
        spec = self.spec or OutputSpec(output, batch, self.calibrator, has_label, checks_axis=False)
        return spec, spec.leaves(output, count(batch.rows))

    def empty_result(self) -> Result:
        """A result of no rows, for when none was computed. It sets `spec`."""
        with probe_context():
            batch = self.calibrator.example_batch(self.first_block, self.task.takes_raw_rows)
            self.spec, leaves = self.probe(batch)
        empty = [None if leaf is None else leaf[:0] for leaf in leaves]
        return Result(batch._replace(rows=slice(0, 0)), empty)


class _Labels:
    """Labels beside a batch's inputs. It is no container, so they stay on the host."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values


def _by_column(leaf: Any) -> Any:
    """A frame that the model returns, as a mapping of its columns."""
    if (frame := frames.as_frame(leaf)) is not None:
        return {str(column.name): column.to_native() for column in frame.iter_columns()}
    return leaf


def _use_cores(cores: int) -> None:
    torch.get_num_threads()  # Or torch would later apply its default over our setting.
    torch.set_num_threads(cores)
