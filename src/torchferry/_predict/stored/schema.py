"""Describe a result as JSON, and name its files."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchferry._batch.ragged import Ragged, assemble, offsets_of
from torchferry._convert.arrays import as_array
from torchferry._convert.values import NUMBERS, is_text, is_values
from torchferry._predict.spec import OutputSpec
from torchferry.tree import _spec
from torchferry.tree._paths import LeafError

VERSION = 1
MANIFEST = "torchferry.json"

Node = dict[str, Any]


class Names:
    """File names made from keys. Whatever a key holds, its name stays inside the folder."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def claim(self, path: tuple[Any, ...]) -> str:
        parts = [re.sub(r"[^A-Za-z0-9_]", "_", str(key)) or "_" for key in path]
        name = stem = "-".join(parts)[:100] or "output"
        number = 1
        while name.lower() in self._taken:
            number += 1
            name = f"{stem}~{number}"
        self._taken.add(name.lower())
        return name


def describe(leaves: list[Any], spec: OutputSpec) -> Node:
    names = Names()
    nodes = []
    for number, (leaf, path) in enumerate(zip(leaves, _spec.paths(spec.tree), strict=True)):
        try:
            nodes.append(_leaf_node(leaf, path, names))
        except LeafError as error:
            raise error.at(spec.name(number)) from None
    return _tree_node(spec.tree, iter(nodes))


def _tree_node(spec: _spec.Spec, leaves: Iterator[Node]) -> Node:
    if spec.cls is None:
        return next(leaves)
    items = [_tree_node(child, leaves) for child in spec.children]
    if isinstance(spec.keys, range):
        return {"kind": "list" if issubclass(spec.cls, list) else "tuple", "items": items}
    keys = [key if isinstance(key, str | int) else repr(key) for key in spec.keys]
    return {"kind": "dict", "keys": keys, "items": items}


def _leaf_node(leaf: Any, path: tuple[Any, ...], names: Names) -> Node:
    if leaf is None:
        return {"kind": "none"}
    if isinstance(leaf, Ragged):
        return {"kind": "ragged", "name": names.claim(path), "pad": np.asarray(leaf.pad).item()}
    if not isinstance(leaf, list):
        array = as_array(leaf[:0])
        name = names.claim(path)
        return {
            "kind": "array",
            "name": name,
            "dtype": array.dtype.str,
            "shape": [*array.shape[1:]],
        }
    if is_text(leaf):
        return {"kind": "text", "name": names.claim(path)}
    _check_no_nulls(leaf)
    if not isinstance(leaf[0], Mapping):
        raise LeafError(
            TypeError,
            f"is a list of {type(leaf[0]).__name__}, which cannot be stored without pickle. "
            "Return numbers, text or one mapping a row.",
        )
    fields, spec = _spec.split(leaf[0], is_values)
    nodes = [
        _field_node(field, names.claim((*path, *inner)))
        for field, inner in zip(fields, _spec.paths(spec), strict=True)
    ]
    return {"kind": "records", "record": _tree_node(spec, iter(nodes))}


def _check_no_nulls(rows: list[Any]) -> None:
    if any(row is None for row in rows):
        raise LeafError(
            ValueError, "has missing values, which cannot be stored. Fill them in first."
        )


def _field_node(field: Any, name: str) -> Node:
    if isinstance(field, str):
        return {"kind": "text", "name": name}
    return {"kind": "ragged" if _field_array(field).ndim else "scalar", "name": name, "pad": 0}


def _field_array(field: Any) -> Any:
    if isinstance(field, (Tensor, np.ndarray, *NUMBERS)) or is_values(field):
        array = np.asarray(as_array(field))
        if array.dtype.kind in "biufc":
            return array
    raise LeafError(
        TypeError,
        f"has a row that holds a {type(field).__name__}, which cannot be stored. "
        "Give each row the same keys, with numbers or one string under each.",
    )


def leaf_nodes(node: Node) -> list[Node]:
    if "items" in node:
        return [leaf for item in node["items"] for leaf in leaf_nodes(item)]
    return [node]


def stored_nodes(node: Node) -> list[Node]:
    """The nodes that have files."""
    found = []
    for leaf in leaf_nodes(node):
        found += leaf_nodes(leaf["record"]) if leaf["kind"] == "records" else [leaf]
    return [leaf for leaf in found if leaf["kind"] != "none"]


def rebuilt(node: Node, leaves: Iterator[Any]) -> Any:
    """The tree in plain dicts, tuples and lists."""
    if "items" not in node:
        return next(leaves)
    items = [rebuilt(item, leaves) for item in node["items"]]
    if node["kind"] == "dict":
        return dict(zip(node["keys"], items, strict=True))
    return items if node["kind"] == "list" else tuple(items)


def encoded(node: Node, leaf: Any) -> list[Any]:
    """One leaf's rows as an array or `Ragged` for each of its `stored_nodes`."""
    kind = node["kind"]
    if kind == "none":
        return []
    if kind == "array":
        return [as_array(leaf)]
    if kind == "ragged":
        return [leaf._ferry_map(as_array)]
    if kind == "text":
        return [_text(leaf)]
    columns = zip(*(_fields(node["record"], row) for row in leaf), strict=True)
    return [_column(*pair) for pair in zip(leaf_nodes(node["record"]), columns, strict=True)]


def _fields(node: Node, value: Any) -> list[Any]:
    if "items" not in node:
        return [value]
    keys = node.get("keys", range(len(node["items"])))
    try:
        if len(value) != len(keys):
            raise KeyError
        parts = [value[key] for key in keys]
    except (LookupError, TypeError):
        raise LeafError(
            ValueError, f"has rows with other keys than {list(keys)}. Make them alike."
        ) from None
    return [field for pair in zip(node["items"], parts, strict=True) for field in _fields(*pair)]


def _column(node: Node, fields: tuple[Any, ...]) -> Ragged:
    if node["kind"] == "text":
        return _text(list(fields))
    arrays = [_field_array(field) for field in fields]
    if any(bool(array.ndim) != (node["kind"] == "ragged") for array in arrays):
        raise LeafError(ValueError, "has a key that is one number in some rows and many in others.")
    return Ragged(
        [
            [] if type(f) is list and not f else np.atleast_1d(a)
            for f, a in zip(fields, arrays, strict=True)
        ]
    )


def _text(rows: list[Any]) -> Ragged:
    if not is_text(rows):
        _check_no_nulls(rows)
        raise LeafError(TypeError, "mixes text with other values. Make every row a string.")
    data = [row.encode("utf-8", "surrogatepass") for row in rows]
    values = np.frombuffer(b"".join(data), np.uint8)
    return assemble(values, offsets_of([len(row) for row in data]), None, 0)
