"""Move, cast and detach the tensors in nested data."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from torchferry._convert.devices import CPU, as_device, copies_async, default_device, supported
from torchferry._convert.dtypes import Cast, apply_with_targets
from torchferry._convert.subclasses import like
from torchferry._convert.values import is_text, is_tree, is_values
from torchferry.tree._nodes import attributes, node_of, with_attributes
from torchferry.tree._paths import LeafError
from torchferry.tree._walk import apply

T = TypeVar("T")

_successors = WeakIdKeyDictionary()


def to_device(
    data: T,
    device: Any = "auto",
    *,
    dtype: Any = None,
    non_blocking: bool = False,
    strict: bool = False,
) -> T:
    """Move every tensor in nested data, and give the containers back as their own classes.

    An unknown object with a `.to` method is moved by it, on a shallow copy; modules are left
    alone. Other leaves pass, but with `strict` only strings and bytes do. `device` and `dtype`
    may be trees that are prefixes of `data`. One floating dtype casts floating leaves only.
    `non_blocking` is ignored for copies to the CPU and to MPS.

    >>> to_device({"x": torch.ones(2), "id": "a"}, "meta")
    {'x': tensor(..., device='meta', size=(2,)), 'id': 'a'}
    """
    is_name = type(device) is str
    if dtype is not None or (not is_name and is_tree(device)):
        move_leaf = functools.partial(_move_leaf, non_blocking=non_blocking, strict=strict)
        converted: T = apply_with_targets(move_leaf, data, device, dtype)
        return converted
    device = default_device() if is_name and device == "auto" else as_device(device)
    # Asking for a mover takes a seventh of the time that a small batch does.
    move = _to_host if device is CPU and not strict else mover(device, None, non_blocking, strict)
    moved: T = apply(move, data, is_values)
    return moved


def _to_host(leaf: Any) -> Any:
    if type(leaf) is Tensor or isinstance(leaf, Tensor):
        return leaf if leaf.is_cpu else like(leaf.cpu(), leaf)
    return _move_object(leaf, CPU, _to_host, strict=False)


def _move_leaf(device: torch.device | None, cast: Cast | None, leaf: Any, **options: bool) -> Any:
    return mover(device, cast, **options)(leaf)


@functools.lru_cache(maxsize=256)
def mover(
    device: torch.device | None, cast: Cast | None, non_blocking: bool = False, strict: bool = False
) -> Callable[[Any], Any]:
    """Return a function that moves one leaf, with all that needs no leaf decided beforehand."""
    if device == CPU and cast is None and not strict:
        return _to_host
    # A copy to the host must be complete when we return, and MPS can corrupt one that is not.
    non_blocking = non_blocking and device is not None and device.type not in ("cpu", "mps")
    lacks_float64 = supported(torch.float64, device) != torch.float64

    def move(leaf: Any, is_tensor: bool = False) -> Any:
        if type(leaf) is not Tensor and not is_tensor:
            if isinstance(leaf, Tensor):
                return like(move(leaf, is_tensor=True), leaf)
            return _move_object(leaf, device, move, strict, cast)
        if cast is not None:
            return move_and_cast(leaf, device, cast.target(leaf.dtype), non_blocking)
        if lacks_float64:
            return move_and_cast(leaf, device, supported(leaf.dtype, device), non_blocking)
        if non_blocking:
            return leaf.to(device, non_blocking=True)
        return leaf if device is None else leaf.to(device)

    return move


def move_and_cast(
    tensor: Tensor, device: torch.device | None, dtype: torch.dtype, non_blocking: bool = False
) -> Tensor:
    """Move and cast a tensor. The cast happens on the side that leaves fewer bytes to send."""
    if device is None or tensor.device == device:
        return tensor if tensor.dtype == dtype else tensor.to(dtype)
    if dtype.itemsize <= tensor.dtype.itemsize:
        tensor = tensor.to(dtype)
    return tensor.to(device, non_blocking=non_blocking).to(dtype)


def send_async(tensor: Tensor, device: torch.device) -> Tensor:
    """Send a small host tensor on the current stream, without waiting for that stream."""
    if not copies_async(device):
        return tensor.to(device)
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def move_module(module: nn.Module, device: torch.device | None) -> None:
    """`module.to(device)`, which on XLA and other plug-in devices makes new Parameter objects.

    Weights that were tied are tied again, and `current` leads from each old object to its new one.
    """
    slots = [
        (layer, name, weight)
        for layer in module.modules()
        for name, weight in layer.named_parameters(recurse=False, remove_duplicate=False)
    ]
    module.to(device)
    replaced: dict[int, Tensor] = {}
    for layer, name, weight in slots:
        if (moved := getattr(layer, name)) is not weight:
            _successors[weight] = replaced.setdefault(id(weight), moved)
            setattr(layer, name, replaced[id(weight)])


def current(weight: Tensor) -> Tensor:
    """Return the Parameter that `move_module` put in this one's place, or the weight itself."""
    while weight in _successors:
        weight = _successors[weight]
    return weight


