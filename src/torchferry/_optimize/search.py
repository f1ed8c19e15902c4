"""A greedy search that keeps each optimization step that is correct and faster."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchferry import models, rng
from torchferry._base.torch_private import pads_with_zeros
from torchferry._convert.move import detach, to_device
from torchferry._convert.tensors import to_tensor
from torchferry._model.caller import Caller
from torchferry._model.copying import frozen_copy
from torchferry._model.modes import EvalMode
from torchferry._optimize import winograd
from torchferry._optimize.graph import COMPILE, CUDA_GRAPHS, FOLD, PACK, WINOGRAD
from torchferry._optimize.module import CHANNELS_LAST, Optimized, describe
from torchferry._optimize.trial import Trial

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NEED_COMPILER = (WINOGRAD, CUDA_GRAPHS)
_MARGIN = 0.04


def optimize_for_inference(model: nn.Module, example: Any, *, compile: bool = True) -> Optimized:
    """Return a faster copy of `model` in eval mode, which takes any batch size.

    It tries channels-last, folded batch norms, oneDNN packing, `torch.compile`, Winograd
    convolutions and CUDA graphs. A step is kept if it gives the original's results on `example`
    and is faster on it; `.steps` names those kept. Those that fail are dropped with one warning.

    `example` is a typical batch: a tuple is spread as positional arguments and a mapping as
    keywords. `compile=False` leaves out the last three steps, which are slow to set up.

    >>> net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    >>> fast = optimize_for_inference(net, torch.randn(4, 3, 8, 8), compile=False)
    >>> fast(torch.randn(1, 3, 8, 8)).shape
    torch.Size([1, 8, 6, 6])
    """
    _check_model(model)
    model = models.unwrap(model)
    with torch.inference_mode(False), torch.no_grad(), rng.fork(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The compiler has many, and none is for our caller.
        with _protect_buffers(model):
            best, failures = _search(model, example, compile)
    if failures:
        dropped = " ".join(
            f"Dropped {' and '.join(steps)} ({why})." for why, steps in failures.items()
        )
        warnings.warn(f"optimize_for_inference: {dropped}", RuntimeWarning, stacklevel=2)
    return best


def _search(
    model: nn.Module, example: Any, compile: bool
) -> tuple[Optimized, dict[str, list[str]]]:
    """The best candidate, and the steps that failed under each reason."""
    caller = Caller(model)
    example = detach(to_tensor((example,)))
    (example,) = to_device(example, caller.device, dtype=caller.floats)
    best, untouched = Optimized(frozen_copy(model)), frozen_copy(model)
    with EvalMode([model]):
        trial = Trial(model, example)
    try:
        trial.check(best)
    except Exception as error:
        raise ValueError(
            f"A deep copy of the model does not behave like it ({describe(error)}). A hook or "
            "lambda inside it may refer to the original: make that a method of the model."
        ) from error
    try:
        trial.check(best)
    except Exception:
        return Optimized(untouched), {"the model's results change between calls": ["every step"]}
    del untouched

    base = best
    failures: dict[str, list[str]] = {}
    for step in _steps(model, caller, compile):
        if step in _NEED_COMPILER and any(COMPILE in steps for steps in failures.values()):
            continue
        try:
            candidate = _extend(base, step)
            # A CUDA graph is warmed up by its first call and recorded by its second.
            for _ in range(3 if step == CUDA_GRAPHS else 1):
                trial.check(candidate._run)
            ratio = trial.time_ratio(candidate._run, best._run)
        except Exception as error:
            failures.setdefault(describe(error), []).append(step)
            continue
        if ratio < 1 + _MARGIN:  # A gain too small to measure may still add up with later ones.
            base = candidate
        if ratio < 1 - _MARGIN:
            best = candidate
    return best, failures


def _steps(model: nn.Module, caller: Caller, compile: bool) -> list[str]:
    """The steps that could change something in this model."""

    def layers(*kinds: type[nn.Module]) -> list[Any]:
        return [module for module in model.modules() if isinstance(module, kinds)]

    device = caller.device.type if caller.device else None
    onednn = (
        device == "cpu" and caller.floats == torch.float32 and torch.backends.mkldnn.is_available()
    )
    applies = {
        CHANNELS_LAST: layers(nn.Conv2d, nn.Conv3d),
        FOLD: layers(nn.Conv1d, nn.Conv2d, nn.Conv3d) and layers(*_NORMS),
        PACK: onednn and layers(nn.Conv2d, nn.Linear),
        COMPILE: compile,
        WINOGRAD: compile
        and onednn
        and any(winograd.suits(conv.weight) for conv in layers(nn.Conv2d)),
        CUDA_GRAPHS: compile and device == "cuda",
    }
    return [step for step, applicable in applies.items() if applicable]


def _extend(base: Optimized, step: str) -> Optimized:
    module, steps = base.module, [*base.steps, step]
    if step == CHANNELS_LAST:
        module = frozen_copy(module)
        nn.utils.convert_conv2d_weight_memory_format(module, torch.channels_last)
        nn.utils.convert_conv3d_weight_memory_format(module, torch.channels_last_3d)
    elif any(map(pads_with_zeros, module.modules())):
        # An example without padding would not show the difference.
        raise NotImplementedError(
            "nn.TransformerEncoder zeroes padded positions only when it is not traced. "
            "Build it with enable_nested_tensor=False"
        )
    if step in _NEED_COMPILER and COMPILE not in steps:
        steps.insert(-1, COMPILE)
    return Optimized(module, tuple(steps))


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not a {type(model).__name__}. "
            "Put a function's work in the forward method of a module."
        )
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy layers with no weights yet. Call it once first.")


@contextmanager
def _protect_buffers(model: nn.Module) -> Iterator[None]:
    """Swap the model's buffers for copies inside the block, since calling it may change them."""
    held = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    copies = {id(buffer): buffer.clone() for _, _, buffer in held}
    try:
        for module, name, buffer in held:
            setattr(module, name, copies[id(buffer)])
        yield
    finally:
        for module, name, buffer in held:
            setattr(module, name, buffer)
