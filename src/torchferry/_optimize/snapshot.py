"""`Snapshot`: whether a module is still what a graph or a copy was made from."""

from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from torchferry._base import torch_private


class Snapshot:
    """A module's hooks, its weights' versions and, with `attributes`, those, one level deep."""

    def __init__(self, module: nn.Module, *, attributes: bool = True) -> None:
        layers = torch_private.all_modules(module)
        containers = torch_private.forward_hooks(layers)
        if attributes:
            containers += [container for layer in layers for container in _containers_of(layer)]
        self._containers = list({id(container): container for container in containers}.values())
        self._copies = [list(x) if isinstance(x, list) else dict(x) for x in self._containers]
        self._weights = torch_private.all_tensors(module)
        self._versions = _versions(self._weights)
        self._hash = _hash(self._weights)

    def holds(self) -> bool:
        """Whether nothing has changed. Containers compare by identity in C, so this is quick."""
        try:
            return self._containers == self._copies and self.has_same_versions()
        except (RuntimeError, ValueError):  # A tensor or an array has been replaced.
            return False

    def has_same_versions(self) -> bool:
        return _versions(self._weights) == self._versions

    def has_same_values(self) -> bool:
        """Hash the weights, which shows a write that no version counts, as through `.data`."""
        return _hash(self._weights) == self._hash


def _versions(weights: list[Tensor]) -> list[tuple[int, int]]:
    return [
        (torch_private.version(weight), weight.data_ptr() if weight.layout is torch.strided else 0)
        for weight in weights
    ]


def _containers_of(layer: nn.Module) -> list[Any]:
    """Return a layer's attributes, the dicts and lists among them, and its configuration's."""
    found: list[Any] = [vars(layer)]
    for name, value in vars(layer).items():
        if isinstance(value, dict | list):
            if not (name.startswith("_") and "hook" in name):
                found.append(value)
        elif not callable(value) and not isinstance(value, Tensor) and hasattr(value, "__dict__"):
            found.append(vars(value))
    return found


def _hash(weights: list[Tensor]) -> bytes:
    hasher = xxhash.xxh3_128()
    for weight in weights:
        values = weight.detach().to_dense().cpu()
        in_memory_order = values.permute(sorted(range(values.dim()), key=values.stride)[::-1])
        hasher.update(in_memory_order.contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.digest()
