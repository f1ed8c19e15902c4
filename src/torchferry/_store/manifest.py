"""`torchferry.json`, which describes a result of arrays as a tree of nodes, and names its files."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchferry._store import values
from torchferry.tree import _spec
from torchferry.tree._paths import located

VERSION = 2
MANIFEST = "torchferry.json"

Node = dict[str, Any]


def file_names(paths: list[Any]) -> list[str]:
    """A name for the leaf at each path. Whatever a key holds, its name stays inside the folder."""
    names: dict[str, str] = {}
    for path in paths:
        parts = [re.sub(r"[^A-Za-z0-9_]", "_", str(key)) or "_" for key in path]
        name = stem = "-".join(parts)[:100] or "output"
        number = 1
        while name.lower() in names:
            number += 1
            name = f"{stem}~{number}"
        names[name.lower()] = name
    return list(names.values())


def tree_node(spec: _spec.Spec, leaves: Iterator[Node]) -> Node:
    if spec.cls is None:
        return next(leaves)
    items = [tree_node(child, leaves) for child in spec.children]
    if isinstance(spec.keys, range):
        return {"kind": "list" if issubclass(spec.cls, list) else "tuple", "items": items}
    keys = [key if isinstance(key, str | int) else repr(key) for key in spec.keys]
    node = {"kind": "dict", "keys": keys, "items": items}
    if len(set(keys)) < len(keys):
        with located("A key of the output"):
            node["exact_keys"] = values.encode(list(spec.keys)).hex()
    return node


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


def write_manifest(folder: Path, tree: Node, rows: int) -> None:
    content = {"version": VERSION if _needs_version_2(tree) else 1, "rows": rows, "tree": tree}
    (folder / MANIFEST).write_text(json.dumps(content, indent=1), encoding="utf-8")


def _needs_version_2(node: Node) -> bool:
    is_new = node["kind"] == "values" or "exact_keys" in node
    return is_new or any(map(_needs_version_2, node.get("items", [])))


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = manifest["version"] > VERSION
        if not is_newer:
            leaf_nodes(manifest["tree"])
    except (ValueError, LookupError, TypeError):
        raise ValueError(
            f"{path} is damaged, or of a form that this release does not know. "
            "Upgrade torchferry, or remove its folder and predict again."
        ) from None
    if is_newer:
        raise ValueError(
            f"{path} has format version {manifest['version']}, and this release reads up to "
            f"{VERSION}. Upgrade torchferry."
        )
    return manifest
