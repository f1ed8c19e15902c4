"""What the layers below `optimize_for_inference` need to know of the models that it makes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import nn

from torchferry._base.torch_private import all_modules


class Optimization(ABC):
    """A faster stand-in for a module's `forward`."""

    @property
    @abstractmethod
    def precision(self) -> tuple[str, ...]:
        """The lower precisions that it computes in, which the weights do not show."""

    @property
    @abstractmethod
    def reuses_memory(self) -> bool:
        """Whether its activations stay in place from one batch to the next."""

    @abstractmethod
    def check_weights(self) -> None:
        """Run in torch while the weights differ from those that its graphs were made from."""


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
