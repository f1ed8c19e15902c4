"""Awkward containers and arrays, over which the laws are tested."""

import functools
from collections import ChainMap, OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace

import attrs
import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Frozen:
    a: object
    b: object


@dataclass(slots=True)
class Slotted:
    a: object
    b: object = field(init=False)


@attrs.frozen
class Attrs:
    _a: object
    b: object


class Tagged(dict):
    def __init__(self, tag, **items):
        super().__init__(**items)
        self.tag = tag


class TaggedList(list):
    def __init__(self, tag, items):
        super().__init__(items)
        self.tag = tag


class TaggedTuple(tuple):
    def __new__(cls, tag, items):
        self = super().__new__(cls, items)
        self.tag = tag
        return self


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class ReadOnly(Mapping):
    def __init__(self, tag, **items):
        self.tag, self._items = tag, items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


def slotted(a, b):
    record = Slotted(a)
    record.b = b
    return record


def by_key(box):
    return box["a"], box["b"]


def by_attribute(box):
    return box.a, box.b


# How to put two values into each container, and how to get them out without the library.
CONTAINERS = {
    "tuple": (lambda a, b: (a, b), tuple),
    "list": (lambda a, b: [a, b], tuple),
    "deque": (lambda a, b: deque([a, b], maxlen=5), tuple),
    "namedtuple": (Pair, by_attribute),
    "list subclass": (lambda a, b: TaggedList("tag", [a, b]), tuple),
    "tuple subclass": (lambda a, b: TaggedTuple("tag", [a, b]), tuple),
    "dict": (lambda a, b: {"a": a, "b": b}, by_key),
    "OrderedDict": (lambda a, b: OrderedDict(a=a, b=b), by_key),
    "defaultdict": (lambda a, b: defaultdict(list, a=a, b=b), by_key),
    "dict subclass": (lambda a, b: Tagged("tag", a=a, b=b), by_key),
    "own __dict__": (lambda a, b: OwnDict(a=a, b=b), by_attribute),
    "UserDict": (lambda a, b: UserDict(a=a, b=b), by_key),
    "proxy": (lambda a, b: MappingProxyType({"a": a, "b": b}), by_key),
    "ChainMap": (lambda a, b: ChainMap({"b": b}, {"a": a}), by_key),
    "Mapping": (lambda a, b: ReadOnly("tag", a=a, b=b), by_key),
    "frozen dataclass": (Frozen, by_attribute),
    "slotted dataclass": (slotted, by_attribute),
    "attrs": (Attrs, lambda box: (box._a, box.b)),
    "namespace": (lambda a, b: SimpleNamespace(a=a, b=b), by_attribute),
}

DTYPES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16", "Q"]


@st.composite
def arrays(draw, rows=None):
    """Arrays of any numeric dtype, in any byte order and memory layout."""
    dtype = np.dtype(draw(st.sampled_from(DTYPES))).newbyteorder(draw(st.sampled_from("=>")))
    shape = draw(np_st.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3))
    array = draw(np_st.arrays(dtype, shape if rows is None else (rows, *shape)))
    layout = draw(st.sampled_from(["plain", "reversed", "fortran", "field", "read-only"]))
    if layout == "reversed" and array.ndim:
        return array[::-1]
    if layout == "fortran" and array.ndim:
        return np.asfortranarray(array)
    if layout == "field":
        records = np.zeros(array.shape, [("gap", "u1"), ("value", dtype)])
        records["value"] = array
        return records["value"]
    array.flags.writeable = layout != "read-only"
    return array


def trees(leaves):
    """Pairs of a nested container and its leaves in order."""

    def nest(children):
        def build(name, left, right):
            return CONTAINERS[name][0](left[0], right[0]), left[1] + right[1]

        return st.builds(build, st.sampled_from(sorted(CONTAINERS)), children, children)

    return st.recursive(leaves.map(lambda leaf: (leaf, [leaf])), nest, max_leaves=6)


def nested(depth, leaf):
    return functools.reduce(lambda inner, _: {"x": inner}, range(depth), leaf)


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


class Spy(torch.nn.Module):
    """Records the rows of each call."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.sizes = inner, []

    def forward(self, x):
        self.sizes.append(len(x))
        return self.inner(x)
