"""Keeps the class and attributes of tensors such as torchvision's masks and boxes.

Most operations drop them, and a transform that dispatches on the class then skips the tensor.
"""

from collections.abc import Sequence

from torch import Tensor

# A class with one of its own is tied to its storage, as a Parameter or a memory map is.
_STORAGE_HOOKS = ("__torch_dispatch__", "__reduce__", "__reduce_ex__")


class Typed:
    """A base of `typed.TensorBase`, by which the layers below that package recognise it."""


class Mask:
    """A base of `typed.TensorMask`, by which `plot` recognises it."""


def like(result: Tensor, source: Tensor) -> Tensor:
    """Give a copy or some rows of `source` its class and attributes."""
    cls = type(source)
    if cls is Tensor or any(getattr(cls, n) is not getattr(Tensor, n) for n in _STORAGE_HOOKS):
        return result
    if type(result) is Tensor:
        result = result.as_subclass(cls)
    for name, value in vars(source).items():
        vars(result).setdefault(name, value)
    return result


def like_all(result: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """Give joined tensors the class and attributes of their parts, if all have the same."""
    first = parts[0]
    if type(first) is Tensor or not all(_is_alike(part, first) for part in parts):
        return result
    return like(result, first)


def _is_alike(one: Tensor, other: Tensor) -> bool:
    try:
        return type(one) is type(other) and vars(one) == vars(other)
    except (RuntimeError, ValueError):  # Attributes that are different arrays.
        return False


def clone(tensor: Tensor) -> Tensor:
    return like(tensor.clone(), tensor)
