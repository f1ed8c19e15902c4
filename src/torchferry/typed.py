"""Tensor subclasses for images, masks and categories, which carry metadata.

>>> image = TensorImage(torch.zeros(3, 2, 2), source="scan")
>>> (image + 1)[0, 0]
TensorImage([1., 1.], meta={'source': 'scan'})
>>> type(torch.nn.Conv2d(3, 1, 1)(image))
<class 'torch.Tensor'>
"""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchferry import tree
from torchferry._base.torch_private import attribute_getters, run_plainly
from torchferry._convert import arrays, subclasses
from torchferry._convert.tensors import tensor, to_tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "TensorBase",
    "TensorCategory",
    "TensorImage",
    "TensorImageBW",
    "TensorImageBase",
    "TensorMask",
    "TensorMultiCategory",
    "like",
    "plain",
]

_T = TypeVar("_T", bound="TensorBase")
_Meta = dict[str, Any]

# How many leading arguments pass their type to the result, where it is not all of them.
_TYPING_ARGUMENTS: dict[Callable[..., Any], int] = {
    # These hand out gradients, or tensors that exist already.
    **dict.fromkeys([*attribute_getters(), torch.autograd.grad], 0),
    # These take only positions, a shape or a dtype from the other arguments.
    **dict.fromkeys([Tensor.__getitem__, Tensor.index_select, torch.index_select], 1),
    **dict.fromkeys([Tensor.gather, torch.gather, Tensor.to, Tensor.type_as], 1),
    **dict.fromkeys([Tensor.view_as, Tensor.reshape_as, Tensor.expand_as], 1),
}
_CLASSES: set[type] = set()
_ORDINARY_CLASSES: set[type] = set()  # Those with no `__torch_function__` of their own.
_SIMPLE_OPERANDS = {int, float, slice, tuple, Tensor}


def _register(cls: type) -> None:
    _CLASSES.add(cls)  # A set is quicker to ask than `isinstance`, at every operation.
    if inspect.getattr_static(cls, "__torch_function__") is vars(TensorBase)["__torch_function__"]:
        _ORDINARY_CLASSES.add(cls)
    torch.serialization.add_safe_globals([cls])  # Or `torch.load` would reject its files.


