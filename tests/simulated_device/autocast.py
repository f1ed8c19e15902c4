"""Autocast for the device. As on CUDA, it narrows products and widens losses and norms."""

from functools import partial

import torch

NARROWED = [
    "addmm",
    "baddbmm",
    "bmm",
    "conv1d",
    "conv2d",
    "conv3d",
    "linear",
    "matmul",
    "mm",
    "scaled_dot_product_attention",
]
WIDENED = [
    "binary_cross_entropy_with_logits",
    "cross_entropy_loss",
    "group_norm",
    "l1_loss",
    "layer_norm",
    "log_softmax.int",
    "mse_loss",
    "nll_loss",
    "softmax.int",
]
DISPATCH_KEY = "AutocastPrivateUse1"

# A library's kernels are unregistered when it is collected.
libraries: list[torch.library.Library] = []


def register() -> None:
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    libraries.extend([everything, aten])
    everything.fallback(torch.library.fallthrough_kernel, DISPATCH_KEY)
    for name in NARROWED + WIDENED:
        aten.impl(name, partial(run_with_casts, name), DISPATCH_KEY)


def run_with_casts(name: str, /, *args: object, **kwargs: object) -> torch.Tensor:
    dtype = torch.float32 if name in WIDENED else torch.get_autocast_dtype("sim")
    operator = getattr(torch.ops.aten, name.partition(".")[0])
    with torch.autocast("sim", enabled=False):
        return operator(*(cast(argument, dtype) for argument in args), **kwargs)


def cast(value: object, dtype: torch.dtype) -> object:
    is_eligible = (
        isinstance(value, torch.Tensor)
        and value.device.type == "sim"
        and value.is_floating_point()
        and value.dtype != torch.float64
    )
    return value.to(dtype) if is_eligible else value
