"""Access to an object's attributes that bypasses `__init__` and `__setattr__`."""

import functools
from collections.abc import Mapping
from types import MemberDescriptorType
from typing import Any, TypeVar

T = TypeVar("T")


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    )


@functools.lru_cache(maxsize=1024)
def _cached_properties(cls: type) -> frozenset[str]:
    return frozenset(
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if isinstance(member, functools.cached_property)
    )


def attributes(value: object) -> dict[str, Any]:
    """Return the attributes that are set, but not cached properties, which would go stale."""
    cls: type = type(value)
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        found = {}
    for name in _slots(cls):
        try:
            found[name] = object.__getattribute__(value, name)
        except AttributeError:
            continue
    for name in _cached_properties(cls):
        found.pop(name, None)
    return found


def with_attributes(value: T, state: Mapping[str, Any]) -> T:
    """Set attributes without calling `__setattr__`, so that frozen classes work too."""
    cls: type = type(value)
    slots = _slots(cls)
    for name, item in state.items():
        if name in slots:
            object.__setattr__(value, name, item)
        else:
            object.__getattribute__(value, "__dict__")[name] = item
    return value
