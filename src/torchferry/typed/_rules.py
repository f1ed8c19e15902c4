"""The rules that propagate class and metadata to an operation's result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchferry import tree
from torchferry._base.torch_private import attribute_getters, run_plainly

Meta = dict[str, Any]

# How many leading arguments pass their type to the result, where it is not all of them.
TYPING_ARGUMENTS: dict[Callable[..., Any], int] = {
    # These hand out gradients, or tensors that exist already.
    **dict.fromkeys([*attribute_getters(), torch.autograd.grad], 0),
    # These take only positions, a shape or a dtype from the other arguments.
    **dict.fromkeys([Tensor.__getitem__, Tensor.index_select, torch.index_select], 1),
    **dict.fromkeys([Tensor.gather, torch.gather, Tensor.to, Tensor.type_as], 1),
    **dict.fromkeys([Tensor.view_as, Tensor.reshape_as, Tensor.expand_as], 1),
}
CLASSES: set[type] = set()
ORDINARY_CLASSES: set[type] = set()  # Those with no `__torch_function__` of their own.


def propagate(inputs: Sequence[Any], output: Any) -> None:
    """Give a plain output, in place, the class and metadata that follow from the inputs."""
    kind: Any = None
    shared: Meta = {}
    mixed = False
    for argument in inputs:
        joined = type(argument) is list or type(argument) is tuple
        for value in argument if joined else (argument,):
            cls = type(value)
            if cls is kind:
                shared = shared_meta(shared, value.meta)
            elif cls in CLASSES:
                if kind is None:
                    kind = cls
                    shared = value.meta
                    continue
                if issubclass(cls, kind):
                    kind = cls
                elif not issubclass(kind, cls):
                    return
                shared = shared_meta(shared, value.meta)
            elif value is output or cls is nn.Parameter:
                return  # A tensor that was only handed back, as by `add_`, is still the caller's.
            elif joined and cls is Tensor:
                mixed = True  # A plain sample has no metadata to share.
    if kind is not None:
        # `as_subclass` would cost as much as a small operation, and turn a leaf into a view.
        output.__class__ = kind
        output.meta = {} if mixed else shared.copy()


def retype_out(args: Sequence[Any], /, out: Any, **kwargs: Any) -> None:
    """Retype a typed `out=`. DataLoader workers stack into one that they made from sample 0."""
    model = torch.empty(0)
    propagate([*args, *kwargs.values()], model)
    for output in tree.leaves(out):
        if type(output) in CLASSES:
            vars(output).pop("meta", None)
            output.__class__ = type(model)
            vars(output).update(vars(model))


def shared_meta(first: Meta, second: Meta) -> Meta:
    """Return the entries that two dicts of metadata share."""
    for key, value in first.items():
        if key not in second or second[key] is not value:
            return {k: v for k, v in first.items() if k in second and _same(v, second[k])}
    return first


def _same(a: object, b: object) -> bool:
    """Compare two values of metadata, for which `==` may not give a truth value."""
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.device == b.device and not a.is_meta and torch.equal(a, b)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple) and type(a) is type(b):
        return len(a) == len(b) and all(map(_same, a, b))
    try:
        equal = a == b
    except (RuntimeError, TypeError, ValueError):  # An object that holds arrays, say.
        return False
    return isinstance(equal, bool | np.bool_) and bool(equal)


# Fast paths for common methods: `__torch_function__` alone outweighs a tiny operation.

_SIMPLE_OPERANDS = {int, float, slice, tuple, Tensor}


def _of_one_tensor(operator: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or type(self) not in ORDINARY_CLASSES:
            return operator(self, *args, **kwargs)
        result = run_plainly(operator, (), (self, *args), kwargs)
        if type(result) is Tensor:
            result.__class__ = type(self)
            result.meta = self.meta.copy()  # type: ignore[attr-defined]
        return result

    return method


def _of_two_operands(operator: Callable[..., Any]) -> Callable[..., Any]:
    both_propagate = operator not in TYPING_ARGUMENTS

    def method(self: Any, other: Any) -> Any:
        kind = type(other)
        is_simple = kind in _SIMPLE_OPERANDS or kind is type(self)
        if is_dynamo_compiling() or not is_simple or type(self) not in ORDINARY_CLASSES:
            return operator(self, other)
        result = run_plainly(operator, (), (self, other), {})
        if type(result) is Tensor:
            shared = (
                shared_meta(self.meta, other.meta)
                if both_propagate and kind in CLASSES
                else self.meta
            )
            result.__class__ = type(self)
            result.meta = shared.copy()  # type: ignore[attr-defined]
        return result

    return method


SHORTCUTS = {
    name: shortcut(getattr(Tensor, name))
    for shortcut, names in [
        (_of_one_tensor, "view reshape flatten permute transpose squeeze unsqueeze"),
        (_of_one_tensor, "sum mean argmax clone float long"),
        (_of_two_operands, "__getitem__ __add__ __sub__ __mul__ __truediv__"),
    ]
    for name in names.split()
}
