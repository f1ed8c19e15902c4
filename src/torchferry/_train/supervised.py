"""From a batch of inputs and targets to an output and its losses."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchferry._batch.rows import split_labels
from torchferry._convert.move import move_module
from torchferry._convert.values import is_text
from torchferry._model.caller import Caller
from torchferry._model.modes import EvalMode
from torchferry._strategy.ddp import Losses
from torchferry._train.denominators import LossWatch
from torchferry._train.epochs import MicroBatch
from torchferry.tree import leaves

Loss = Callable[[Any, Any], Any] | str
Augment = Callable[[Any], Any]

# Labels from a frame often have these dtypes, which torch's losses refuse.
_NARROW_INTEGERS = (torch.int8, torch.int16, torch.int32)
_DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div")


def is_torch_loss(loss: Loss | None) -> bool:
    """Whether this is one of torch's own losses, which give one number and treat rows alike."""
    loss = loss.func if isinstance(loss, functools.partial) else loss
    return getattr(getattr(loss, "forward", loss), "__module__", "").startswith("torch.nn.")


def check_loss(loss: Loss | None) -> None:
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}. Pass an instance of it.")
    if loss is not None and loss != "model" and not callable(loss):
        raise TypeError(f'loss must be a function of (output, target) or "model", not {loss!r}.')


class Supervised:
    """A model with its loss: the forward pass of `fit` and `evaluate`."""

    def __init__(self, caller: Caller, loss: Loss | None, augment: Augment | None = None) -> None:
        self.caller = caller
        self.loss = loss
        self._augment = augment
        self._is_torch_loss = is_torch_loss(loss)
        self._are_shapes_checked = False
        for module in (loss, augment):
            if isinstance(module, nn.Module) and caller.device is not None:
                move_module(module, caller.device)

    def __call__(self, batch: Any, watch: LossWatch | None = None) -> tuple[Any, Any, Losses]:
        """Return the output, the target and the losses of a batch that is on the device.

        The losses are computed within `watch`.
        """
        try:
            if isinstance(self.loss, str):
                inputs, target = _with_target(batch)
                with watch or nullcontext():
                    output = self.caller(inputs)
                    is_detection = type(output) is list and not torch.is_grad_enabled()
                    losses = {} if is_detection else _losses(output, "The model")
                return _logits(output), target, losses
            inputs, target = _inputs_and_target(batch)
            if isinstance(target, Tensor) and target.dtype in _NARROW_INTEGERS:
                target = target.long()
            elif _is_among(target, inputs):  # The model may write into its input.
                target = target.clone()
            output = _logits(self.caller(inputs))
            if watch is None:
                return output, target, self.losses(output, target)
            with watch:
                return output, target, self.losses(output, target)
        except (AttributeError, TypeError) as error:
            if is_text(target := target_of(batch, self.loss)) and len(target):
                raise TypeError(
                    f"The labels are text, such as {target[0]!r:.60}, and the batch failed with: "
                    f"{error}. A loss needs the numbers of the classes: in prepare=, map each name "
                    "to its place in sorted(set(names)). ferry.finetune does that itself."
                ) from error
            raise

    def losses(self, output: Any, target: Any) -> Losses:
        """Call the loss function, which may not pair a column of outputs with a row of targets."""
        if not callable(self.loss):
            return {}
        if not self._are_shapes_checked and may_broadcast(output, target):
            if self._is_torch_loss:
                target = target.reshape(output.shape)
            elif output.numel() > 1:
                with self.caller.precision(), BroadcastGuard("loss", output, target):
                    result = self.loss(output, target)
                self._are_shapes_checked = True
                return _losses(result, "loss")
        if self.caller.autocast is None:  # An empty context shows in the step of a small model.
            return _losses(self.loss(output, target), "loss")
        with self.caller.precision():
            result = self.loss(output, target)
        return _losses(result, "loss")

    def augment(self, micro_batches: list[MicroBatch]) -> None:
        """Replace the contents of each micro-batch by what the user's `augment` makes of them."""
        for each in micro_batches if self._augment else ():
            each.prepared = each.inputs = self._augmented(each.inputs)

    def _augmented(self, batch: Any) -> Any:
        if self._augment is not None and (batch := self._augment(batch)) is None:
            raise TypeError("augment returned None. It must return the batch, with its target.")
        return batch

    def probe(self, batch: Any) -> Losses:
        """Run a training batch forward without changing the model."""
        with EvalMode(self.caller.modules), torch.no_grad():
            return self(self._augmented(batch))[2]


def target_of(batch: Any, loss: Loss | None) -> Any:
    """Return the target that `loss` would get from this batch."""
    return (_with_target(batch) if isinstance(loss, str) else _inputs_and_target(batch))[1]


