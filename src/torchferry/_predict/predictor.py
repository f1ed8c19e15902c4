"""A request that is one small batch of arrays, which planning would take longer than."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._convert.arrays import from_array
from torchferry._convert.devices import as_device, is_out_of_memory, supported
from torchferry._convert.move import move_and_cast
from torchferry._model.caller import Caller
from torchferry._model.modes import EvalMode
from torchferry._predict.options import Options
from torchferry._predict.sinks.memory import on_host
from torchferry.tree._walk import apply


class Unusual(Exception):
    """This request needs the full path after all."""


def signature(inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Equal for plain numeric arrays whose rows are alike. `None` for any other inputs."""
    key = []
    for value in inputs:
        is_array = type(value) is np.ndarray and value.dtype.kind in "biuf"
        if not is_array and not (type(value) is Tensor and value.layout is torch.strided):
            return None
        shape = value.shape
        if not shape or shape[0] != inputs[0].shape[0]:
            return None
        key.append((shape[1:], value.dtype))
    return tuple(key)


def applies(options: Options) -> bool:
    return (
        options.prepare is None
        and options.dtype is None
        and not (options.has_label or options.progress)
    )


def predict_one_batch(options: Options, inputs: tuple[Any, ...], rows: int) -> Any:
    """For inputs like some that the full path has checked, and that gave only arrays."""
    caller = Caller(options.model, options.call, as_device(options.device), options.autocast)

    def finish(leaf: Any) -> Any:
        if leaf is None:
            return None
        if type(leaf) is not Tensor or leaf.shape[:1] != (rows,):
            raise Unusual
        return on_host(leaf, options.tensors)

    try:
        with EvalMode(caller.modules), torch.set_grad_enabled(False):
            batch = [_placed(value, caller) for value in inputs]
            output = caller(batch[0] if len(batch) == 1 else tuple(batch))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise Unusual from None
    return apply(finish, output, name="output")


def _placed(value: Any, caller: Caller) -> Tensor:
    tensor = value.clone() if type(value) is Tensor else from_array(value, copy=True)
    dtype = supported(tensor.dtype, caller.device)
    return move_and_cast(
        tensor, caller.device, caller.floats if caller.floats and dtype.is_floating_point else dtype
    )
