"""`evaluate`, and the validation of `fit`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchferry._base.options import check_callable, optional_number
from torchferry._batch.fields import Marked
from torchferry._batch.index import Index
from torchferry._batch.placing import Placer, is_whole
from torchferry._convert.devices import Device, as_device
from torchferry._data.batches import Batches
from torchferry._data.columns import Rows
from torchferry._data.open import open_rows
from torchferry._data.pipeline import Feed, Step
from torchferry._model.caller import (
    Call,
    Caller,
    Prepare,
    read_autocast,
    read_model,
    read_prepare,
)
from torchferry._model.discovery import find_modules
from torchferry._model.probe import traceless
from torchferry._model.sizing import PROBE_ROWS, UNMEASURED_ROWS, measure, sizer_for
from torchferry._strategy.group import from_main, world_size
from torchferry._train.metrics import Metrics
from torchferry._train.supervised import Loss, Supervised, check_loss, target_of
from torchferry.callbacks._periodic import Evaluate, observing, run_pass
from torchferry.tree._walk import apply


def evaluate(
    model: Any,
    data: Any,
    *,
    loss: Loss | None = None,
    metrics: Mapping[str, Any] | None = None,
    step: Step | None = None,
    batch_size: int | None = None,
    device: Device = None,
    prepare: Prepare | None = None,
    call: Call | None = None,
    autocast: Any = None,
    distributed: bool = True,
    progress: bool | None = None,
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
    batch_size, prepare = optional_number("batch_size", batch_size), read_prepare(prepare)
    shared = distributed and world_size() > 1
    rows = open_rows(data, keep_frames=prepare is not None)
    caller = Caller(read_model(model, call), call, as_device(device), read_autocast(autocast))
    place, supervised = Placer(caller.device, caller.floats), Supervised(caller, loss)
    tracked = Metrics(metrics, caller.device, shared)
    with observing([*caller.modules, *find_modules(step, loss)], shared, data):
        if rows is not None and batch_size is None:
            # A step of the user's may keep counts of its own, so it is never probed.
            size = UNMEASURED_ROWS if step else _batch_size(rows, supervised, prepare, place)
            batch_size = from_main(lambda: size) if shared else size
        loader = data if rows is None else Batches(rows, batch_size or 1)
        if step is None:
            step = scoring = _Scoring(supervised, tracked)
            prepare = scoring.preparing(prepare)
        else:
            step = _custom(step, caller, tracked)
        feed = Feed(loader, prepare, place, for_model=True, shared=shared, in_step=False)
        return run_pass(step, feed, [tracked], progress)


def _batch_size(rows: Rows, supervised: Supervised, prepare: Prepare | None, place: Placer) -> int:
    def load(index: Index) -> Any:
        batch = rows.take(index)
        return place(batch if prepare is None else prepare(batch))

    if rows.rows <= PROBE_ROWS:
        return PROBE_ROWS
    caller = supervised.caller
    try:
        with traceless():
            cost = measure(rows, load, supervised, caller.modules)
    except Exception:  # If the fault is not the measuring, the first real batch will show it.
        cost = None
    # These rows are not sorted, so any batch may be padded to the longest of them.
    longest = int(rows.lengths(slice(0, rows.rows)).max()) if rows.varies else None
    return sizer_for(cost, caller.modules, caller.device)(longest)


class _Scoring:
    """The step that computes the losses and feeds the metrics."""

    def __init__(self, supervised: Supervised, tracked: Metrics) -> None:
        self._supervised, self._tracked = supervised, tracked
        # The loss needs targets in the weights' dtype, but in 16 bits a target of 1001 is 1000.
        floats = supervised.caller.floats
        self._sends_target_twice = bool(tracked.named and floats and floats.itemsize < 4)

    def preparing(self, prepare: Prepare | None) -> Prepare | None:
        """The `prepare` that goes with this step."""

        def with_exact_target(batch: Any) -> Any:
            batch = batch if prepare is None else prepare(batch)
            return batch, apply(_in_32_bits, target_of(batch, self._supervised.loss), is_whole)

        return with_exact_target if self._sends_target_twice else prepare

    def __call__(self, batch: Any) -> dict[str, Any]:
        batch, exact = batch if self._sends_target_twice else (batch, None)
        output, target, losses = self._supervised(batch)
        is_unrounded = isinstance(target, Tensor) and not target.is_floating_point()
        self._tracked.update(output, target if exact is None or is_unrounded else exact)
        return losses


def _in_32_bits(leaf: Any) -> Marked:
    return leaf if type(leaf) is Marked else Marked(Placer(None, torch.float32)(leaf), move=True)


def _custom(step: Step, caller: Caller, tracked: Metrics) -> Step:
    def run(batch: Any) -> Any:
        with caller.precision():
            results = step(batch)
        if not tracked.named:
            return results
        if not isinstance(results, Mapping) or not results.keys() >= {"output", "target"}:
            raise ValueError('With metrics=, step must return a dict with "output" and "target".')
        tracked.update(results["output"], results["target"])
        return {key: value for key, value in results.items() if key not in ("output", "target")}

    return run


class Validation(Evaluate):
    """`evaluate` as a callback, with the model call of the `fit` that it is part of."""

    def __init__(
        self,
        supervised: Supervised,
        loader: Iterable[Any],
        tracked: Metrics,
        prepare: Prepare | None,
        every_steps: int | None,
    ) -> None:
        self._scoring = _Scoring(supervised, tracked)
        super().__init__(
            self._scoring, loader, every_steps=every_steps, callbacks=[tracked], prepare=prepare
        )

    def _open_feed(self, training: Feed) -> Feed:
        prepare, place = self._scoring.preparing(self._prepare or training.prepare), training.place
        return Feed(
            self._loader, prepare, place, for_model=True, shared=training.shared, in_step=False
        )
