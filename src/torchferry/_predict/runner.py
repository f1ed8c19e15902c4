"""Run batches through a model: one by one, on several threads, or overlapped with a GPU."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from torchferry import rng
from torchferry._batch.index import Index, count, part, positions, shifted
from torchferry._batch.placing import Placer, copied, unmarked
from torchferry._convert.arrays import Array
from torchferry._convert.devices import as_device, copies_async, is_accelerator, is_out_of_memory
from torchferry._convert.values import is_values
from torchferry._data.blocks import LoaderBatch, can_split
from torchferry._data.columns import Rows
from torchferry._data.ordered_map import Behind
from torchferry._data.plan import Job
from torchferry._data.streams import CopyStreams, copy_streams, current_stream, on_stream
from torchferry._model.caller import Caller, split_labels
from torchferry._model.modes import EvalMode
from torchferry._model.probe import traceless
from torchferry._model.sizing import PROBE_ROWS, Cost, bytes_in, measure
from torchferry._predict.options import Options
from torchferry._predict.spec import Layout, Sample, is_squeezed_output, sample_of

Emit = Callable[[Index, list[Any]], None]
"""Takes rows of the result and their leaves, which it must copy before it returns."""

_IN_FLIGHT = 2


class Runner:
    """One prediction's model call, with what it has learnt of the output and of memory."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.caller = Caller(
            options.model, options.call, as_device(options.device), options.autocast
        )
        self.eval_mode = EvalMode(self.caller.modules)
        self._place = Placer(self.caller.device, self.caller.floats, options.dtype)
        self.layout: Layout | None = None
        self.is_checked = False  # Whether the output has been seen for two batch sizes.
        self._sample: Sample | None = None
        self._limit: int | None = None  # The most elements in a batch, since memory ran out.

    @property
    def has_backed_off(self) -> bool:
        return self._limit is not None

    def run(self, jobs: Iterable[Job], emit: Emit, overlap: bool = True) -> Iterator[None]:
        """Emit each job's result in turn. It pauses after each, and holds no mode meanwhile."""
        device = self.caller.device
        # A device without streams, as MPS is, cannot take work from two threads.
        takes_threads = device is None or not is_accelerator(device) or copies_async(device)
        if self._options.threads > 1 and takes_threads:
            yield from self._on_threads(iter(jobs), emit)
        elif overlap and (streams := copy_streams(device)):
            yield from self._overlapped(jobs, emit, streams)
        else:
            for job in jobs:
                self._attempt(job, emit)
                yield

    def _on_threads(self, jobs: Iterator[Job], emit: Emit) -> Iterator[None]:
        threads, cores = self._options.threads, torch.get_num_threads()

        def share_cores() -> None:
            torch.get_num_threads()  # Or torch would later apply its default over our setting.
            torch.set_num_threads(max(cores // threads, 1))

        def work(job: Job, stream: torch.Stream | None) -> list[tuple[Index, list[Any]]]:
            results: list[tuple[Index, list[Any]]] = []
            with on_stream(stream):
                self._attempt(job, lambda index, leaves: results.append((index, leaves)), copied)
            return results

        def finish() -> None:
            for index, leaves in running.popleft().result():
                emit(index, leaves)

        running: deque[Future[list[tuple[Index, list[Any]]]]] = deque()
        pool = ThreadPoolExecutor(threads, "torchferry-predict", share_cores)
        try:
            for job in jobs:
                if self.layout is None:  # Lazy modules and our own checks settle on one thread.
                    self._attempt(job, emit)
                else:
                    running.append(pool.submit(work, job, current_stream(self.caller.device)))
                if len(running) >= 2 * threads:
                    finish()
                yield
            while running:
                finish()
                yield
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(cores)

    def _overlapped(self, jobs: Iterable[Job], emit: Emit, streams: CopyStreams) -> Iterator[None]:
        """The host waits only for downloads, so it reads each batch while earlier ones run."""
        results: Behind[tuple[Index, Any]]
        results = Behind(lambda result: emit(result[0], result[1]()), _IN_FLIGHT)

        def queue(index: Index, download: Any) -> None:
            results.add((index, download))

        try:
            for job in jobs:
                self._attempt(job, queue, streams.download)
                yield
        except (Exception, KeyboardInterrupt):
            results.drain()  # What was computed before an error still counts.
            yield
            raise
        results.drain()
        yield

    def _attempt(self, job: Job, emit: Emit, keep: Callable[[list[Any]], Any] = list) -> None:
        """Emit `keep` of a job's leaves. When memory runs out, halve it and all that follow."""
        for piece in self._within_limit(job):
            try:
                leaves = keep(self._compute(piece))
            except (RuntimeError, MemoryError) as error:
                can_halve = count(piece.rows) > 1 and can_split(piece.block.source)
                if not (can_halve and is_out_of_memory(error)):
                    raise
            else:
                emit(shifted(piece.rows, piece.block.start), leaves)
                del leaves
                continue
            # Only now that the traceback is gone is the failed call's memory free.
            half = -(-count(piece.rows) // 2) * piece.length
            self._limit = min(half, self._limit or half)
            self._attempt(piece, emit, keep)

    def _within_limit(self, job: Job) -> Iterator[Job]:
        if self._limit is None or job.elements <= self._limit or not can_split(job.block.source):
            yield job
            return
        start = 0
        while start < count(job.rows):
            size = max(self._limit // job.length, 1)
            yield job._replace(rows=part(job.rows, start, start + size))
            start += size

    def _compute(self, job: Job) -> list[Any]:
        source, rows = job.block.source, count(job.rows)
        output = self._call(*self._load(source, job.rows))
        if self.layout is None:
            if self._needs_another_size(output, rows) and can_split(source):
                output = copied(output)  # The next call may write into the same buffer.
                self._sample = self._probe(
                    source, job.rows, 1 if rows == PROBE_ROWS else PROBE_ROWS
                )
            self.layout = Layout(output, rows, self._sample, self._options.has_label)
            self.is_checked |= self._sample is not None
        return self.layout.leaves(output, rows)

    def _load(self, source: Rows, index: Index) -> tuple[Any, tuple[Any, ...] | None]:
        """The inputs where the model is, and any labels."""
        streams = copy_streams(self.caller.device)
        inputs, labels = self._read(source, index, pin=streams is not None)
        return streams.upload(self._place, inputs)() if streams else self._place(inputs), labels

    def _read(
        self, source: Rows, index: Index, pin: bool = False
    ) -> tuple[Any, tuple[Any, ...] | None]:
        if self._options.prepare is None or type(source) is LoaderBatch:
            batch = source.take(index, pin)
        else:
            batch = self._options.prepare(source.take(index))
            if pin:  # `prepare` may write its next batch into the same memory during the upload.
                batch = copied(batch, pin)
        if not self._options.has_label:
            return batch, None
        batch = split_labels(batch)
        if not isinstance(batch, tuple | list) or len(batch) < 2 or is_values(batch):
            raise TypeError(
                'has_label needs batches of (inputs, label, ...) or mappings with "labels", but '
                f"got a {type(batch).__name__} without labels. Pick them with "
                'prepare=ferry.prepare_batch("x", "y"), or drop has_label.'
            )
        # The labels may be the very tensor that the model is about to write into.
        return batch[0], copied(unmarked(tuple(batch[1:])))

    def _call(self, inputs: Any, labels: tuple[Any, ...] | None) -> Any:
        # Not inference_mode, whose tensors would break a model that caches them and trains later.
        with self.eval_mode, torch.set_grad_enabled(False):
            output = self.caller(inputs)
        return output if labels is None else (output, *labels)

    def _needs_another_size(self, output: Any, rows: int) -> bool:
        if not rows or (self._sample is not None and self._sample.rows != rows):
            return False
        return is_squeezed_output(output) if rows == 1 else not self.is_checked

    def _probe(self, source: Rows, index: Index, rows: int) -> Sample | None:
        first = index.start if isinstance(index, slice) else index[0]
        with traceless():
            output = self.try_rows(source, np.full(rows, first))
        return None if output is None else sample_of(output, rows)

    def try_rows(self, source: Rows, index: Index) -> Any:
        """The unchecked output for some rows, or `None` if the call fails."""
        try:
            return self._call(*self._load(source, index))
        except Exception:  # The model may take one size only. The real batches are still checked.
            return None

    def measure(self, source: Rows) -> Cost | None:
        """What a row costs. The probe's output also serves as the second batch size."""
        labels = None

        def load(index: Index) -> Any:
            nonlocal labels
            inputs, labels = self._load(source, index)
            return inputs

        def run(inputs: Any) -> Any:
            output = self._call(inputs, labels)
            self._sample = sample_of(output, PROBE_ROWS)
            return output

        try:
            with traceless():
                return measure(source, load, run, self.caller.modules)
        except Exception:  # If the fault is not the measuring, the first real batch will show it.
            return None

    def prepared_sizes(self, source: Rows, index: Index) -> Array:
        """The bytes that each of these rows sends to the model when it is prepared alone."""
        alone = (slice(row, row + 1) for row in positions(index).tolist())
        with rng.fork():
            return np.array([bytes_in(self._place(self._read(source, row)[0])) for row in alone])

    def look(self, job: Job) -> list[Any]:
        """Learn the output from a few rows whose result is not wanted."""
        source = job.block.source
        if can_split(source):
            job = job._replace(rows=slice(0, min(source.rows, PROBE_ROWS)))
        found: list[list[Any]] = []
        with traceless():
            self._attempt(job, lambda index, leaves: found.append(leaves))
        return found[0]
