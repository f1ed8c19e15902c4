"""What the layers below `optimize_for_inference` need to know of the models that it makes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from torchferry._base.torch_private import all_modules


class Optimization(NamedTuple):
    precision: tuple[str, ...]  # What it has been lowered to, which the weights do not show.
    reuses_memory: bool  # Whether its activations stay in place from one batch to the next.


def optimizations_in(modules: Sequence[nn.Module]) -> list[Optimization]:
    """A runner is the `_runner` of a wrapper, or stands in for a network's `forward`."""
    inner = (vars(module) for root in modules for module in all_modules(root))
    runners: list[Any] = [own.get("_runner", own.get("forward")) for own in inner]
    return [r._ferry_optimization() for r in runners if hasattr(r, "_ferry_optimization")]
