"""The single-pass map over leaves. It is the hot path of `to_device`."""

from collections.abc import Callable
from typing import Any

from torchferry.tree._nodes import known, leaf_types, node_of
from torchferry.tree._paths import LeafError, TooDeep

MAX_DEPTH = 128

IsLeaf = Callable[[Any], bool] | None


def apply(fn: Callable[[Any], Any], data: Any, is_leaf: IsLeaf = None, name: str = "data") -> Any:
    """Rebuild `data` with `fn` of each leaf. A `LeafError` from `fn` is given the leaf's path."""
    try:
        return _walk(fn, data, is_leaf, 0)
    except LeafError as error:
        raise error.at(name) from None


def _walk(fn: Callable[[Any], Any], data: Any, is_leaf: IsLeaf, depth: int) -> Any:
    cls = type(data)
    try:
        node = known[cls]
    except KeyError:
        node = node_of(cls)
    if node is None or (is_leaf is not None and is_leaf(data)):
        return fn(data)
    if depth == MAX_DEPTH:
        raise TooDeep(MAX_DEPTH)

    # The three built-in containers need no splitting, and a leaf no call of its own to be
    # recognised. Either would double the cost.
    if cls is tuple or cls is list:
        keys = None
        values = data
    elif cls is dict:
        items = {}
        try:
            for key, value in data.items():
                is_known = type(value) in leaf_types
                items[key] = fn(value) if is_known else _walk(fn, value, is_leaf, depth + 1)
        except LeafError as error:
            error.add_parent(data, key)
            raise
        return items
    else:
        keys, values, rest = node.split(data)

    results: list[Any] = []
    try:
        for value in values:
            is_known = type(value) in leaf_types
            results.append(fn(value) if is_known else _walk(fn, value, is_leaf, depth + 1))
    except LeafError as error:
        error.add_parent(data, len(results) if keys is None else keys[len(results)])
        raise
    if keys is None:
        return results if cls is list else tuple(results)
    return node.build(cls, keys, results, rest)
