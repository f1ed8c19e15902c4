"""`evaluate`, and the validation of `fit`."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torchferry._base.options import check_callable, optional_integer
from torchferry._batch.fields import Prepare, columns_used
from torchferry._batch.index import positions
from torchferry._batch.placing import Placer
from torchferry._convert.devices import Device, as_device
from torchferry._data.batches import Batches
from torchferry._data.blocks import Block, Blocks
from torchferry._data.generators import preserving_generators
from torchferry._data.iterable import IterableSource, Windows
from torchferry._data.open import open_loader, open_source
from torchferry._data.pipeline import InputPipeline
from torchferry._data.plan import Batching, plan
from torchferry._data.source import BatchRef, Chunk, Reading, Shard, StreamSource, announced
from torchferry._model.backoff import Backoff
from torchferry._model.calibration import Calibrator
from torchferry._model.caller import Call, Caller, check_model, parse_autocast, parse_prepare
from torchferry._model.discovery import find_modules
from torchferry._model.probe import fork_rng, probe_context
from torchferry._model.sizing import UNMEASURED_ROWS
from torchferry._strategy import choose_strategy
from torchferry._strategy.ddp import Replica
from torchferry._train.epochs import Epochs, Limits, MicroBatch, load_rows
from torchferry._train.loop import Loop, UserStep, user_step
from torchferry._train.loss_weight import TRIAL_ROWS, LossWeight, Scored, Weigh
from torchferry._train.metrics import Metric, Metrics
from torchferry._train.periodic import (
    Periodic,
    between_steps,
    check_reusable,
    inference,
    run_evaluation,
)
from torchferry._train.splitter import CutCheck
from torchferry._train.state import Run, State, StepResult, run_of
from torchferry._train.supervised import Loss, Supervised, check_loss, is_torch_loss, target_of

_KEEP_BATCHES = "To average it over batches of your choice, pass ferry.Batches(data, size)."


def evaluate(
    model: Any,
    data: Any,
    *,
    loss: Loss | None = None,
    metrics: Mapping[str, Metric] | None = None,
    step: UserStep | None = None,
    batch_size: int | None = None,
    device: Device = None,
    prepare: Prepare | None = None,
    call: Call | None = None,
    autocast: Any = None,
    distributed: bool = True,
    progress: bool | None = None,
    loss_weight: Weigh | None = None,
) -> dict[str, Any]:
    """Compute the loss and the metrics over all rows, in eval mode and without gradients.

    `data`, `loss`, `metrics` and the other options are those of `fit`. `step(batch)` replaces the
    model call and the loss: the numbers in the dict that it returns are averaged over rows, and
    its "output" and "target" feed `metrics`. Under `torchrun` the ranks share the rows, so all
    must call this, unless `distributed` is false.

    >>> evaluate(lambda x: x, ([[1.0], [3.0]], [0.0, 0.0]), loss=lambda output, y: output.mean())
    {'loss': 2.0}
    """
    check_loss(loss)
    check_callable(step=step)
    if step is None and loss is None and not metrics:
        raise ValueError("There is nothing to compute. Give loss=, metrics= or step=.")
    if step is not None and (loss is not None or call is not None):
        raise ValueError("step= replaces loss= and call=. Use them inside it.")
    batch_size = optional_integer("batch_size", batch_size)
    prepare = parse_prepare(prepare)
    strategy = choose_strategy(distributed)
    shard = Shard(strategy, has_target=True)
    columns = columns_used(prepare) if step is None else None  # A step can reach the whole batch.
    reading = Reading(bool(prepare), batch_size=batch_size, columns=columns)
    source = open_source(data, reading)
    caller = Caller(check_model(model, call), call, as_device(device), parse_autocast(autocast))
    pipeline = InputPipeline(prepare, caller.placer(), caller.device)
    tracked = Metrics(metrics, caller.device, strategy)
    scorer = Scorer(LossWeight(Supervised(caller, loss), loss_weight), tracked, pipeline, step)

    modules = [*caller.modules, *find_modules(step, loss)]
    with fork_rng(), inference(modules, Replica(strategy)), preserving_generators(data):
        if isinstance(source, StreamSource) and not isinstance(source, Windows):
            stream = open_loader(data)
        elif step is not None:  # It may keep counts of its own, so it is never probed.
            stream = open_loader(Batches(source, batch_size or UNMEASURED_ROWS))
        else:
            blocks = Blocks(source, shard, reading)
            own_size = batch_size and math.ceil(batch_size / strategy.world_size)
            refs = plan(blocks, scorer.choose_batches(own_size), strategy)
            stream = _Planned(refs if blocks.indexed is None else list(refs))
        run = Run(Epochs(stream, pipeline, shard), [scorer, tracked], progress)
        return Loop(scorer, run).run(Limits(epochs=1)).metrics


class _Planned(IterableSource):
    """The batches that were planned for this rank, as a stream."""

    def __init__(self, refs: Iterable[BatchRef]) -> None:
        super().__init__(
            refs, is_fresh=True, reads_lazily=True, is_prefetch_safe=False, resumes="seek"
        )

    def chunks(self, shard: Shard, epoch: int | None = None, skip: int = 0) -> Iterator[Chunk]:
        return announced(Chunk(ref.source, ref.rows, start=ref.start) for ref in self.loader)

    def length(self, shard: Shard) -> int | None:
        return self.traits.length

    def state_dict(self) -> Any:
        return []


class Scorer:
    """The step of an evaluation: it computes the losses, or calls `step`, and feeds the metrics."""

    def __init__(
        self, weigh: LossWeight, metrics: Metrics, pipeline: InputPipeline, step: UserStep | None
    ) -> None:
        self.supervised = weigh.supervised
        self.metrics = metrics
        self.pipeline = pipeline
        self.step = step
        self._weigh = weigh
        self._check: CutCheck | None = None  # If the batches are ours to choose.
        # A loss of the user's may compare the rows of a batch, so that halving it would change it.
        is_row_wise = self.supervised.loss is None or is_torch_loss(self.supervised.loss)
        self._backoff = Backoff() if is_row_wise else None
        self._user_step = user_step(self._call_step, metrics)

    def choose_batches(self, batch_size: int | None) -> Callable[[Block], Batching]:
        """Return how to batch each block, which raises if the result would depend on that."""
        check = self._check = CutCheck(self._weigh, self.pipeline, bool(self.metrics.named))
        calibrator = Calibrator(self.supervised.caller, self.pipeline, self.supervised, batch_size)
        self._backoff = Backoff()

        def batching(block: Block) -> Batching:
            chosen = calibrator.batching(block)
            # The same rows at every batch size, which so gives the same error.
            if not (self._weigh.is_known or self._weigh.joins):
                with probe_context(), suppress(RuntimeError, MemoryError, AssertionError):
                    check.score(block.source, tuple(range(min(len(block.source), TRIAL_ROWS))))
                self._weigh.check_is_divisible(_KEEP_BATCHES)
            check.check_source(block.source)
            return chosen

        return batching

    def __call__(self, micro_batches: list[MicroBatch], state: State) -> StepResult:
        (batch,) = micro_batches
        if self.step is not None:
            weight = float(self._weigh(batch))
            return dataclasses.replace(self._user_step(micro_batches, state), weight=weight)
        for part, order, (output, target, losses, weights) in self._score_in_parts(batch):
            if not losses and not self.metrics.named:
                raise TypeError(
                    "In eval mode the model gives a list and no loss, as a detector does. Score "
                    "that with metrics=, or with a step of your own: valid_step= in fit, step= in "
                    "evaluate."
                )
            exact = self._unrounded_target(part)
            self.metrics.update(output, target if exact is None else exact, part, order)
            for name, loss in losses.items():
                is_sum = self._weigh.is_sum(name)
                run_of(state).means.add({name: loss / part.rows if is_sum else loss}, weights[name])
        if self._check is not None:
            self._weigh.check_is_divisible(_KEEP_BATCHES)
        return StepResult({}, 0.0, batch.rows)

    def _score_in_parts(self, batch: MicroBatch) -> Iterator[tuple[MicroBatch, Any, Scored]]:
        """Score a batch whole, or in parts if padding leaks or memory runs out.

        With each part come the indices that its rows had before sorting, if they were sorted.
        """
        chunk = batch.chunk
        if self._backoff is None or chunk.rows is None:
            yield batch, None, self._weigh.score(batch)
            return
        whole = BatchRef(chunk.data, chunk.rows, chunk.start or 0)
        groups = [] if self._check is None else self._check.groups(whole, batch.raw)

        def score(ref: BatchRef) -> tuple[MicroBatch, Scored]:
            part = batch if ref is whole else load_rows(self.pipeline, ref)
            return part, self._weigh.score(part)

        for alike in [whole._replace(rows=positions(whole.rows)[g]) for g in groups] or [whole]:
            for ref, (part, scored) in self._backoff.run(score, alike):
                yield part, None if chunk.start is None else positions(ref.places), scored

    def on_epoch_end(self, state: State) -> None:
        """Report a summed loss as the sum over all rows."""
        run = run_of(state)
        own = {name: rows for name, (_, rows) in run.means.sums.items() if self._weigh.is_sum(name)}
        ranks = run.strategy.all_gather_object(own)
        for name in {name for sums in ranks for name in sums}:
            state.metrics[name] *= sum(sums.get(name, 0) for sums in ranks)

    def _call_step(self, batch: Any) -> Any:
        assert self.step is not None
        with self.supervised.caller.precision():
            return self.step(batch)

    def _unrounded_target(self, batch: MicroBatch) -> Any:
        """Return the target in float32, if the batch has it in 16 bits, where 1001 is 1000."""
        caller = self.supervised.caller
        if not (self.metrics.named and caller.floats and caller.floats.itemsize < 4):
            return None
        target = target_of(batch.inputs, self.supervised.loss)
        if isinstance(target, Tensor) and not target.is_floating_point():
            return None
        return Placer(caller.device, torch.float32)(target_of(batch.prepared, self.supervised.loss))


class Validation(Periodic):
    """The callback that evaluates `fit`'s `valid`. Checkpoints hold its name."""

    def __init__(self, scorer: Scorer, loader: Iterable[Any], every_steps: int | None) -> None:
        super().__init__(every_steps)
        check_reusable(loader)
        self._scorer = scorer
        self._loader = loader

    def _added_metrics(self) -> list[str] | None:
        names = [f"valid_{name}" for name in ("loss", *self._scorer.metrics.named)]
        return None if self._scorer.step else names

    def _evaluate(self, state: State) -> Mapping[str, Any]:
        run = run_of(state)
        scorer = self._scorer
        callbacks = [scorer, scorer.metrics]
        with between_steps(run, scorer.step or scorer.supervised.loss):
            results = run_evaluation(run, scorer, self._loader, scorer.pipeline, callbacks)
        return {f"valid_{name}": value for name, value in results.items()}
