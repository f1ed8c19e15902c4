"""`rolled_back`: let a trial run train, and then undo all that it changed."""

import copy
import functools
import inspect
import operator
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import Sampler

from torchferry import rng
from torchferry._data.cycle import Cycle
from torchferry._data.dataset import is_dataset
from torchferry._data.generators import preserving_generators
from torchferry._strategy import choose_strategy
from torchferry._train.parts import Parts
from torchferry._train.signals import Signals

_DICTS, _LISTS = (dict, OrderedDict, defaultdict), (list, deque)
# Where torch's loaders and ours keep what they read from.
_INNER = (
    *("sampler", "batch_sampler", "dataset"),
    *("loader", "_loader", "_ferry_unsharded", "_rows", "_items"),
)


@contextmanager
def rolled_back(parts: Parts, data: Any, functions: Iterable[object]) -> Iterator[None]:
    """Restore the parts, the data's place and every random generator on exit, in place.

    `functions` may have generators of their own. A signal waits until all is restored.
    """
    undo = ExitStack()
    try:
        undo.enter_context(rng.fork())
        for owner in (data, *parts.modules, *_with_closures(functions)):
            undo.enter_context(preserving_generators(owner))
        _save_place(data, undo, set())
        _Saver(parts, undo).save([*parts.modules, *parts.optimizers])
        yield
    finally:
        with Signals(enabled=True) as signals:
            undo.close()
        signals.deliver()


class _Saver:
    """Walks the attributes of modules and optimizers. Copies of tensors are kept on the host."""

    def __init__(self, parts: Parts, undo: ExitStack) -> None:
        self._undo, self._seen = undo, dict[int, object]()
        moments = {id(weight) for optimizer in parts.optimizers for weight in optimizer.state}
        self._trained = {id(w) for w in parts.optimized() if w.requires_grad} | moments
        # Other ranks take over rank 0's frozen weights, as they will in any later run.
        self._checks_frozen = choose_strategy().rank == 0

    def save(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        inner: Iterable[Any] = ()
        if isinstance(value, Tensor):
            self._save_tensor(value)
        elif isinstance(value, DistributedDataParallel):  # Its attributes mirror its reducer.
            inner = [value.module]
        elif isinstance(value, nn.Module):  # A scripted one has its tensors elsewhere.
            inner = [
                vars(value),
                *value.children(),
                *value.parameters(False),
                *value.buffers(False),
            ]
        elif isinstance(value, Optimizer):
            inner = [vars(value)]
        elif type(value) in (*_DICTS, *_LISTS, tuple):
            _save_items(value, self._undo)
            inner = value.values() if isinstance(value, dict) else value
        for part in inner:
            self.save(part)

    def _save_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                "The model has lazy weights, whose first values could not be put back. "
                "Call it on one batch first."
            )
        if tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None):
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        if tensor.is_meta:
            return
        if id(tensor) in self._trained or not isinstance(tensor, nn.Parameter):
            self._undo.callback(_put_values, tensor, tensor.detach().to("cpu", copy=True))
        elif self._checks_frozen and type(tensor) is nn.Parameter and tensor.itemsize > 1:
            self._undo.callback(_check_unchanged, tensor, _sum_of(tensor))


def _put_values(tensor: Tensor, saved: Tensor) -> None:
    saved = saved.to(tensor.device)
    if (saved.shape, saved.dtype) != (tensor.shape, tensor.dtype):
        tensor.data = saved
    elif tensor.layout != torch.strided or not torch.equal(tensor, saved):
        tensor.detach().copy_(saved)  # Only if need be: an expanded tensor cannot be written to.


def _sum_of(weight: Tensor) -> str:
    return repr(weight.detach().sum().item())  # As text, NaN equals itself.


def _check_unchanged(weight: Tensor, checksum: str) -> None:
    if _sum_of(weight) != checksum:
        warnings.warn(
            "The model itself changes a weight that no optimizer trains, as a momentum encoder "
            "does. Such weights are not copied, and so were not put back. Build the model again.",
            RuntimeWarning,
            stacklevel=2,
        )


def _save_items(container: Any, undo: ExitStack) -> None:
    if type(container) in (*_DICTS, *_LISTS):
        undo.callback(_put_items, container, copy.copy(container))


def _put_items(container: Any, saved: Any) -> None:
    is_dict = isinstance(saved, dict)
    now, before = ([*each, *(each.values() if is_dict else ())] for each in (container, saved))
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        container.clear()
        (container.update if is_dict else container.extend)(saved)


def _save_place(owner: Any, undo: ExitStack, seen: set[int]) -> None:
    """A loader's epoch, its workers, and whatever else it and its samplers keep in attributes."""
    is_outermost, attributes = not seen, getattr(owner, "__dict__", {})
    seen.add(id(owner))
    if isinstance(owner, Cycle):
        undo.callback(owner.load_state_dict, copy.deepcopy(owner.state_dict()))
    elif isinstance(owner, Iterator) and (is_outermost or not attributes):
        raise TypeError(
            f"data reads from a {type(owner).__name__}, an iterator whose batches could not be put "
            "back. Pass something that can be opened again, such as a DataLoader."
        )
    elif hasattr(owner, "set_epoch") or not is_dataset(owner) or isinstance(owner, Sampler):
        if hasattr(owner, "set_epoch") and isinstance(getattr(owner, "epoch", None), int):
            undo.callback(owner.set_epoch, owner.epoch)  # It may be in memory that workers share.
        for container in (attributes, *attributes.values()):
            _save_items(container, undo)
    for name in _INNER:
        if (inner := attributes.get(name)) is not None and id(inner) not in seen:
            _save_place(inner, undo, seen)


def _with_closures(functions: Iterable[object]) -> Iterator[object]:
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
