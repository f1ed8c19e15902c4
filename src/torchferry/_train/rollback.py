"""`rolled_back`: let a trial run train, and then undo all that it changed."""

import copy
import functools
import inspect
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Sampler

from torchferry import rng
from torchferry._data.dataset import is_dataset
from torchferry._data.generators import preserving_generators
from torchferry._data.resume import Cycle
from torchferry._strategy import is_main
from torchferry._train.frozen import quick_checksum
from torchferry._train.parts import Parts
from torchferry._train.signals import Signals

_MAX_DEPTH = 6
# The attributes in which torch's loaders and ours keep what they read from.
_INNER = ("sampler", "batch_sampler", "dataset", "loader", "_loader", "_rows", "_items")


@contextmanager
def rolled_back(parts: Parts, data: Any, functions: Iterable[object]) -> Iterator[None]:
    """On exit, restore the parts, the data's place and every random generator, in place.

    `functions` may have generators of their own. A signal waits until all is restored.
    """
    undo = ExitStack()
    try:
        undo.enter_context(rng.fork())
        for owner in (data, *parts.modules, *_with_closures(functions)):
            undo.enter_context(preserving_generators(owner))
        _save_loader(data, undo, set())
        _save_parts(parts, undo)
        yield
    finally:
        with Signals().deferred():
            undo.close()


def _save_parts(parts: Parts, undo: ExitStack) -> None:
    layers = [layer for module in parts.modules for layer in module.modules()]
    # DDP's attributes mirror its reducer, which cannot be put back.
    states = [vars(layer) for layer in layers if not isinstance(layer, DistributedDataParallel)]
    tensors = [tensor for module in parts.modules for tensor in module.buffers()]
    tensors += _save_containers([*states, *map(vars, parts.optimizers)], undo, _MAX_DEPTH)
    trained = {id(weight) for weight in parts.optimized() if weight.requires_grad}
    trained |= {id(weight) for optimizer in parts.optimizers for weight in optimizer.state}
    for tensor in dict.fromkeys([*parts.weights(), *tensors]):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                "The model has lazy weights, whose first values could not be put back. "
                "Call it on one batch first."
            )
        if tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None):
            undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        if tensor.is_meta:
            continue
        if id(tensor) in trained or not isinstance(tensor, nn.Parameter):
            undo.callback(_put_values, tensor, tensor.detach().to("cpu", copy=True))
        # Other ranks take over rank 0's frozen weights, as they will in any later run.
        elif is_main():
            undo.callback(_check_unchanged, tensor, quick_checksum(tensor))


def _save_containers(values: Iterable[Any], undo: ExitStack, depth: int) -> Iterator[Tensor]:
    """Save the items of the lists and dicts among `values`, and yield the tensors in them."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif depth and type(value) in (dict, OrderedDict, defaultdict, list, deque, tuple):
            if type(value) is not tuple:
                undo.callback(_put_items, value, copy.copy(value))
            items = value.values() if isinstance(value, dict) else value
            yield from _save_containers(items, undo, depth - 1)


def _put_items(container: Any, saved: Any) -> None:
    container.clear()
    (container.update if isinstance(saved, dict) else container.extend)(saved)


def _put_values(tensor: Tensor, saved: Tensor) -> None:
    saved = saved.to(tensor.device)
    if (saved.shape, saved.dtype) != (tensor.shape, tensor.dtype):
        tensor.data = saved
    elif tensor.layout != torch.strided or not torch.equal(tensor, saved):
        tensor.detach().copy_(saved)  # Only if need be: an expanded tensor cannot be written to.


def _check_unchanged(weight: Tensor, checksum: str | None) -> None:
    if quick_checksum(weight) != checksum:
        raise RuntimeError(
            "The model itself changes a weight that no optimizer trains, as a momentum encoder "
            "does. Such weights are not copied, and so were not put back. Build the model again, "
            "and give find_lr a copy of it."
        )


def _save_loader(owner: Any, undo: ExitStack, seen: set[int]) -> None:
    """Save a loader's epoch, its workers, and all else that it and its samplers keep."""
    attributes = getattr(owner, "__dict__", {})
    if isinstance(owner, Cycle):
        undo.callback(owner.load_state_dict, copy.deepcopy(owner.state_dict()))
    elif isinstance(owner, Iterator) and not (seen and attributes):
        raise TypeError(
            f"data reads from a {type(owner).__name__}, an iterator whose batches could not be put "
            "back. Pass something that can be opened again, such as a DataLoader."
        )
    elif hasattr(owner, "set_epoch") or not is_dataset(owner) or isinstance(owner, Sampler):
        if hasattr(owner, "set_epoch") and isinstance(getattr(owner, "epoch", None), int):
            undo.callback(owner.set_epoch, owner.epoch)  # It may be in memory that workers share.
        list(_save_containers([attributes], undo, depth=2))  # Anything deeper is the data.
    seen.add(id(owner))
    for name in _INNER:
        if (inner := attributes.get(name)) is not None and id(inner) not in seen:
            _save_loader(inner, undo, seen)


def _with_closures(functions: Iterable[object]) -> Iterator[object]:
    """Yield the functions, and the objects that they are bound to or refer to."""
    for function in functions:
        yield function
        if isinstance(function, functools.partial):
            yield from _with_closures([function.func, *function.args, *function.keywords.values()])
        elif inspect.ismethod(function):
            yield from _with_closures([function.__self__, function.__func__])
        elif inspect.isfunction(function):
            with suppress(ValueError):  # A variable that is not yet assigned.
                variables = inspect.getclosurevars(function)
                yield from [*variables.nonlocals.values(), *variables.globals.values()]
