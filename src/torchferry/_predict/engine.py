"""`Prediction`: one run of a model over a source, into a sink."""

import functools
import itertools
from collections.abc import Iterator, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch

from torchferry._batch.fields import columns_used
from torchferry._batch.index import count
from torchferry._batch.placing import Send, copied, unmarked
from torchferry._batch.rows import split_labels
from torchferry._convert.devices import as_device, is_accelerator
from torchferry._convert.values import is_values
from torchferry._data.blocks import Blocks
from torchferry._data.open import open_source
from torchferry._data.ordered_map import lookahead, map_in_waves, ordered_map
from torchferry._data.pipeline import InputPipeline
from torchferry._data.plan import plan
from torchferry._data.source import BatchRef, Reading, Shard, announced
from torchferry._data.streams import Context, CopyStreams, thread_context
from torchferry._model.adapters import Adapter, AdapterCalibrator, foreign_model
from torchferry._model.backoff import Backoff, RowsFailed, may_be_a_rows_fault
from torchferry._model.calibration import Calibration, Calibrator
from torchferry._model.caller import Caller
from torchferry._model.modes import EvalMode
from torchferry._model.probe import probe_context
from torchferry._predict.options import Options
from torchferry._predict.sinks.sink import Sink
from torchferry._predict.spec import OutputSpec
from torchferry._progress import Progress
from torchferry._strategy import ALONE, Strategy

_DOWNLOADS_IN_FLIGHT = 2
_UNREAD = object()

Results = Iterator[tuple[BatchRef, list[Any]]]
"""Tasks with the leaves of their outputs, which are valid only until the next is asked for."""


