"""`Snapshot`: whether a module is still what a graph or a copy was made from."""

from typing import Any

from torch import Tensor, nn

from torchferry._base import torch_private


class Snapshot:
    """A module's hooks and, unless `hooks_only`, its weights and attributes, one level deep."""

    def __init__(self, module: nn.Module, hooks_only: bool = False) -> None:
        layers = torch_private.all_modules(module)
        self._live: list[Any] = torch_private.forward_hooks(layers)
        self._weights = [] if hooks_only else torch_private.all_tensors(module)
        for layer in () if hooks_only else layers:
            self._live += [vars(layer), *_holders(layer)]
        self._live = list({id(holder): holder for holder in self._live}.values())
        self._copies = [list(x) if isinstance(x, list) else dict(x) for x in self._live]
        self._marks = self._current_marks()

    def holds(self) -> bool:
        """Lists and dicts compare by identity first and in C, so this takes microseconds."""
        try:
            return self._live == self._copies and self._current_marks() == self._marks
        except (RuntimeError, ValueError):  # A tensor or an array has been replaced.
            return False

    def has_same_weights(self) -> bool:
        return self._current_marks() == self._marks

    def _current_marks(self) -> list[tuple[int, int]]:
        return [(torch_private.version(weight), weight.data_ptr()) for weight in self._weights]


def _holders(layer: nn.Module) -> list[Any]:
    """The dicts and lists among a layer's attributes, and the attributes of its configuration."""
    found = []
    for name, value in vars(layer).items():
        if isinstance(value, dict | list):
            found += [] if name.startswith("_") and "hook" in name else [value]
        elif not callable(value) and not isinstance(value, Tensor) and hasattr(value, "__dict__"):
            found.append(vars(value))
    return found
