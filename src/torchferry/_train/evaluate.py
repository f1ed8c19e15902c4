"""`evaluate`, and the validation of `fit`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchferry._base.options import check_callable, optional_integer
from torchferry._batch.fields import Marked, Prepare, columns_used
from torchferry._batch.index import count, positions
from torchferry._batch.placing import Placer, Send, is_field
from torchferry._convert.devices import Device, as_device
from torchferry._convert.move import to_cpu
from torchferry._data.batches import batches_of
from torchferry._data.blocks import Blocks
from torchferry._data.epochs import Batch, Epochs
from torchferry._data.generators import preserving_generators
from torchferry._data.iterable import IterableSource
from torchferry._data.open import open_loader, open_source
from torchferry._data.pipeline import InputPipeline
from torchferry._data.plan import plan
from torchferry._data.source import (
    BatchRef,
    Chunk,
    IndexedSource,
    Reading,
    Shard,
    StreamSource,
    announced,
)
from torchferry._data.windows import Windows
from torchferry._model.backoff import Backoff
from torchferry._model.calibration import Calibrator
from torchferry._model.caller import Call, Caller, read_autocast, read_model, read_prepare
from torchferry._model.discovery import find_modules
from torchferry._model.probe import fork_rng
from torchferry._model.sizing import UNMEASURED_ROWS
from torchferry._strategy import choose_strategy
from torchferry._train.loop import Loop, Step, observing
from torchferry._train.loss_weight import LossWeight, Weigh
from torchferry._train.means import Means
from torchferry._train.metrics import Metric, Metrics
from torchferry._train.parts import Parts
from torchferry._train.periodic import Periodic, UserStep, check_reusable
from torchferry._train.state import State, run_of
from torchferry._train.supervised import Loss, Supervised, check_loss, target_of
from torchferry.tree._walk import apply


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
    """The loss and the metrics over all rows, in eval mode and without gradients.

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
    batch_size, prepare = optional_integer("batch_size", batch_size), read_prepare(prepare)
    strategy, reading = choose_strategy(distributed), Reading(bool(prepare), batch_size=batch_size)
    if step is None:  # A step can reach the whole batch.
        reading = reading._replace(columns=columns_used(prepare))
    source, shard = open_source(data, reading), Shard(strategy, has_target=True)
    caller = Caller(read_model(model, call), call, as_device(device), read_autocast(autocast))
    tracked, supervised = Metrics(metrics, caller.device, strategy), Supervised(caller, loss)
    weigh = LossWeight(supervised, loss_weight)
    scoring = Scoring(supervised, weigh, tracked, prepare, uses_model=step is None)

    modules = [*caller.modules, *find_modules(step, loss)]
    with fork_rng(), observing(modules, strategy), preserving_generators(data):
        if isinstance(source, StreamSource) and not isinstance(source, Windows):
            stream = open_loader(data)
        elif batch_size is None and step is None:
            calibrator = Calibrator(caller, scoring.pipeline, scoring.forward)
            blocks = Blocks(source, shard, reading)
            stream = _Planned(plan(blocks, calibrator.batching, strategy), blocks.indexed)
            scoring.allow_any_batching()
        else:  # A step of the user's may keep counts of its own, so it is never probed.
            stream = open_loader(batches_of(source, batch_size or UNMEASURED_ROWS))
        scoring.read_from(stream)
        epochs = Epochs(stream, scoring.pipeline, shard)
        run_step = scoring if step is None else _custom(step, scoring)
        return Loop(run_step, epochs, Parts(), [tracked], progress).run(1).metrics


class _Planned(IterableSource):
    """This rank's tasks, as a stream. Those of an indexed source are all known at once."""

    def __init__(self, tasks: Iterable[BatchRef], indexed: IndexedSource | None) -> None:
        tasks = tasks if indexed is None else list(tasks)
        super().__init__(
            tasks, is_fresh=True, reads_lazily=True, is_prefetch_safe=False, resumes="seek"
        )
        self._indexed = indexed

    def chunks(self, shard: Shard, epoch: int | None = None, skip: int = 0) -> Iterator[Chunk]:
        return announced(Chunk(task.source, task.rows, start=task.start) for task in self.loader)

    def length(self, shard: Shard) -> int | None:
        return self.traits.length

    def targets(self) -> Any:
        return None if self._indexed is None else self._indexed.targets()

    def state_dict(self) -> Any:
        return []


