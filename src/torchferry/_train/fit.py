"""`fit`: the loop, with a supervised step."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from torchferry._base.options import check_callable, check_integer, optional_integer
from torchferry._batch.encoding import SameEncoding
from torchferry._batch.fields import Prepare, columns_used
from torchferry._convert.devices import Device, as_device
from torchferry._data.batches import batched
from torchferry._data.generators import Generators
from torchferry._data.open import open_loader
from torchferry._data.pipeline import InputPipeline
from torchferry._data.source import Reading, Shard, Stateful
from torchferry._model.caller import Call, Caller, check_model, parse_autocast, parse_prepare
from torchferry._model.discovery import find_modules
from torchferry._strategy import choose_strategy
from torchferry._strategy.ddp import Replica, WrappedReplica, wrappers_in
from torchferry._train.epochs import Epochs, Limits
from torchferry._train.evaluate import Scorer, Validation
from torchferry._train.hooks import Callback, check_callbacks, runs_user_code
from torchferry._train.loop import Loop, UserStep
from torchferry._train.loss_weight import LossWeight, Shares, Weigh
from torchferry._train.metrics import Metric, Metrics
from torchferry._train.optimizer import check_optimizers
from torchferry._train.parts import Parts
from torchferry._train.splitter import MicroBatchSize, Splitter, parse_micro_batch_size
from torchferry._train.state import Run, State
from torchferry._train.step import Trainer
from torchferry._train.supervised import Augment, Loss, Supervised, check_loss

_BATCH_SIZE = 64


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
    batch_size: int | None = None,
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
        loss: `loss(output, target)` gives the batch's mean or sum. `"model"` asks the model for it.
        optimizer: Built from the model's parameters. A list of them shares the one loss.
        epochs: The total, counting those of a resumed run.
        steps: The total of updates. With both limits, the first reached ends the run.
        valid: Data to evaluate each epoch, which gives `valid_loss` and `valid_<metric>`.
        metrics: torchmetrics objects, or functions of all validation `(outputs, targets)`.
        batch_size: For columns and Datasets, by default 64. Under `torchrun`, all ranks' rows.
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
            default is the denominator that the loss itself divides by.
        micro_batch_size: Split each batch into micro-batches of this many rows, for the same
            update. `"auto"` splits to spare padding. They are halved if memory runs out.
        augment: `augment(batch)` changes each training batch or micro-batch, on the device.
        valid_step: `evaluate`'s `step`, in place of the model call and the loss on `valid`.
    """
    limits = Limits.parse(epochs, steps)
    check_loss(loss)
    check_callable(augment=augment, valid_step=valid_step)
    if loss is None:
        raise TypeError('loss is None. Give a function of (output, target), or "model".')
    if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
        raise ValueError(f"clip_norm must be a positive number, not {clip_norm!r}.")
    if valid is None and (metrics or valid_prepare or valid_every_steps or valid_step):
        raise ValueError("metrics and valid_* are about validation data, so they need valid=.")
    optimizers = check_optimizers(optimizer)
    micro_batch_size = parse_micro_batch_size(micro_batch_size)
    batch_size = optional_integer("batch_size", batch_size)
    accumulate = check_integer("accumulate", accumulate)
    callbacks = check_callbacks(callbacks)
    precision = parse_autocast(autocast)
    device = as_device(device)
    strategy = choose_strategy()

    # The data. Frames must have the same columns and categories in training and validation.
    encoding = SameEncoding("the training data")
    size = batch_size or _BATCH_SIZE
    columns = None if callbacks else columns_used(prepare)  # A callback may read `state.batch`.
    reading = Reading(prepare is not None, is_training=True, batch_size=batch_size, columns=columns)
    source = open_loader(
        batched(data, size, reading, encoding, shuffle=shuffle, drop_last=drop_last)
    )
    caller = Caller(check_model(model, call), call, device, precision)
    supervised = Supervised(caller, loss, augment)
    weigh = LossWeight(supervised, loss_weight)
    if valid is not None:
        valid_prepare = valid_prepare or prepare
        reading = Reading(bool(valid_prepare), columns=columns_used(valid_prepare))
        valid = batched(valid, size, reading, encoding)
        encoding = SameEncoding("the first batch of valid") if valid_prepare else encoding
        place = caller.placer(same_encoding=encoding)
        pipeline = InputPipeline(parse_prepare(valid_prepare), place, caller.device)
        scored = supervised if valid_step is None else Supervised(caller, None)
        tracked = Metrics(metrics, caller.device, strategy)
        scorer = Scorer(LossWeight(scored, loss_weight), tracked, pipeline, valid_step)
        callbacks.insert(0, Validation(scorer, valid, valid_every_steps))
    place = caller.placer(same_encoding=None if valid is None else encoding)
    pipeline = InputPipeline(parse_prepare(prepare), place, caller.device)
    splitter = None
    if micro_batch_size is not None:
        splitter = Splitter(micro_batch_size, weigh, pipeline, source.traits)
    shard = Shard(strategy, "lockstep", has_target=True)
    is_data_fixed = not any(map(runs_user_code, callbacks))
    stream = Epochs(source, pipeline, shard, accumulate, splitter, is_data_fixed)

    # What is trained, and the step.
    scaler = _loss_scaler(precision, optimizers, caller.device)
    parts = Parts(_named_parts(caller, loss, augment, optimizers, scaler), device)
    if strategy.world_size == 1 or wrappers_in(parts.modules):
        replica = Replica(strategy, parts.named_modules)
    else:
        replica = WrappedReplica(strategy, parts.modules, parts.loose_weights(), bool(splitter))
    options = {"model": model, "call": call, "loss": loss, "loss_weight": loss_weight}
    options |= {"prepare": prepare, "augment": augment}
    options |= {"accumulate": accumulate, "clip_norm": clip_norm}
    run = Run(stream, callbacks, progress, parts, replica, loss=loss, options=options, valid=valid)
    may_join = accumulate > 1 or splitter is not None or strategy.world_size > 1
    shares = Shares(weigh, None if prepare or augment else source, strategy, may_join)
    trainer = Trainer(run, supervised, shares, splitter, scaler, clip_norm)
    with torch.enable_grad(), closing(stream):
        return Loop(trainer, run).run(limits)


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
    """Return all that has state, under its name in the checkpoint format."""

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
