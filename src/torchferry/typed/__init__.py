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

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchferry import tree
from torchferry._base.torch_private import run_plainly
from torchferry._convert import arrays, subclasses
from torchferry._convert.tensors import tensor, to_tensor
from torchferry.typed import _rules
from torchferry.typed._rules import SHORTCUTS, TYPING_ARGUMENTS, Meta, propagate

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


def _register(cls: type) -> None:
    _rules.CLASSES.add(cls)  # A set is quicker to ask than `isinstance`, at every operation.
    if inspect.getattr_static(cls, "__torch_function__") is vars(TensorBase)["__torch_function__"]:
        _rules.ORDINARY_CLASSES.add(cls)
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
    def meta(self) -> Meta:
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
                _rules.retype_out(args, **kwargs)
                return result
            args = (*args, *kwargs.values())
        if func in TYPING_ARGUMENTS:
            args = args[: TYPING_ARGUMENTS[func]]
        if type(result) is Tensor:
            propagate(args, result)
        elif isinstance(result, (tuple, list)) and result and isinstance(result[0], Tensor):
            for output in result:
                if type(output) is Tensor:
                    propagate(args, output)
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


def _retyped(values: Tensor, cls: type[_T], meta: Meta) -> _T:
    typed = values.as_subclass(cls)
    typed.meta = meta
    return typed


def _rebuild(cls: type[_T], values: Tensor, requires_grad: bool, attributes: Meta) -> _T:
    """Unpickle. Saved files call this by name, so its name and arguments must stay."""
    if not (isinstance(cls, type) and issubclass(cls, TensorBase) and type(values) is Tensor):
        raise TypeError(f"Cannot rebuild a typed tensor as {cls!r} from {type(values).__name__}.")
    leaf: Any = values.detach().requires_grad_(requires_grad)
    leaf.__class__ = cls
    vars(leaf).update(attributes, meta=dict(attributes.get("meta", {})))
    typed: _T = leaf
    return typed


for _name, _shortcut in SHORTCUTS.items():
    # pickle finds a method by these names.
    _shortcut.__module__ = __name__
    _shortcut.__qualname__ = f"TensorBase.{_name}"
    _shortcut.__name__ = _name
    setattr(TensorBase, _name, _shortcut)
_register(TensorBase)
torch.serialization.add_safe_globals([_rebuild])