class Scoring:
    """The step that computes the losses and feeds the metrics, and the pipeline that feeds it."""

    def __init__(
        self,
        supervised: Supervised,
        weigh: LossWeight,
        tracked: Metrics,
        prepare: Prepare | None,
        uses_model: bool = True,
    ) -> None:
        self.supervised, self._weigh, self.tracked = supervised, weigh, tracked
        device, floats = supervised.caller.device, supervised.caller.floats
        self._place = supervised.caller.placer(same_encoding=supervised.same_encoding)
        self._weighs_rows = False
        # The loss needs targets in the weights' dtype, but in 16 bits a target of 1001 is 1000.
        self._sends_target_twice = uses_model and bool(
            tracked.named and floats and floats.itemsize < 4
        )
        place = self._place_with_exact_target if self._sends_target_twice else self._place
        self.pipeline = InputPipeline(prepare, place, device)
        # A loss of the user's may compare the rows of a batch, so that halving it would change it.
        loss = supervised.loss
        is_row_wise = loss is None or getattr(loss, "__module__", "").startswith("torch.")
        self._backoff = Backoff() if is_row_wise else None

    def allow_any_batching(self) -> None:
        """The user has left the batches to us."""
        self._backoff = Backoff()

    def read_from(self, source: StreamSource) -> None:
        is_as_read = self.pipeline.prepare is None
        self._weighs_rows = is_as_read and self._weigh.is_rows(source.targets())

    def weight_of(self, prepared: Any, inputs: Any, rows: int) -> float:
        if self._weighs_rows:
            return rows
        return float(self._weigh(prepared, inputs[0] if self._sends_target_twice else inputs, rows))

    def _place_with_exact_target(self, batch: Any, send: Send) -> Any:
        exact = apply(_in_32_bits, target_of(batch, self.supervised.loss), is_field)
        return self._place((batch, exact), send)

    def forward(self, inputs: Any) -> tuple[Any, Any, dict[str, Tensor]]:
        batch, exact = inputs if self._sends_target_twice else (inputs, None)
        output, target, losses = self.supervised(batch)
        if not losses and not self.tracked.named:
            raise TypeError(
                "In eval mode the model gives a list and no loss, as a detector does. Score that "
                "with metrics=, or with a step of your own: valid_step= in fit, step= in evaluate."
            )
        is_unrounded = isinstance(target, Tensor) and not target.is_floating_point()
        return output, target if exact is None or is_unrounded else exact, losses

    def __call__(self, batches: list[Batch], state: State) -> dict[str, Any]:
        (batch,), run = batches, run_of(state)
        if self._backoff is None or batch.chunk.rows is None:
            run.weight = self.weight_of(batch.prepared, batch.inputs, batch.rows)
            output, target, losses = self.forward(batch.inputs)
            self.tracked.update(output, target, batch.rows)
            return losses
        whole = BatchRef(batch.chunk.data, batch.chunk.rows, batch.chunk.start or 0)

        def compute(piece: BatchRef) -> tuple[float, tuple[Any, Any, dict[str, Tensor]]]:
            if piece is whole:
                weight = self.weight_of(batch.prepared, batch.inputs, batch.rows)
                return weight, self.forward(batch.inputs)
            inputs = self.pipeline.load(piece)
            on_host = to_cpu(inputs[0] if self._sends_target_twice else inputs)
            return self.weight_of(on_host, inputs, count(piece.rows)), self.forward(inputs)

        means, run.weight = Means(), 0
        for piece, (weight, (output, target, losses)) in self._backoff.run(compute, whole):
            places = None if batch.chunk.start is None else positions(piece.places)
            self.tracked.update(output, target, count(piece.rows), places)
            run.weight += weight
            if piece is whole:
                return losses
            means.add(losses, weight)
        return means.values()


def _in_32_bits(leaf: Any) -> Marked:
    return leaf if type(leaf) is Marked else Marked(Placer(None, torch.float32)(leaf), move=True)


def _custom(step: UserStep, scoring: Scoring) -> Step:
    def run(batches: list[Batch], state: State) -> Any:
        (batch,) = batches
        run_of(state).weight = scoring.weight_of(batch.prepared, batch.inputs, batch.rows)
        with scoring.supervised.caller.precision():
            results = step(state.device_batch)
        return scoring.tracked.update_from(results, batch.rows)

    return run


class Validation(Periodic):
    """`evaluate` as a callback, with the model call of its `fit`. Checkpoints hold its name."""

    def __init__(
        self,
        scoring: Scoring,
        loader: Iterable[Any],
        every_steps: int | None,
        step: UserStep | None = None,
    ) -> None:
        super().__init__(every_steps)
        check_reusable(loader)
        self._scoring, self._loader, self._step = scoring, loader, step

    def _added_metrics(self) -> list[str] | None:
        names = [f"valid_{name}" for name in ("loss", *self._scoring.tracked.named)]
        return names if self._step is None else None

    def _results(self, state: State) -> Mapping[str, Any]:
        run, scoring = run_of(state), self._scoring
        scoring.read_from(open_loader(self._loader))
        step = scoring if self._step is None else _custom(self._step, scoring)
        with run.observing(self._step or scoring.supervised.loss):
            results = run.evaluate(step, self._loader, scoring.pipeline, [scoring.tracked])
        return {f"valid_{name}": value for name, value in results.items()}
