"""Describe a result as JSON, and name its files."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from torchferry._batch.ragged import Ragged, assemble, offsets_of
from torchferry._convert.arrays import as_array
from torchferry._convert.values import NUMBERS, is_text, is_values
from torchferry._predict.spec import OutputSpec
from torchferry._predict.stored import values
from torchferry.tree import _spec
from torchferry.tree._paths import LeafError, located

VERSION = 2
MANIFEST = "torchferry.json"

Node = dict[str, Any]


class Names:
    """File names made from keys. Whatever a key holds, its name stays inside the folder."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.lower() for name in taken}

    def claim(self, path: tuple[Any, ...]) -> str:
        parts = [re.sub(r"[^A-Za-z0-9_]", "_", str(key)) or "_" for key in path]
        name = stem = "-".join(parts)[:100] or "output"
        number = 1
        while name.lower() in self._taken:
            number += 1
            name = f"{stem}~{number}"
        self._taken.add(name.lower())
        return name


def version_of(node: Node) -> int:
    """The lowest version whose readers understand this tree."""
    if node["kind"] == "values" or "exact_keys" in node:
        return 2
    return max(map(version_of, node.get("items", [])), default=1)


def describe(leaves: list[Any], spec: OutputSpec, version: int = VERSION) -> Node:
    """The tree of an unfinished result. In version 1 the first row fixes the form of a list."""
    names = Names()
    nodes = []
    for number, (leaf, path) in enumerate(zip(leaves, _spec.paths(spec.tree), strict=True)):
        try:
            nodes.append(_leaf_node(leaf, path, names, version))
        except LeafError as error:
            raise error.at(spec.name(number)) from None
    return tree_node(spec.tree, iter(nodes), version)


def tree_node(spec: _spec.Spec, leaves: Iterator[Node], version: int = VERSION) -> Node:
    if spec.cls is None:
        return next(leaves)
    items = [tree_node(child, leaves, version) for child in spec.children]
    if isinstance(spec.keys, range):
        return {"kind": "list" if issubclass(spec.cls, list) else "tuple", "items": items}
    keys = [key if isinstance(key, str | int) else repr(key) for key in spec.keys]
    node = {"kind": "dict", "keys": keys, "items": items}
    if version > 1 and len(set(keys)) < len(keys):
        with located("A key of the output"):
            node["exact_keys"] = values.encode(list(spec.keys)).hex()
    return node


def _leaf_node(leaf: Any, path: tuple[Any, ...], names: Names, version: int) -> Node:
    if leaf is None:
        return {"kind": "none"}
    if isinstance(leaf, Ragged):
        return {"kind": "ragged", "name": names.claim(path), "pad": np.asarray(leaf.pad).item()}
    if not isinstance(leaf, list):
        array = as_array(leaf[:0])
        if array.dtype.names:
            raise LeafError(
                TypeError, "is a structured array, which cannot be stored. Return a dict of arrays."
            )
        name = names.claim(path)
        return {
            "kind": "array",
            "name": name,
            "dtype": array.dtype.str,
            "shape": [*array.shape[1:]],
        }
    if version == 1 and leaf and isinstance(leaf[0], Mapping):
        return records_node(leaf[0], path, names)
    return {"kind": "text" if version == 1 else "values", "name": names.claim(path)}


def records_node(row: Any, path: tuple[Any, ...], names: Names) -> Node:
    if not isinstance(row, Mapping):
        raise _unlike()
    fields, spec = _spec.split(row, is_values)
    nodes = [
        _field_node(field, names.claim((*path, *inner)))
        for field, inner in zip(fields, _spec.paths(spec), strict=True)
    ]
    return {"kind": "records", "record": tree_node(spec, iter(nodes), 1)}


def _unlike() -> LeafError:
    """Rows fit no `text` or `records` node. Only a resume of version 1 has no other way."""
    return LeafError(
        ValueError,
        "has rows of another form than the unfinished result can hold. "
        "Pass resume=False to start again.",
    )


def _field_node(field: Any, name: str) -> Node:
    if isinstance(field, str):
        return {"kind": "text", "name": name}
    return {"kind": "ragged" if _field_array(field).ndim else "scalar", "name": name, "pad": 0}


def _field_array(field: Any) -> Any:
    if isinstance(field, (Tensor, np.ndarray, *NUMBERS)) or is_values(field):
        try:
            array = np.asarray(as_array(field))
        except ValueError:  # Lists of different lengths.
            raise _unlike() from None
        if array.dtype.kind in "biufc":
            return array
    raise _unlike()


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
        exact = node.get("exact_keys")
        keys = values.decode(bytes.fromhex(exact)) if exact else node["keys"]
        return dict(zip(keys, items, strict=True))
    return items if node["kind"] == "list" else tuple(items)


def encoded(node: Node, leaf: Any, exact: bool = False) -> list[Any]:
    """One leaf's rows as an array or `Ragged` for each of its `stored_nodes`.

    With `exact`, records raise if a field would have to be promoted to one dtype.
    """
    kind = node["kind"]
    if kind == "none":
        return []
    if kind == "array":
        return [as_array(leaf)]
    if kind == "ragged":
        return [leaf._ferry_map(as_array)]
    if kind != "records":
        return [_column(node, leaf, exact)]
    columns = zip(*(_fields(node["record"], row) for row in leaf), strict=True)
    return [_column(*pair, exact) for pair in zip(leaf_nodes(node["record"]), columns, strict=True)]


def _fields(node: Node, value: Any) -> list[Any]:
    if "items" not in node:
        return [value]
    keys = node.get("keys", range(len(node["items"])))
    if not isinstance(value, {"dict": Mapping, "list": list, "tuple": tuple}[node["kind"]]):
        raise _unlike()
    if len(value) != len(keys) or ("keys" in node and set(value) != set(keys)):
        raise _unlike()
    pairs = zip(node["items"], keys, strict=True)
    return [field for item, key in pairs for field in _fields(item, value[key])]


def _column(node: Node, fields: Sequence[Any], exact: bool) -> Ragged:
    if node["kind"] == "text" and not is_text(fields):
        raise _unlike()
    if node["kind"] in ("text", "values"):
        data = list(map(values.encode, fields))
        joined = np.frombuffer(b"".join(data), np.uint8)
        return assemble(joined, offsets_of([len(row) for row in data]), None, 0)
    arrays = [_field_array(field) for field in fields]
    if any(bool(array.ndim) != (node["kind"] == "ragged") for array in arrays):
        raise _unlike()
    pairs = list(zip(fields, arrays, strict=True))
    rows: list[Any] = [
        [] if type(f) is list and not f else a if a.ndim else a[None] for f, a in pairs
    ]
    typed = [row for row in rows if not isinstance(row, list)]
    if len({row.ndim for row in typed}) > 1:
        raise _unlike()
    if exact and (len({row.dtype for row in typed if row.size}) > 1 or any(map(_rounds, pairs))):
        raise _unlike()
    return Ragged(rows)


def _rounds(pair: tuple[Any, Any]) -> bool:
    """Whether the array made from a list of numbers may have rounded an integer."""
    field, array = pair
    if not isinstance(field, list | tuple) or array.dtype.kind not in "fc":
        return False
    return bool((abs(array[np.isfinite(array)]).astype(float) >= 2**53).any())
