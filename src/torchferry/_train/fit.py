"""`fit`: the loop, with a supervised step."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from torchferry._base.options import check_callable, check_integer
from torchferry._batch.encoding import SameEncoding
from torchferry._batch.fields import Prepare, columns_used
from torchferry._convert.devices import Device, as_device
from torchferry._data.batches import batched
from torchferry._data.epochs import Epochs
from torchferry._data.generators import Generators
from torchferry._data.open import open_loader
from torchferry._data.pipeline import InputPipeline
from torchferry._data.source import Reading, Shard, Stateful
from torchferry._model.caller import Call, Caller, read_autocast, read_model, read_prepare
from torchferry._model.discovery import find_modules
from torchferry._strategy import choose_strategy
from torchferry._train.backward import Augment, Backward, BackwardInPieces, probe_of
from torchferry._train.evaluate import Scoring, Validation
from torchferry._train.hooks import Callback, check_callbacks
from torchferry._train.loop import Loop, read_limits
from torchferry._train.loss_weight import LossWeight, Weigh, Weigher
from torchferry._train.metrics import Metric, Metrics
from torchferry._train.micro_batches import (
    Cutter,
    EpochsInPieces,
    MicroBatchSize,
    read_micro_batch_size,
)
from torchferry._train.optimizer import read_optimizers
from torchferry._train.parts import Parts
from torchferry._train.periodic import UserStep
from torchferry._train.state import ExpectedMetrics, State
from torchferry._train.step import Update
from torchferry._train.supervised import Loss, Supervised, check_loss


class _Default(int):
    """A default that can be told from the same number given."""


DEFAULT_SIZE = _Default(64)


def fit(
    model: Any,
    data: Any,
    *,
    loss: Loss,
    optimizer: Optimizer | Sequence[Optimizer],
    epochs: int | None = None,
    steps: int | None = None,
    valid: Any = None,
    metrics: Mapping[str, Metric] | None = None,
    batch_size: int = DEFAULT_SIZE,
    shuffle: bool = True,
    device: Device = "auto",
    prepare: Prepare | None = None,
    call: Call | None = None,
    accumulate: int = 1,
    clip_norm: float | None = None,
    autocast: Any = None,
    drop_last: bool = False,
    valid_prepare: Prepare | None = None,
    valid_every_steps: int | None = None,
    callbacks: Iterable[Callback] = (),
    progress: bool | None = None,
    loss_weight: Weigh | None = None,
    micro_batch_size: MicroBatchSize | None = None,
    augment: Augment | None = None,
    valid_step: UserStep | None = None,
) -> State:
    """Train a model. With a `Checkpoint`, running the same call again resumes it, bit for bit.

    >>> from torch import nn
    >>> model, x = nn.Linear(1, 1), torch.rand(100, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    >>> state = fit(model, (x, 2 * x), loss=nn.MSELoss(), optimizer=optimizer, epochs=50)
    >>> state.steps_done, state.history[-1]["loss"] < 1e-3
    (100, True)

    Args:
        model: A module, or a function that runs modules.
        data: Columns, a Dataset or a loader. A batch is `(inputs, target)`, or has `"labels"`.
        loss: `loss(output, target)` gives the batch's mean. `"model"` asks the model for it.
        optimizer: Built from the model's parameters. A list of them shares the one loss.
        epochs: The total, counting those of a resumed run.
        steps: The total of updates. With both limits, the first reached ends the run.
        valid: Data to evaluate each epoch, which gives `valid_loss` and `valid_<metric>`.
        metrics: torchmetrics objects, or functions of all validation `(outputs, targets)`.
        batch_size: For columns and Datasets. Under `torchrun`, the rows of all ranks together.
        shuffle: For columns and Datasets.
        device: Where the model is moved and trained.
        prepare: Reshapes or tokenizes each batch on the host.
        call: `call(model, inputs)` replaces the rule that spreads tuples and mappings.
        accumulate: Batches in one update, weighted by `loss_weight`.
        clip_norm: The largest norm of all gradients together.
        autocast: `"bfloat16"`, or `"float16"`, which also scales the loss.
        drop_last: Leave out each epoch's short last batch. For columns and Datasets.
        valid_prepare: `prepare` for `valid`, if its layout differs.
        valid_every_steps: Evaluate this often, and not each epoch.
        callbacks: Objects with `on_*` methods, such as those in `ferry.callbacks`.
        progress: `None` shows progress once the work has taken a second.
        loss_weight: `loss_weight(batch)` is the denominator of a prepared batch's mean loss. The
            default is right for torch's cross-entropy and Hugging Face's losses, and else the rows.
        micro_batch_size: Run each batch in pieces of this many rows, for the same update. With
            `"auto"` they are cut to spare padding. They are halved if memory runs out.
        augment: `augment(batch)` changes each training batch or piece, on the device.
        valid_step: `evaluate`'s `step`, in place of the model call and the loss on `valid`.
    """
    epochs, steps = read_limits(epochs, steps)
    check_loss(loss)
    _check_options(loss, clip_norm)
    check_callable(augment=augment, valid_step=valid_step)
    if valid is None and (metrics or valid_prepare or valid_every_steps or valid_step):
        raise ValueError("metrics and valid_* are about validation data, so they need valid=.")
    optimizers, piece_size = read_optimizers(optimizer), read_micro_batch_size(micro_batch_size)
    given_size = None if batch_size is DEFAULT_SIZE else batch_size
    batch_size = check_integer("batch_size", batch_size)
    accumulate = check_integer("accumulate", accumulate)
    callbacks, strategy = check_callbacks(callbacks), choose_strategy()
    precision, target = read_autocast(autocast), as_device(device)
    same_encoding = SameEncoding("the training data")
    order = {"shuffle": shuffle, "drop_last": drop_last}
    columns = None if callbacks else columns_used(prepare)  # A callback may read `state.batch`.
    reading = Reading(prepare is not None, is_training=True, batch_size=given_size, columns=columns)
    loader = batched(data, batch_size, reading, same_encoding, **order)

    caller = Caller(read_model(model, call), call, target, precision)
    supervised = Supervised(caller, loss)
    weigh = LossWeight(supervised, loss_weight)
    if valid is not None:
        columns = columns_used(valid_prepare or prepare)
        reading = Reading(bool(prepare or valid_prepare), columns=columns)
        held_out = batched(valid, batch_size, reading, same_encoding)
        supervised.same_encoding = (
            same_encoding.after_prepare() if reading.is_raw else same_encoding
        )
        tracked = Metrics(metrics, caller.device, strategy)
        scoring = Scoring(
            supervised,
            weigh if valid_step is None else LossWeight(Supervised(caller, None), loss_weight),
            tracked,
            read_prepare(valid_prepare or prepare),
            uses_model=valid_step is None,
        )
        callbacks.insert(0, Validation(scoring, held_out, valid_every_steps, valid_step))

    scaler = _loss_scaler(precision, optimizers, caller.device)
    parts = Parts(_named_parts(caller, loss, augment, optimizers, scaler), target)
    strategy.wrap(parts.named_modules, parts.free_weights())
    source = open_loader(loader)
    weigher = Weigher(weigh, None if prepare or augment else source, strategy)
    place = caller.placer(same_encoding=supervised.same_encoding)
    pipeline = InputPipeline(read_prepare(prepare), place, caller.device)
    shard = Shard(strategy, "lockstep", has_target=True)
    if piece_size is None:
        stream = Epochs(source, pipeline, shard, accumulate)
        backward = Backward(supervised, weigher, strategy, scaler, augment)
    else:
        cutter = Cutter(piece_size, caller, pipeline, probe_of(supervised, augment))
        stream = EpochsInPieces(source, pipeline, shard, accumulate, cutter)
        backward = BackwardInPieces(supervised, weigher, strategy, scaler, augment, stream)

    update = Update(backward, parts, clip_norm)
    own = ExpectedMetrics(["loss"], not getattr(loss, "__module__", "").startswith("torch."))
    loop = Loop(update, stream, parts, callbacks, progress, step_metrics=own, guards_weights=True)
    with torch.enable_grad(), closing(stream):
        return loop.run(epochs, steps)


def _loss_scaler(
    precision: torch.dtype | None, optimizers: list[Optimizer], device: torch.device | None
) -> torch.GradScaler | None:
    if precision != torch.float16:
        return None
    if isinstance(optimizers[0], LBFGS):
        raise ValueError('LBFGS cannot work with loss scaling. Use autocast="bfloat16".')
    return torch.GradScaler(device.type if device else "cpu")


def _named_parts(
    caller: Caller,
    loss: Loss,
    augment: Augment | None,
    optimizers: list[Optimizer],
    scaler: torch.GradScaler | None,
) -> dict[str, Stateful]:
    """The names are those of the checkpoint format."""

    def numbered(name: str, parts: Iterable[Stateful]) -> dict[str, Stateful]:
        return {f"{name}_{number}" if number else name: p for number, p in enumerate(parts)}

    heads = [m for m in find_modules(loss) if m.state_dict() and m not in caller.modules]
    augmenters: list[Any] = [augment] if getattr(augment, "state_dict", dict)() else []
    generators = Generators(augment)
    return {
        **numbered("model", caller.modules),
        **numbered("optimizer", optimizers),
        **numbered("loss", heads),
        **numbered("augment", augmenters),
        **numbered("augment_generators", [generators] if generators.found else []),
        **numbered("scaler", [scaler] if scaler else []),
    }


def _check_options(loss: Loss, clip_norm: float | None) -> None:
    if loss is None:
        raise TypeError('loss is None. Give a function of (output, target), or "model".')
    if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
        raise ValueError(f"clip_norm must be a positive number, not {clip_norm!r}.")
