"""Every private torch symbol that the library uses, each with its reason."""

from collections.abc import Iterator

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


def all_tensors(root: nn.Module) -> Iterator[Tensor]:
    """The parameters under `root` in their usual order, then the buffers: see `all_modules`."""
    modules, seen, stack = [], set(), [root]
    while stack:
        module = stack.pop()
        if id(module) not in seen:
            seen.add(id(module))
            modules.append(module)
            yield from [weight for weight in module._parameters.values() if weight is not None]
            stack += [child for child in module._modules.values() if child is not None][::-1]
    for module in modules:
        yield from [buffer for buffer in module._buffers.values() if buffer is not None]