def move_weight(weight: Tensor, device: torch.device) -> None:
    """Move, in place, a weight that no module holds."""
    moved = weight.detach().to(device)
    weight.grad = None
    try:
        weight.data = moved
    except RuntimeError:  # A device whose tensors are of another kind than the CPU's.
        wrap = nn.Parameter if isinstance(weight, nn.Parameter) else Tensor.requires_grad_
        moved = wrap(moved, weight.requires_grad)
        vars(moved).update(vars(weight))
        torch.utils.swap_tensors(weight, moved)


def _move_object(
    leaf: Any,
    device: torch.device | None,
    move: Callable[[Any], Any],
    strict: bool,
    cast: Cast | None = None,
) -> Any:
    """Move a leaf that is no tensor: through its inner tensor, or by its own `.to` method."""
    if isinstance(leaf, (str, bytes)):
        return leaf
    if hasattr(type(leaf), "_ferry_map") or isinstance(leaf, PackedSequence):
        return map_inside(leaf, move)
    if _moves_itself(leaf):
        if cast is not None:  # It stands for a container, so its indices are spared.
            leaf = _cast_inside(leaf, Cast(cast.dtype, cast.dtype.is_floating_point), ())
        if device is None:
            return leaf
        # Some classes move themselves in place and return nothing.
        twin = copy.copy(leaf)
        for name, held in getattr(twin, "__dict__", {}).items():
            if type(held) in (list, dict):
                vars(twin)[name] = copy.copy(held)
        moved = twin.to(device)
        return twin if moved is None else moved
    if strict and not is_text(leaf) and not (type(leaf) is list and not leaf):
        raise LeafError(
            TypeError,
            f"is a {type(leaf).__name__}, which cannot be moved to a device. "
            "Convert it with to_tensor first, or drop strict=True to let it pass.",
        )
    return leaf


def _cast_inside(value: Any, cast: Cast, owners: tuple[int, ...]) -> Any:
    """Cast the tensors in an object's attributes, on a copy if any changes.

    Its own `.to` will not do: a graph's takes no dtype, or casts the edge indices too.
    """
    if isinstance(value, Tensor):
        return like(move_and_cast(value, None, cast.target(value.dtype)), value)
    node = node_of(type(value))
    if id(value) in owners or is_values(value) or not (node or _moves_itself(value)):
        return value
    owners = (*owners, id(value))
    if node:
        keys, parts, context = node.split(value)
        new = [_cast_inside(part, cast, owners) for part in parts]
        is_same = all(map(operator.is_, new, parts))
        return value if is_same else node.build(type(value), keys, new, context)
    twin = copy.copy(value)  # First, since a graph's stores point back to their own graph.
    changed = {
        name: new_part
        for name, part in attributes(twin).items()
        if (new_part := _cast_inside(part, cast, owners)) is not part
    }
    return with_attributes(twin, changed) if changed else value


def _moves_itself(leaf: Any) -> bool:
    cls = type(leaf)
    if not callable(getattr(cls, "to", None)) or isinstance(leaf, nn.Module):
        return False
    # Physical quantities have a `.to` too, which converts their unit.
    return not hasattr(cls, "unit") and not hasattr(cls, "units")


def map_inside(leaf: Any, fn: Callable[[Any], Any]) -> Any:
    """Apply `fn` to the data of a leaf that wraps an array: a `PackedSequence` or a `Ragged`."""
    if not isinstance(leaf, PackedSequence):
        return leaf._ferry_map(fn) if hasattr(type(leaf), "_ferry_map") else leaf
    data = fn(leaf.data)
    if not isinstance(data, Tensor):
        return leaf
    # `batch_sizes` must stay on the CPU, and the indices must stay integers.
    order, inverse = (None if part is None else part.to(data.device) for part in leaf[2:])
    return type(leaf)(data, leaf.batch_sizes, order, inverse)


def to_cpu(data: T) -> T:
    """Move every tensor to the CPU. The copies are complete on return."""
    return to_device(data, CPU)


def to_half(data: T) -> T:
    """Cast the floating tensors to float16, and leave the rest.

    >>> [leaf.dtype for leaf in to_half((torch.ones(1), torch.arange(1)))]
    [torch.float16, torch.int64]
    """
    cast: T = apply(mover(None, Cast(torch.float16, floating_only=True)), data, is_values)
    return cast


def to_float(data: T) -> T:
    """Cast the floating tensors to float32, and leave the rest."""
    cast: T = apply(mover(None, Cast(torch.float32, floating_only=True)), data, is_values)
    return cast


def detach(data: T, *, cpu: bool = False) -> T:
    """Cut every tensor off its autograd graph, and with `cpu` move it to the CPU too."""
    detached: T = apply(_detach, data, is_values)
    return to_cpu(detached) if cpu else detached


def _detach(leaf: Any) -> Any:
    if type(leaf) is float:
        return leaf
    return like(leaf.detach(), leaf) if isinstance(leaf, Tensor) else map_inside(leaf, _detach)
