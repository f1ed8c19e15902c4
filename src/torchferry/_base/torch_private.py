"""Every private torch symbol that the library uses, each with its reason."""

from torch import nn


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


def own_parameters(module: nn.Module) -> list[nn.Parameter | None]:
    """`Module.parameters(recurse=False)`, without its cost: see `all_modules`."""
    return list(module._parameters.values())
