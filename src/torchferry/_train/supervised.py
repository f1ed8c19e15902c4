"""From a batch of inputs and targets to an output and its losses."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchferry._batch.encoding import SameEncoding
from torchferry._batch.rows import split_labels
from torchferry._convert.move import move_module
from torchferry._convert.values import is_text
from torchferry._model.caller import Caller
from torchferry._train.broadcast import call_watching, may_broadcast
from torchferry.tree import leaves

Loss = Callable[[Any, Any], Any] | str

# Labels from a frame often have these dtypes, which torch's losses refuse.
_NARROW_INTEGERS = (torch.int8, torch.int16, torch.int32)


def check_loss(loss: Loss | None) -> None:
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}. Pass an instance of it.")
    if loss is not None and loss != "model" and not callable(loss):
        raise TypeError(f'loss must be a function of (output, target) or "model", not {loss!r}.')
    options = loss.keywords if isinstance(loss, functools.partial) else {}
    if getattr(loss, "reduction", options.get("reduction")) == "sum":
        warnings.warn(
            'The loss has reduction="sum" but is taken for a mean over the batch, so reported '
            'losses, and updates that join batches, depend on the batch size. Use "mean".',
            stacklevel=3,
        )


class Supervised:
    """A model with its loss: the forward pass of `fit` and `evaluate`."""

    def __init__(self, caller: Caller, loss: Loss | None) -> None:
        self.caller, self.loss = caller, loss
        # torch's own losses warn of a broadcast themselves.
        self._watches = not getattr(loss, "__module__", "").startswith("torch.")
        self.same_encoding = SameEncoding("the first batch")  # For training and validation alike.
        if isinstance(loss, nn.Module) and caller.device is not None:
            move_module(loss, caller.device)

    def __call__(self, batch: Any) -> tuple[Any, Any, dict[str, Tensor]]:
        """The output, the target, and the losses. The one to minimise is under "loss"."""
        if isinstance(self.loss, str):
            inputs, target = _with_target(batch)
            output = self.caller(inputs)
            if type(output) is list and not torch.is_grad_enabled():  # As a detector's is.
                return output, target, {}
            return _logits(output), target, _losses(output, "The model")
        inputs, target = _inputs_and_target(batch)
        if isinstance(target, Tensor) and target.dtype in _NARROW_INTEGERS:
            target = target.long()
        elif _is_among(target, inputs):  # The model may write into its input.
            target = target.clone()
        output = _logits(self.caller(inputs))
        if self.loss is None:
            return output, target, {}
        with self.caller.precision():
            if self._watches and may_broadcast(output, target):
                self._watches = False
                return (
                    output,
                    target,
                    _losses(call_watching(self.loss, "loss", output, target), "loss"),
                )
            return output, target, _losses(self.loss(output, target), "loss")


def target_of(batch: Any, loss: Loss | None) -> Any:
    return (_with_target(batch) if isinstance(loss, str) else _inputs_and_target(batch))[1]


def _is_among(target: Any, inputs: Any) -> bool:
    if not isinstance(target, Tensor):
        return False
    parts = (inputs,) if isinstance(inputs, Tensor) else leaves(inputs)
    return any(part is target for part in parts)


def _inputs_and_target(batch: Any) -> tuple[Any, Any]:
    pair = batch if type(batch) is tuple else split_labels(batch)
    if isinstance(pair, tuple | list) and len(pair) == 2:
        return pair[0], pair[1]
    raise _not_a_pair(batch)


def _not_a_pair(batch: Any) -> ValueError:
    found, fields = f"a {type(batch).__name__}", "(0, 1), 2"
    if isinstance(batch, Mapping):
        found += f" with keys {list(batch)}"
        *inputs, target = batch if len(batch) > 1 else ("x", "y")
        fields = f"{inputs[0] if len(inputs) == 1 else tuple(inputs)!r}, {target!r}"
    elif isinstance(batch, tuple | list):
        found += f" of {len(batch)} items"
    return ValueError(
        f'A batch must be (inputs, target), or a mapping with "labels", but it is {found}. '
        f"Pick and group its fields with prepare=, as in ferry.prepare_batch({fields})."
    )


def _with_target(batch: Any) -> tuple[Any, Any]:
    """The inputs of a model that computes its own loss: the target comes last, or as `labels`."""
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


def _losses(result: Any, source: str) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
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
            found = (
                f"of shape {tuple(value.shape)}"
                if isinstance(value, Tensor)
                else f"as {value!r:.60}"
            )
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
