"""Every private torch symbol that the library uses, each with its reason."""

from collections.abc import Container

import torch
from torch import Tensor, nn


def all_modules(root: nn.Module) -> list[nn.Module]:
    """The modules under `root`, parents first.

    `Module.modules()` builds a name for each and takes a third as long as a small model's whole
    forward pass, which a `Predictor` would pay at every call.
    """
    found, seen = [root], {id(root)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def all_tensors(root: nn.Module) -> list[Tensor]:
    """The parameters and buffers under `root`: see `all_modules`."""
    held = [(*m._parameters.values(), *m._buffers.values()) for m in all_modules(root)]
    return [tensor for tensors in held for tensor in tensors if tensor is not None]


def first_weight(
    module: nn.Module, dtypes: Container[torch.dtype], depth: int = 64
) -> Tensor | None:
    """The first of `Module.parameters()` that has one of these dtypes: see `all_modules`."""
    for weight in module._parameters.values():
        if weight is not None and weight.dtype in dtypes:
            return weight
    for child in module._modules.values() if depth else ():
        if child is not None and (found := first_weight(child, dtypes, depth - 1)) is not None:
            return found
    return None
