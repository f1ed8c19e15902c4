"""What the layers below `optimize_for_inference` need to know of the models that it makes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from torchferry._base.torch_private import all_modules

Steps = tuple[str, ...]

# The names in `.steps`. Pickles, caches and unfinished results hold them, so they never change.
CHANNELS_LAST = "channels-last"
COMPILE = "torch.compile"
CUDA_GRAPHS = "CUDA graphs"
OPENVINO = "OpenVINO"
HALF_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
ALL_STEPS = {CHANNELS_LAST, COMPILE, CUDA_GRAPHS, OPENVINO, *HALF_DTYPES}


class Optimization:
    """A faster stand-in for a module's `forward`."""

    steps: Steps

    @property
    def precision(self) -> Steps:
        """The lower precisions that it computes in, which the weights do not show."""
        return tuple(step for step in self.steps if step in HALF_DTYPES)

    @property
    def reuses_memory(self) -> bool:
        """Whether its activations stay in place from one batch to the next."""
        return OPENVINO in self.steps

    def check_weights(self) -> None:
        """Run in torch while the weights differ from those that its graphs were made from."""
        raise NotImplementedError


class Wrapper(nn.Module):
    """The base of what `optimize_for_inference` returns."""

    _library_model: Any = None


def unwrapped(model: Any) -> Any:
    """Return the pipeline or encoder inside an optimized wrapper, or else `model` itself."""
    if isinstance(model, Wrapper) and model._library_model is not None:
        return model._library_model
    return model


def check_optimized_weights(modules: Sequence[nn.Module]) -> None:
    """Make optimized models follow writes through `.data`. Call it at the start of each job."""
    for optimization in optimizations_in(modules):
        optimization.check_weights()


def optimizations_in(modules: Sequence[nn.Module]) -> list[Optimization]:
    """Return the optimizations of these modules and of all modules under them."""
    found = []
    for root in modules:
        for module in all_modules(root):
            # A wrapper holds it as `_runner`. In a library's network it replaces `forward`.
            attributes = vars(module)
            runner = attributes.get("_runner", attributes.get("forward"))
            if isinstance(runner, Optimization):
                found.append(runner)
    return found
