"""Encoding of checkpoint state into what `torch.load(weights_only=True)` accepts, and back."""

import enum
import functools
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._convert.arrays import plain

_TAG = "__torchferry__"
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_PRIMITIVES = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}


def encode(value: Any, where: str) -> Any:
    """Encode `value`, or raise for what `torch.save` would write but could not load back."""
    cls = type(value)
    if cls in _PRIMITIVES:
        return value
    if isinstance(value, Tensor):
        return _tensor(value)
    if cls in (list, tuple):
        if _PRIMITIVES.issuperset(map(type, value)):
            return cls(value)
        return cls(encode(item, f"{where}[{number}]") for number, item in enumerate(value))
    is_dict = cls in (dict, OrderedDict, Counter) and _TAG not in value
    if is_dict and _PRIMITIVES.issuperset(map(type, value)):
        if cls is dict and _PRIMITIVES.issuperset(map(type, value.values())):
            return dict(value)  # As most rows of a long history are.
        items = cls({key: encode(item, f"{where}[{key!r}]") for key, item in value.items()})
        if cls is OrderedDict:
            vars(items).update(vars(value))  # A module's state carries its layers' versions there.
        return items
    kind, *content = _tagged(value, where)
    return {_TAG: kind, "content": encode(content, where)}


def _tensor(tensor: Tensor) -> Tensor | dict[str, object]:
    if torch.nn.parameter.is_lazy(tensor):
        return {_TAG: "lazy", "content": []}
    tensor = plain(tensor).detach()
    # A view would take all of its storage along.
    is_small_view = tensor.layout is torch.strided and type(tensor) is Tensor
    is_small_view = is_small_view and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes
    return tensor.clone() if is_small_view else tensor


def _tagged(value: Any, where: str) -> tuple[Any, ...]:
    """Return the kind and the content of a value that torch cannot load as it is."""
    cls = type(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        raw = torch.from_numpy(np.array(value).reshape(-1).view(np.uint8))
        return "array", raw, value.dtype.str, list(value.shape), isinstance(value, np.generic)
    if isinstance(value, PurePath):
        return "path", str(value)
    if cls is bytes:
        return "bytes", value.hex()
    if cls is deque:
        return "deque", list(value), value.maxlen
    if cls in (set, frozenset):
        return cls.__name__, list(value)
    if cls is range:
        return "range", value.start, value.stop, value.step
    if cls in (dict, OrderedDict, Counter):
        return cls.__name__, list(value.items())
    if cls is defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", list(value.items()), value.default_factory.__name__
    if _imported(cls.__module__, cls.__qualname__) is cls:
        if isinstance(value, enum.Enum):
            return "enum", cls.__module__, cls.__qualname__, value.value
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            return "namedtuple", cls.__module__, cls.__qualname__, list(value)
    if isinstance(value, str) and not isinstance(value, enum.Enum):
        return "str", "".join(value)
    raise TypeError(
        f"{where} is a {cls.__name__}, which a checkpoint cannot hold without pickle. "
        "Make its state_dict return tensors, arrays, numbers, strings, lists and dicts."
    )


def _imported(module: str, name: str) -> Any:
    """Return a class if it is loaded already. Reading a checkpoint never imports anything."""
    try:
        return functools.reduce(
            lambda owner, part: vars(owner)[part], name.split("."), sys.modules[module]
        )
    except (KeyError, TypeError):
        return None


def decode(value: Any) -> Any:
    """Undo `encode`. Dicts are changed in place."""
    if type(value) in (list, tuple):
        return type(value)(map(decode, value))
    if not isinstance(value, dict):
        return value
    if _TAG in value:
        return _untagged(value[_TAG], *decode(value["content"]))
    for key, item in value.items():
        value[key] = decode(item)
    return value


def _untagged(kind: str, *content: Any) -> Any:
    if kind == "array":
        raw, dtype, shape, is_scalar = content
        array = raw.numpy().view(dtype).reshape(shape)
        return array[()] if is_scalar else array
    if kind in ("enum", "namedtuple"):
        module, name, value = content
        cls = _imported(module, name)
        if not (isinstance(cls, type) and issubclass(cls, enum.Enum if kind == "enum" else tuple)):
            raise ValueError(f"The checkpoint holds a {module}.{name}. Import or define it first.")
        return cls(value) if kind == "enum" else tuple.__new__(cls, value)  # type: ignore[type-var]
    builders: dict[str, Any] = {
        "lazy": torch.nn.parameter.UninitializedParameter,
        "path": Path,
        "bytes": bytes.fromhex,
        "defaultdict": lambda items, factory: defaultdict(_FACTORIES[factory], items),
        "Counter": lambda items: Counter(dict(items)),
        **{cls.__name__: cls for cls in (deque, set, frozenset, range, dict, OrderedDict, str)},
    }
    return builders[kind](*content)
