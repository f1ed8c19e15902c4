"""Functions over nested data (pytrees) that rebuild each container as its own class.

Containers are tuples, lists, deques, mappings, named tuples, dataclasses, attrs classes,
`SimpleNamespace`, their subclasses and registered types. Everything else is a leaf, and so are
`torch.Size`, `PackedSequence` and modules. A cycle, or nesting beyond 128 levels, raises
ValueError.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torchferry.tree import _spec, _walk
from torchferry.tree._nodes import register
from torchferry.tree._walk import IsLeaf

__all__ = [
    "broadcast",
    "flatten",
    "leaves",
    "map",
    "map_with_path",
    "register",
    "unflatten",
    "zip",
]


def map(fn: Callable[..., Any], data: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """Apply `fn` to each leaf, with the matching leaves of `rest`. Mappings match by key.

    >>> map(lambda a, b: a + b, {"x": 1, "y": [2]}, {"y": [20], "x": 10})
    {'x': 11, 'y': [22]}
    """
    if not rest:
        return _walk.apply(fn, data, is_leaf)
    columns, spec = _matched(data, rest, is_leaf)
    return _spec.combine(fn, columns, spec, "data")


def map_with_path(fn: Callable[..., Any], data: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """Like `map`, but `fn` first gets the leaf's path: a tuple of keys, which prints as code.

    >>> map_with_path(lambda path, leaf: f"data{path}", {"x": [0]})
    {'x': ["data['x'][0]"]}
    """
    columns, spec = _matched(data, rest, is_leaf)
    return _spec.combine(fn, [_spec.paths(spec), *columns], spec, "data")


def leaves(data: Any, *, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves, depth first, with mappings in their own order.

    >>> leaves({"b": (1, None), "a": "text"})
    [1, None, 'text']
    """
    return _spec.split(data, is_leaf)[0]


def flatten(data: Any, *, is_leaf: IsLeaf = None) -> tuple[list[Any], _spec.Spec]:
    """The leaves, and an opaque spec of the structure that `unflatten` puts them back into."""
    return _spec.split(data, is_leaf)


def unflatten(spec: _spec.Spec, leaves: Iterable[Any]) -> Any:
    """Build a tree from a structure and its leaves.

    >>> _, spec = flatten({"x": (1, 2)})
    >>> unflatten(spec, "ab")
    {'x': ('a', 'b')}
    """
    if not isinstance(spec, _spec.Spec):
        raise TypeError(f"The spec from flatten comes first, not a {type(spec).__name__}.")
    values = list(leaves)
    if len(values) != spec.count:
        raise ValueError(f"The spec holds {spec.count} leaves, but {len(values)} were given.")
    return _spec.build(spec, values)


def broadcast(prefix: Any, data: Any, *, is_leaf: IsLeaf = None) -> Any:
    """The structure of `data`, filled from `prefix`, whose leaves may each cover a subtree.

    >>> broadcast(("a", "b"), ({"x": 1, "y": 2}, 3))
    ({'x': 'a', 'y': 'a'}, 'b')
    """
    _, spec = _spec.split(data, is_leaf)
    values = _spec.align(spec, prefix, is_leaf, names=("data", "prefix"), prefix=True)
    return _spec.build(spec, values)


def zip(trees: Iterable[Any], *, is_leaf: IsLeaf = None) -> Any:
    """Turn trees of one structure into one tree of lists.

    >>> zip([{"x": 1}, {"x": 2}])
    {'x': [1, 2]}
    """
    trees = list(trees)
    if not trees:
        raise ValueError("zip needs at least one tree to take the structure from.")
    columns, spec = _matched(trees[0], trees[1:], is_leaf)
    return _spec.combine(lambda *leaves: list(leaves), columns, spec, "data")


def _matched(data: Any, rest: Iterable[Any], is_leaf: IsLeaf) -> tuple[list[list[Any]], _spec.Spec]:
    return _spec.match({f"trees[{n}]": tree for n, tree in enumerate([data, *rest])}, is_leaf)
