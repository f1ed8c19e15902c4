"""Flattening and rebuilding of any Mapping subclass, whatever its constructor takes."""

import copy
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torchferry.tree._objects import attributes, with_attributes
from torchferry.tree._paths import LeafError

Parts = tuple[Sequence[Any], Sequence[Any], Any]


class _Shell(NamedTuple):
    """A mapping's state other than its items."""

    state: dict[str, Any]
    mirrors: list[str]  # Attributes that repeat an item, as in a ModelOutput.
    stores: dict[str, Any]  # Attributes that hold all the items, as in a UserDict; emptied.
    factory: Callable[[], object] | None
    is_own_dict: bool  # The `self.__dict__ = self` idiom.


def split_mapping(mapping: Mapping[Any, Any]) -> Parts:
    items = dict(mapping.items())
    state = attributes(mapping)
    mirrors = [name for name in state if name in items and state[name] is items[name]]
    stores = {}
    for name, held in state.items():
        is_store = type(held) in (dict, OrderedDict, defaultdict) and held.keys() == items.keys()
        if is_store and all(held[key] is value for key, value in items.items()):
            stores[name] = copy.copy(held)
            stores[name].clear()
    for name in (*mirrors, *stores):
        state.pop(name, None)
    factory = mapping.default_factory if isinstance(mapping, defaultdict) else None
    is_own_dict = isinstance(mapping, dict) and getattr(mapping, "__dict__", None) is mapping
    return tuple(items), list(items.values()), _Shell(state, mirrors, stores, factory, is_own_dict)


def build_mapping(cls: type[Any], keys: Sequence[Any], values: list[Any], shell: _Shell) -> Any:
    items = dict(zip(keys, values, strict=True))
    if issubclass(cls, dict):
        base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
        mapping = base.__new__(cls)
        for key, value in items.items():
            base.__setitem__(mapping, key, value)
        if shell.factory is not None:
            object.__setattr__(mapping, "default_factory", shell.factory)
        if shell.is_own_dict:
            object.__setattr__(mapping, "__dict__", mapping)
    elif shell.stores or (items and len(shell.mirrors) == len(items)):
        mapping = object.__new__(cls)
    else:
        return _construct(cls, items, shell)
    stores = {name: copy.copy(empty) for name, empty in shell.stores.items()}
    for store in stores.values():
        store.update(items)
    mirrors = {name: items[name] for name in shell.mirrors}
    return with_attributes(mapping, shell.state | mirrors | stores)


def _construct(cls: type[Any], items: dict[Any, Any], shell: _Shell) -> Any:
    """The last resort, for a mapping that hides where it keeps its items."""
    try:
        mapping = cls(items)
        faithful = len(mapping) == len(items) and all(mapping[key] is items[key] for key in items)
    except Exception:  # A constructor that we guessed at can fail in any way.
        faithful = False
    if not faithful:
        raise LeafError(
            TypeError,
            f"is a {cls.__name__}, a mapping that cannot be rebuilt from its items. "
            "Pass dict(it), or describe the class with ferry.tree.register.",
        )
    # Settings are carried over. Anything larger may be the old storage.
    settings = {
        name: value
        for name, value in shell.state.items()
        if value is None or isinstance(value, str | int | float)
    }
    return with_attributes(mapping, settings)


def split_tensordict(mapping: Any) -> Parts:
    """An entry with a Python value for each row, such as text, is given as a list."""
    items, stack = dict(mapping.items()), sys.modules["tensordict"].NonTensorStack
    listed = {key: value.tolist() for key, value in items.items() if isinstance(value, stack)}
    return tuple(items), list((items | listed).values()), (len(mapping.batch_size), tuple(listed))


def build_tensordict(
    cls: type[Any], keys: Sequence[Any], values: list[Any], context: tuple[int, tuple[Any, ...]]
) -> Any:
    """A TensorDict records its device and batch shape, which the new values may have changed."""
    batch_axes, listed = context
    items = dict(zip(keys, values, strict=True))
    for key in listed:
        if type(items[key]) is list and items[key]:
            items[key] = sys.modules["tensordict"].NonTensorStack.from_list(items[key])
    mapping = cls(items)
    mapping.auto_batch_size_(batch_axes)
    return mapping
