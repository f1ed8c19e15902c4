"""`evaluate`, and the validation of `fit`."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchferry._base.options import check_callable, optional_integer
from torchferry._batch.fields import Prepare, columns_used
from torchferry._batch.index import count, positions
from torchferry._batch.placing import Placer
from torchferry._convert.devices import Device, as_device
from torchferry._data.batches import batches_of
from torchferry._data.blocks import Blocks
from torchferry._data.generators import preserving_generators
from torchferry._data.iterable import IterableSource, Windows
from torchferry._data.open import open_loader, open_source
from torchferry._data.pipeline import InputPipeline
from torchferry._data.plan import plan
from torchferry._data.source import BatchRef, Chunk, Reading, Shard, StreamSource, announced
from torchferry._model.backoff import Backoff
from torchferry._model.calibration import Calibrator
from torchferry._model.caller import Call, Caller, check_model, parse_autocast, parse_prepare
from torchferry._model.discovery import find_modules
from torchferry._model.probe import fork_rng
from torchferry._model.sizing import UNMEASURED_ROWS
from torchferry._strategy import choose_strategy
from torchferry._strategy.ddp import Losses, Replica
from torchferry._train.epochs import Epochs, Limits
from torchferry._train.loop import Loop, UserStep, user_step
from torchferry._train.loss_weight import LossWeight, Weigh
from torchferry._train.means import Means
from torchferry._train.metrics import Metric, Metrics
from torchferry._train.micro_batches import MicroBatch
from torchferry._train.periodic import (
    Periodic,
    between_steps,
    check_reusable,
    inference,
    run_evaluation,
)
from torchferry._train.state import Run, State, StepResult, run_of
from torchferry._train.supervised import Loss, Supervised, check_loss, is_torch_loss, target_of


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
    scorer = Scorer(Supervised(caller, loss), loss_weight, tracked, pipeline, step)

    modules = [*caller.modules, *find_modules(step, loss)]
    with fork_rng(), inference(modules, Replica(strategy)), preserving_generators(data):
        if isinstance(source, StreamSource) and not isinstance(source, Windows):
            stream = open_loader(data)
        elif batch_size is None and step is None:
            calibrator = Calibrator(caller, pipeline, scorer.forward)
            blocks = Blocks(source, shard, reading)
            refs = plan(blocks, calibrator.batching, strategy)
            stream = _Planned(refs if blocks.indexed is None else list(refs))
            scorer.backoff = Backoff()  # The user has left the batches to us.
        else:  # A step of the user's may keep counts of its own, so it is never probed.
            stream = open_loader(batches_of(source, batch_size or UNMEASURED_ROWS))
        run = Run(Epochs(stream, pipeline, shard), [tracked], progress)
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
        self,
        supervised: Supervised,
        loss_weight: Weigh | None,
        metrics: Metrics,
        pipeline: InputPipeline,
        step: UserStep | None,
    ) -> None:
        self.supervised = supervised
        self.metrics = metrics
        self.pipeline = pipeline
        self.step = step
        self._loss_weight = LossWeight(supervised, loss_weight)
        # A loss of the user's may compare the rows of a batch, so that halving it would change it.
        is_row_wise = supervised.loss is None or is_torch_loss(supervised.loss)
        self.backoff = Backoff() if is_row_wise else None
        self._user_step = user_step(self._call_step, metrics)

    def __call__(self, micro_batches: list[MicroBatch], state: State) -> StepResult:
        (batch,) = micro_batches
        if self.step is not None:
            weight = float(self._loss_weight(batch))
            return dataclasses.replace(self._user_step(micro_batches, state), weight=weight)
        if self.backoff is None or batch.chunk.rows is None:
            weight, output, target, losses = self._score(batch)
            self.metrics.update(output, target, batch.rows)
            return StepResult(losses, weight, batch.rows)

        whole = BatchRef(batch.chunk.data, batch.chunk.rows, batch.chunk.start or 0)

        def score(ref: BatchRef) -> tuple[float, Any, Any, Losses]:
            if ref is whole:
                return self._score(batch)
            return self._score(MicroBatch(*self.pipeline.stages(ref), count(ref.rows)))

        means = Means()
        total = 0.0
        for ref, (weight, output, target, losses) in self.backoff.run(score, whole):
            indices = positions(ref.places)
            is_sorted = batch.chunk.start is not None
            self.metrics.update(output, target, len(indices), indices if is_sorted else None)
            if ref is whole:
                return StepResult(losses, weight, batch.rows)
            means.add(losses, weight)
            total += weight
        return StepResult(means.values(), total, batch.rows)

    def _call_step(self, batch: Any) -> Any:
        assert self.step is not None
        with self.supervised.caller.precision():
            return self.step(batch)

    def _score(self, batch: MicroBatch) -> tuple[float, Any, Any, Losses]:
        """Return the weight, the output, the target for the metrics, and the losses."""
        weight = float(self._loss_weight(batch))
        exact = self._unrounded_target(batch)
        output, target, losses = self.forward(batch.inputs)
        return weight, output, target if exact is None else exact, losses

    def _unrounded_target(self, batch: MicroBatch) -> Any:
        """Return the target in float32, if the batch has it in 16 bits, where 1001 is 1000."""
        caller = self.supervised.caller
        if not (self.metrics.named and caller.floats and caller.floats.itemsize < 4):
            return None
        target = target_of(batch.inputs, self.supervised.loss)
        if isinstance(target, Tensor) and not target.is_floating_point():
            return None
        return Placer(caller.device, torch.float32)(target_of(batch.prepared, self.supervised.loss))

    def forward(self, inputs: Any) -> tuple[Any, Any, Losses]:
        """Return the output, the target and the losses of a batch that is on the device."""
        output, target, losses = self.supervised(inputs)
        if not losses and not self.metrics.named:
            raise TypeError(
                "In eval mode the model gives a list and no loss, as a detector does. Score that "
                "with metrics=, or with a step of your own: valid_step= in fit, step= in evaluate."
            )
        return output, target, losses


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
        with between_steps(run, scorer.step or scorer.supervised.loss):
            results = run_evaluation(run, scorer, self._loader, scorer.pipeline, [scorer.metrics])
        return {f"valid_{name}": value for name, value in results.items()}
