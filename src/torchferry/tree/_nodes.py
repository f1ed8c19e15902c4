"""The registry of container classes, and how each kind is flattened and rebuilt."""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from torchferry.tree._mappings import (
    Parts,
    build_mapping,
    build_tensordict,
    split_mapping,
    split_tensordict,
)
from torchferry.tree._objects import attributes, with_attributes
from torchferry.tree._paths import Attribute, LeafError

T = TypeVar("T")


class Node(NamedTuple):
    """The flatten and rebuild functions of a container class.

    `split(container)` returns its keys, values and context; `build(cls, ...)` takes them back.
    """

    split: Callable[[Any], Parts]
    build: Callable[[Any, Sequence[Any], list[Any], Any], Any]


def _split_sequence(sequence: Sequence[Any]) -> Parts:
    names = getattr(type(sequence), "_fields", None) or getattr(sequence, "__match_args__", ())
    named = isinstance(sequence, tuple) and 0 < len(names) == len(sequence)
    keys = tuple(map(Attribute, names)) if named else range(len(sequence))
    return keys, list(sequence), (attributes(sequence), getattr(sequence, "maxlen", None))


def _build_sequence(
    cls: type[Any],
    keys: Sequence[Any],
    values: list[Any],
    context: tuple[dict[str, Any], int | None],
) -> Any:
    state, maxlen = context
    sequence: Any
    if hasattr(cls, "n_sequence_fields"):  # A named tuple written in C, as `torch.max` returns.
        return cls(values)
    if issubclass(cls, tuple):
        sequence = tuple.__new__(cls, values)
    elif issubclass(cls, deque):
        sequence = deque.__new__(cls)
        deque.__init__(sequence, values, maxlen)
    else:
        sequence = list.__new__(cls)
        list.extend(sequence, values)
    return with_attributes(sequence, state)


def _split_record(record: Any) -> Parts:
    state = attributes(record)
    if dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    elif isinstance(record, SimpleNamespace):
        names = list(state)
    else:
        names = [field.name for field in record.__attrs_attrs__ if hasattr(record, field.name)]
    values = [state.pop(name) if name in state else getattr(record, name) for name in names]
    return tuple(map(Attribute, names)), values, state


def _build_record(cls: type, keys: Sequence[Any], values: list[Any], state: dict[str, Any]) -> Any:
    base: Any = SimpleNamespace if issubclass(cls, SimpleNamespace) else object
    return with_attributes(
        base.__new__(cls), dict(zip(map(str, keys), values, strict=True)) | state
    )


_PLAIN_SEQUENCE = Node(
    lambda sequence: (range(len(sequence)), sequence, None),
    lambda cls, keys, values, context: cls(values),
)
_PLAIN_DICT = Node(
    lambda mapping: (tuple(mapping), list(mapping.values()), None),
    lambda cls, keys, values, context: dict(zip(keys, values, strict=True)),
)
_BUILT_IN: dict[type, Node] = {tuple: _PLAIN_SEQUENCE, list: _PLAIN_SEQUENCE, dict: _PLAIN_DICT}
_registered: dict[type, Node] = {}

# Each class is classified once. After that, its exact type finds its node, or None for a leaf.
known: dict[type, Node | None] = {}
leaf_types: set[type] = set()


def node_of(cls: type) -> Node | None:
    try:
        return known[cls]
    except KeyError:
        known[cls] = node = _classify(cls)
        if node is None:
            leaf_types.add(cls)
        return node


def _classify(cls: type) -> Node | None:
    if cls in _BUILT_IN:
        return _BUILT_IN[cls]
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
    torch = sys.modules.get("torch")
    if torch and issubclass(
        cls, (torch.Tensor, torch.Size, torch.nn.Module, torch.nn.utils.rnn.PackedSequence)
    ):
        return None
    if cls is getattr(sys.modules.get("tensordict"), "TensorDict", None):
        return Node(split_tensordict, build_tensordict)
    if issubclass(cls, Mapping):
        return Node(split_mapping, build_mapping)
    if issubclass(cls, tuple | list | deque):
        return Node(_split_sequence, _build_sequence)
    if (
        dataclasses.is_dataclass(cls)
        or hasattr(cls, "__attrs_attrs__")
        or issubclass(cls, SimpleNamespace)
    ):
        return Node(_split_record, _build_record)
    return None


def register(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, list[Any]], T],
) -> None:
    """Make a class a container, for every function of the library.

    `flatten(value)` returns `(children, context)` and `unflatten(context, children)` rebuilds it.

    >>> class Box:
    ...     def __init__(self, item, tag):
    ...         self.item, self.tag = item, tag
    >>> register(Box, lambda box: ([box.item], box.tag), lambda tag, items: Box(items[0], tag))
    >>> from torchferry import tree
    >>> vars(tree.map(abs, Box(-1, "a")))
    {'item': 1, 'tag': 'a'}
    """
    if not isinstance(cls, type) or not callable(flatten) or not callable(unflatten):
        raise TypeError("register takes a class, a flatten function and an unflatten function.")
    if cls in _BUILT_IN:
        raise ValueError(f"{cls.__name__} is a container already. Use is_leaf to keep it whole.")

    def split(value: T) -> Parts:
        parts = flatten(value)
        if not isinstance(parts, tuple) or len(parts) != 2 or not isinstance(parts[0], Iterable):
            raise TypeError(
                f"The flatten function of {cls.__name__} must return (children, context)."
            )
        children = list(parts[0])
        return range(len(children)), children, parts[1]

    def build(wanted: type, keys: Sequence[Any], values: list[Any], context: Any) -> Any:
        rebuilt = unflatten(context, values)
        if not isinstance(rebuilt, wanted):
            raise LeafError(
                TypeError,
                f"is a {wanted.__name__} but was rebuilt as a {type(rebuilt).__name__}. "
                f"Register {wanted.__name__} with an unflatten function that returns one.",
            )
        return rebuilt

    _registered[cls] = Node(split, build)
    known.clear()
    leaf_types.clear()
