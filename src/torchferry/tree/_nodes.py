"""The registry of container classes, and how each kind is flattened and rebuilt."""

import copy
import dataclasses
import functools
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from torchferry.tree._paths import Attribute, LeafError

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


Parts = tuple[Sequence[Any], Sequence[Any], Any]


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


class _MappingState(NamedTuple):
    """A mapping's state other than its items."""

    state: dict[str, Any]
    mirrors: list[str]  # Attributes that repeat an item, as in a ModelOutput.
    stores: dict[str, Any]  # Attributes that hold all the items, as in a UserDict; emptied.
    factory: Callable[[], object] | None
    is_own_dict: bool  # The `self.__dict__ = self` idiom.


def _split_mapping(mapping: Mapping[Any, Any]) -> Parts:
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
    return (
        tuple(items),
        list(items.values()),
        _MappingState(state, mirrors, stores, factory, is_own_dict),
    )


def _build_mapping(
    cls: type[Any], keys: Sequence[Any], values: list[Any], context: _MappingState
) -> Any:
    items = dict(zip(keys, values, strict=True))
    if issubclass(cls, dict):
        base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
        mapping = base.__new__(cls)
        for key, value in items.items():
            base.__setitem__(mapping, key, value)
        if context.factory is not None:
            object.__setattr__(mapping, "default_factory", context.factory)
        if context.is_own_dict:
            object.__setattr__(mapping, "__dict__", mapping)
    elif context.stores or (items and len(context.mirrors) == len(items)):
        mapping = object.__new__(cls)
    else:
        return _construct(cls, items, context)
    stores = {name: copy.copy(empty) for name, empty in context.stores.items()}
    for store in stores.values():
        store.update(items)
    mirrors = {name: items[name] for name in context.mirrors}
    return with_attributes(mapping, context.state | mirrors | stores)


def _construct(cls: type[Any], items: dict[Any, Any], context: _MappingState) -> Any:
    """Rebuild through its constructor a mapping that hides where it keeps its items."""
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
        for name, value in context.state.items()
        if value is None or isinstance(value, str | int | float)
    }
    return with_attributes(mapping, settings)


def _split_tensordict(mapping: Any) -> Parts:
    """Flatten a TensorDict. An entry with a Python value a row, such as text, becomes a list."""
    items = dict(mapping.items())
    stack = sys.modules["tensordict"].NonTensorStack
    listed = {key: value.tolist() for key, value in items.items() if isinstance(value, stack)}
    return tuple(items), list((items | listed).values()), (len(mapping.batch_size), tuple(listed))


def _build_tensordict(
    cls: type[Any], keys: Sequence[Any], values: list[Any], context: tuple[int, tuple[Any, ...]]
) -> Any:
    """Rebuild a TensorDict, with the device and batch shape of its new values."""
    batch_axes, listed = context
    items = dict(zip(keys, values, strict=True))
    for key in listed:
        if type(items[key]) is list and items[key]:
            items[key] = sys.modules["tensordict"].NonTensorStack.from_list(items[key])
    mapping = cls(items)
    mapping.auto_batch_size_(batch_axes)
    return mapping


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
        return Node(_split_tensordict, _build_tensordict)
    if issubclass(cls, Mapping):
        return Node(_split_mapping, _build_mapping)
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