def _is_among(target: Any, inputs: Any) -> bool:
    if not isinstance(target, Tensor):
        return False
    if isinstance(inputs, Tensor):
        return inputs is target
    return any(part is target for part in leaves(inputs))


def _inputs_and_target(batch: Any) -> tuple[Any, Any]:
    pair = batch if type(batch) is tuple else split_labels(batch)
    if isinstance(pair, tuple | list) and len(pair) == 2:
        return pair[0], pair[1]
    found = f"a {type(batch).__name__}"
    fields = "(0, 1), 2"
    if isinstance(batch, Mapping):
        found += f" with keys {list(batch)}"
        *inputs, target = batch if len(batch) > 1 else ("x", "y")
        fields = f"{inputs[0] if len(inputs) == 1 else tuple(inputs)!r}, {target!r}"
    elif isinstance(batch, tuple | list):
        found += f" of {len(batch)} items"
    raise ValueError(
        f'A batch must be (inputs, target), or a mapping with "labels", but it is {found}. '
        f"Pick and group its fields with prepare=, as in ferry.prepare_batch({fields})."
    )


def _with_target(batch: Any) -> tuple[Any, Any]:
    """Return the inputs of a model that computes its own loss, and the target among them."""
    if isinstance(batch, Mapping):
        return batch, batch.get("labels")
    if not isinstance(batch, tuple | list) or len(batch) != 2 or is_text(batch):
        return batch, None
    inputs, target = _inputs_and_target(batch)
    if isinstance(inputs, Mapping):
        return {**inputs, "labels": target}, target
    return (*inputs, target) if type(inputs) is tuple else (inputs, target), target


def _member(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _logits(output: Any) -> Any:
    logits = None if type(output) is Tensor else _member(output, "logits")
    return output if logits is None else logits


def _losses(result: Any, source: str) -> Losses:
    """Return the named losses in what a loss function or a model gave."""
    if isinstance(result, Tensor):
        if not result.ndim:
            return {"loss": result}
        losses = {"loss": result}
    elif (loss := _member(result, "loss")) is not None:
        named = result.items() if isinstance(result, Mapping) else ()
        losses = {"loss": loss} | {k: v for k, v in named if isinstance(v, Tensor) and not v.ndim}
    elif isinstance(result, Mapping) and result:
        losses = dict(result)
    else:
        # A model's tuple begins with its loss. Of a loss function's, the rest would be dropped.
        is_first = isinstance(result, tuple) and result and source != "loss"
        losses = {"loss": result[0] if is_first else result}
    for name, value in losses.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            is_tensor = isinstance(value, Tensor)
            found = f"of shape {tuple(value.shape)}" if is_tensor else f"as {value!r:.60}"
            raise TypeError(
                f"{source} gave {name!r} {found}, but a loss is a tensor of one number: the mean "
                "over the batch. Give several as a dict. A model that computes its own needs "
                'the target in the batch: in a mapping, under "labels".'
            )
        if value.ndim:
            losses[name] = value.reshape(())
    if "loss" not in losses:
        first, *others = losses.values()
        losses = {"loss": sum(others, first), **losses}
    return losses


def may_broadcast(output: Any, target: Any) -> bool:
    """Whether the shape of one is that of the other with a last axis of size one."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return False
    first = output.shape
    second = target.shape
    return first == (*second, 1) or second == (*first, 1)


class BroadcastGuard(TorchFunctionMode):
    """Raises if the function called `name` pairs every output with every target."""

    def __init__(self, name: str, output: Tensor, target: Tensor) -> None:
        super().__init__()
        # What is computed from the output alone, or the target alone, has its shape beside it.
        self._origins = {id(output): (output, output.shape), id(target): (target, target.shape)}
        self._size = output.numel()
        self._message = (
            f"{name} broadcasts an output of shape {tuple(output.shape)} against a target of shape "
            f"{tuple(target.shape)}, comparing each row with all others. Give them one shape, as "
            "target.view_as(output) does."
        )

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        known = [self._origins[id(arg)] for arg in args if id(arg) in self._origins]
        origins = {shape for _, shape in known}
        # Axes that the function itself added are meant, as in a pairwise ranking loss.
        are_paired = len(origins) > 1 and all(tensor.shape == shape for tensor, shape in known)
        if are_paired and getattr(func, "__name__", None) in _DISTANCES:
            raise ValueError(self._message)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and len(origins) == 1:
            self._origins[id(result)] = result, origins.pop()
        elif isinstance(result, Tensor) and are_paired and result.numel() > self._size:
            raise ValueError(self._message)
        return result