class Prediction:
    """The stages of one prediction. `calibrations` are those that a `Predictor` has kept."""

    def __init__(
        self,
        data: Any,
        options: Options,
        strategy: Strategy = ALONE,
        calibrations: MutableMapping[object, Calibration] | None = None,
    ) -> None:
        self._options, self.strategy = options, strategy
        prepare, adapter = options.prepare, _adapter_for(options)
        is_raw, columns = prepare is not None or adapter is not None, columns_used(prepare)
        reading = Reading(is_raw, options.has_label, batch_size=options.batch_size, columns=columns)
        source = (adapter.open if adapter else open_source)(data, reading)
        self.blocks = Blocks(
            source, Shard(strategy, "ordered"), reading, prepare, keep=options.threads > 1
        )
        device = as_device(options.device)
        model = adapter or Caller(options.model, options.call, device, options.autocast)
        self._call = _Inference(model, options)
        place = adapter.placing(self._call.place) if adapter else self._call.place
        self._pipeline = InputPipeline(prepare, place, model.device)
        known = self._calibration_among(calibrations, model.device)
        calibrator = AdapterCalibrator if adapter else Calibrator
        self.calibrator = calibrator(model, self._pipeline, self._call, options.batch_size, known)
        self.backoff = Backoff()
        self.spec: OutputSpec | None = None
        self._runs_to_end = False

    def run(self, sink: Sink) -> Iterator[None]:
        """Write every result to the sink. It pauses after each, and holds no mode meanwhile."""
        with Progress(self.blocks.expected, show=self._options.progress, unit="row") as progress:
            tasks = plan(self.blocks, self.calibrator.batching, self.strategy, sink.done, progress)
            if sink.takes_failures:
                self.backoff.fail = functools.partial(_fail, sink, progress)
            is_open = False
            for task, leaves in self._results(_with_pauses(announced(tasks), sink)):
                if not is_open:
                    sink.open(self._settled_spec, leaves)
                    is_open = True
                sink.write(task.places, leaves)
                progress.advance(count(task.rows))
                del leaves  # They may be views of far larger tensors.
                yield

    def result(self, sink: Sink) -> Any:
        """Run to the end, and return what the sink made of it."""
        self._runs_to_end = True
        with self._call.eval_mode, closing(sink):
            for _ in self.run(sink):
                pass
            if self.spec is None and sink.needs_example():  # No rows, or none left for this rank.
                self.backoff.fail = None
                with probe_context():
                    task = self.calibrator.example_task(self.blocks.first)
                    _, leaves = next(self.backoff.run(self._compute, task))
                sink.open(self._settled_spec, leaves)
                sink.write(slice(0, 0), [None if leaf is None else leaf[:0] for leaf in leaves])
            return sink.finish()

    def _results(self, tasks: Iterator[BatchRef]) -> Results:
        device, streams = self._pipeline.device, self._pipeline.streams
        # An accelerator without streams, as MPS is, cannot take work from two threads.
        if self._options.threads > 1 and (streams or device is None or not is_accelerator(device)):
            return self._on_threads(tasks)
        if streams is not None:
            return self._with_downloads(tasks, streams)
        return itertools.chain.from_iterable(self.backoff.run(self._compute, t) for t in tasks)

    def _compute(self, task: BatchRef) -> list[Any]:
        try:
            output = self._call(self._pipeline.load(task))
        except Exception as error:
            if self.backoff.fail is None or not may_be_a_rows_fault(error, self._pipeline.device):
                raise
            raise RowsFailed(error) from None
        return self._leaves(task, output)

    def _with_downloads(self, tasks: Iterator[BatchRef], streams: CopyStreams) -> Results:
        """The host waits only for earlier downloads, so it reads a batch while others run."""

        def start(task: BatchRef) -> Any:
            return streams.download(self._compute(task))

        started = (download for task in tasks for download in self.backoff.run(start, task))
        return ((task, receive()) for task, receive in lookahead(started, _DOWNLOADS_IN_FLIGHT))

    def _on_threads(self, tasks: Iterator[BatchRef]) -> Results:
        """Workers prepare and call. The source is read on this thread alone."""
        threads, cores, pipeline = self._options.threads, torch.get_num_threads(), self._pipeline

        def share_cores() -> None:
            torch.get_num_threads()  # Or torch would later apply its default over our setting.
            torch.set_num_threads(max(cores // threads, 1))

        def work(item: tuple[BatchRef, Any, Context]) -> tuple[BatchRef, list[Any] | None]:
            task, batch, context = item
            if batch is _UNREAD:
                return task, None
            try:
                with context():
                    return task, copied(self._leaves(task, self._call(pipeline.send(task, batch))))
            except Exception as error:
                if not self.backoff.halve(task, error) and self.backoff.fail is None:
                    raise
                return task, None  # It is tried again, on the calling thread.

        def read(task: BatchRef) -> Any:
            try:
                return pipeline.read(task)
            except Exception:
                if self.backoff.fail is None:
                    raise
                return _UNREAD

        # Lazy modules and the spec settle on one thread.
        while self.spec is None and (first := next(tasks, None)) is not None:
            yield from self.backoff.run(self._compute, first)
        pieces = (piece for task in tasks for piece in self.backoff.pieces(task))
        items = ((task, read(task), thread_context(pipeline.device)) for task in pieces)
        workers = ThreadPoolExecutor(threads, "torchferry-predict", share_cores)
        # If the caller runs between results, it may change the model, so no worker may be busy.
        mapping = ordered_map if self._runs_to_end else map_in_waves
        try:
            with closing(mapping(work, items, workers, 2 * threads)) as results:
                for task, leaves in results:
                    if leaves is None:
                        yield from self.backoff.run(self._compute, task)
                    else:
                        yield task, leaves
        finally:
            torch.set_num_threads(cores)

    def _leaves(self, task: BatchRef, output: Any) -> list[Any]:
        """The leaves of an output, checked against the first output."""
        if self.spec is None:
            output = copied(output)  # A probe may write into the same buffer.
            self.spec = OutputSpec(output, task, self.calibrator, self._options.has_label)
        return self.spec.leaves(output, count(task.rows))

    @property
    def _settled_spec(self) -> OutputSpec:
        assert self.spec is not None
        return self.spec

    def _calibration_among(
        self, kept: MutableMapping[object, Calibration] | None, device: torch.device | None
    ) -> Calibration | None:
        source = self.blocks.indexed
        if kept is None or source is None or (signature := source.signature()) is None:
            return None
        known = kept.setdefault((signature, device), Calibration())
        known.same_encoding.check(source.encoding())
        return known


def _with_pauses(tasks: Iterator[BatchRef], sink: Sink) -> Iterator[BatchRef]:
    for task in tasks:
        yield task
        sink.between_batches()


def _fail(sink: Sink, progress: Progress, place: int, error: Exception) -> None:
    sink.fail(place, error)
    progress.advance()


def _adapter_for(options: Options) -> Adapter | None:
    is_bare = options.prepare is None and options.call is None
    if not is_bare or (foreign := foreign_model(options.model)) is None:
        return None
    device = as_device(options.device)
    return Adapter(options.model, foreign, options.has_label, device, options.autocast)


class _Labels:
    """Labels beside a batch's inputs. It is no container, so they stay on the host."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values


class _Inference:
    """The model call of a prediction: in eval mode, without gradients, and passing labels by."""

    def __init__(self, model: Caller, options: Options) -> None:
        self._model, self._has_label = model, options.has_label
        self._place = model.placer(options.dtype)
        self.eval_mode = EvalMode(model.modules)

    def place(self, batch: Any, send: Send) -> Any:
        if not self._has_label:
            return self._place(batch, send)
        batch = split_labels(batch)
        if not isinstance(batch, tuple | list) or len(batch) < 2 or is_values(batch):
            raise TypeError(
                'has_label needs batches of (inputs, label, ...) or mappings with "labels", but '
                f"got a {type(batch).__name__} without labels. Pick them with "
                'prepare=ferry.prepare_batch("x", "y"), or drop has_label.'
            )
        # The labels may be the very tensor that the model is about to write into.
        labels = _Labels(copied(unmarked(tuple(batch[1:]))))
        return self._place(batch[0], send), labels

    def __call__(self, placed: Any) -> Any:
        # Not inference_mode, whose tensors would break a model that caches them and trains later.
        with self.eval_mode, torch.set_grad_enabled(False):
            if not self._has_label:
                return self._model(placed)
            return self._model(placed[0]), *placed[1].values