class TensorBase(Tensor, subclasses.Typed):
    """A tensor whose class and `meta` persist through operations, indexing, moves and saving.

    It shares the memory and autograd history of `data`. An operation with a parameter, or with an
    unrelated typed class, gives a plain tensor. Tensors that are combined keep only the metadata
    that they share.

    >>> torch.stack([TensorBase(1, unit="m", row=0), TensorBase(2, unit="m", row=1)])
    TensorBase([1, 2], meta={'unit': 'm'})
    """

    def __new__(cls: type[_T], data: Any, /, **meta: Any) -> _T:
        for option in ("dtype", "device", "requires_grad"):
            if option in meta:
                raise TypeError(
                    f"Keywords become metadata, so {option}= would not change the tensor. "
                    f"Write {cls.__name__}(torch.tensor(data, {option}=...))."
                )
        values = data if isinstance(data, Tensor) else to_tensor(data)
        if not isinstance(values, Tensor):
            values = tensor(data)  # Stacks a list of tensors, and says what is wrong with the rest.
        return _retyped(
            values, cls, {**data.meta, **meta} if isinstance(data, TensorBase) else meta
        )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls)

    @functools.cached_property
    def meta(self) -> _Meta:
        """The metadata. Each tensor has a dict of its own, but shares the values in it."""
        return {}

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if is_dynamo_compiling():  # A graph cannot carry metadata, so it computes on plain values.
            return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        if len(types) > 1 and not all(t is Tensor or issubclass(t, TensorBase) for t in types):
            # Another library's subclass has rules of its own, and gets to apply them.
            return func(*plain(args), **plain(kwargs or {}))
        result = run_plainly(func, types, args, kwargs or {})

        if kwargs:
            if kwargs.get("out") is not None:
                _retype_out(args, **kwargs)
                return result
            args = (*args, *kwargs.values())
        if func in _TYPING_ARGUMENTS:
            args = args[: _TYPING_ARGUMENTS[func]]
        if type(result) is Tensor:
            _propagate(args, result)
        elif isinstance(result, (tuple, list)) and result and isinstance(result[0], Tensor):
            for output in result:
                if type(output) is Tensor:
                    _propagate(args, output)
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        text: str = Tensor.__repr__(self)  # type: ignore[no-untyped-call]
        return f"{text[:-1]}, meta={self.meta!r})" if self.meta else text

    def __format__(self, spec: str) -> str:
        return format(arrays.plain(self), spec) if spec or self.ndim == 0 else str(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # torch's own way would bring back a tensor that needs gradients as no longer a leaf.
        values = arrays.plain(self).detach()
        return _rebuild, (type(self), values, self.requires_grad, vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorBase":
        values = copy.deepcopy(arrays.plain(self).detach(), memo)
        memo[id(self)] = clone = _rebuild(type(self), values, self.requires_grad, {})
        vars(clone).update(copy.deepcopy(vars(self), memo))
        if self.is_leaf:
            clone.grad = copy.deepcopy(self.grad, memo)
        return clone


class TensorCategory(TensorBase):
    """Class indices, one for each sample."""


class TensorMultiCategory(TensorCategory):
    """Any number of classes for each sample."""


class TensorImageBase(TensorBase):
    """Anything that can be drawn as a picture."""

    def show(self, ax: "Axes | None" = None, **imshow: Any) -> "Axes":
        """Draw this with `ferry.plot.image`, and return the axes."""
        from torchferry import plot  # Most users of these classes never draw.

        return plot.image(self, ax=ax, **imshow)


class TensorImage(TensorImageBase):
    """An image, with its channels first or last."""


class TensorImageBW(TensorImage):
    """An image of one channel, drawn in grey."""


class TensorMask(TensorImageBase, subclasses.Mask):
    """A class index for each pixel, drawn as translucent colours over what the axes hold."""


def like(new: Any, old: Any) -> Any:
    """Give each tensor in `new` the class and metadata of its counterpart in `old`.

    Where the counterpart is not typed, or the leaf has another type already, it stays as it is.

    >>> like(torch.ones(1), TensorMask([0], classes=2))
    TensorMask([1.], meta={'classes': 2})
    """

    def retype(leaf: object, source: object) -> object:
        if not (isinstance(source, TensorBase) and isinstance(leaf, Tensor)):
            return leaf
        if isinstance(leaf, TensorBase) and not isinstance(source, type(leaf)):
            return leaf
        own = leaf.meta if isinstance(leaf, TensorBase) else {}
        return _retyped(leaf, type(source), {**source.meta, **own})

    return tree.map(retype, new, tree.broadcast(old, new))


def plain(data: Any) -> Any:
    """Turn the typed tensors in nested data into plain ones that share memory and autograd.

    >>> plain({"label": TensorCategory(3)})
    {'label': tensor(3)}
    """
    return tree.map(arrays.plain, data)


def _retyped(values: Tensor, cls: type[_T], meta: _Meta) -> _T:
    typed = values.as_subclass(cls)
    typed.meta = meta
    return typed


def _rebuild(cls: type[_T], values: Tensor, requires_grad: bool, attributes: _Meta) -> _T:
    """Unpickle. Saved files call this by name, so its name and arguments must stay."""
    if not (isinstance(cls, type) and issubclass(cls, TensorBase) and type(values) is Tensor):
        raise TypeError(f"Cannot rebuild a typed tensor as {cls!r} from {type(values).__name__}.")
    leaf: Any = values.detach().requires_grad_(requires_grad)
    leaf.__class__ = cls
    vars(leaf).update(attributes, meta=dict(attributes.get("meta", {})))
    typed: _T = leaf
    return typed


def _propagate(inputs: Sequence[Any], output: Any) -> None:
    """Give a plain output, in place, the class and metadata that follow from the inputs."""
    kind: Any = None
    shared: _Meta = {}
    mixed = False
    for argument in inputs:
        joined = type(argument) is list or type(argument) is tuple
        for value in argument if joined else (argument,):
            cls = type(value)
            if cls is kind:
                shared = _shared_meta(shared, value.meta)
            elif cls in _CLASSES:
                if kind is None:
                    kind = cls
                    shared = value.meta
                    continue
                if issubclass(cls, kind):
                    kind = cls
                elif not issubclass(kind, cls):
                    return
                shared = _shared_meta(shared, value.meta)
            elif value is output or cls is nn.Parameter:
                return  # A tensor that was only handed back, as by `add_`, is still the caller's.
            elif joined and cls is Tensor:
                mixed = True  # A plain sample has no metadata to share.
    if kind is not None:
        # `as_subclass` would cost as much as a small operation, and turn a leaf into a view.
        output.__class__ = kind
        output.meta = {} if mixed else shared.copy()


def _retype_out(args: Sequence[Any], /, out: Any, **kwargs: Any) -> None:
    """Retype a typed `out=`. DataLoader workers stack into one that they made from sample 0."""
    model = torch.empty(0)
    _propagate([*args, *kwargs.values()], model)
    for output in tree.leaves(out):
        if type(output) in _CLASSES:
            vars(output).pop("meta", None)
            output.__class__ = type(model)
            vars(output).update(vars(model))


def _shared_meta(first: _Meta, second: _Meta) -> _Meta:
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


def _of_one_tensor(operator: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or type(self) not in _ORDINARY_CLASSES:
            return operator(self, *args, **kwargs)
        result = run_plainly(operator, (), (self, *args), kwargs)
        if type(result) is Tensor:
            result.__class__ = type(self)
            result.meta = self.meta.copy()  # type: ignore[attr-defined]
        return result

    return method


def _of_two_operands(operator: Callable[..., Any]) -> Callable[..., Any]:
    both_propagate = operator not in _TYPING_ARGUMENTS

    def method(self: Any, other: Any) -> Any:
        kind = type(other)
        is_simple = kind in _SIMPLE_OPERANDS or kind is type(self)
        if is_dynamo_compiling() or not is_simple or type(self) not in _ORDINARY_CLASSES:
            return operator(self, other)
        result = run_plainly(operator, (), (self, other), {})
        if type(result) is Tensor:
            shared = self.meta
            if both_propagate and kind in _CLASSES:
                shared = _shared_meta(shared, other.meta)
            result.__class__ = type(self)
            result.meta = shared.copy()  # type: ignore[attr-defined]
        return result

    return method


def _add_shortcuts(make: Callable[..., Any], names: str) -> None:
    for name in names.split():
        method = make(getattr(Tensor, name))
        method.__name__ = name
        method.__qualname__ = f"TensorBase.{name}"  # pickle finds a method by this name.
        setattr(TensorBase, name, method)


_add_shortcuts(_of_one_tensor, "view reshape flatten permute transpose squeeze unsqueeze")
_add_shortcuts(_of_one_tensor, "sum mean argmax clone float long")
_add_shortcuts(_of_two_operands, "__getitem__ __add__ __sub__ __mul__ __truediv__")
_register(TensorBase)
torch.serialization.add_safe_globals([_rebuild])
