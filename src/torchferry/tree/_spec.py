"""Tree specs: the structure of a tree, apart from its leaves."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchferry.tree._nodes import node_of
from torchferry.tree._paths import LeafError, Path, TooDeep
from torchferry.tree._walk import MAX_DEPTH, IsLeaf


class Spec:
    """The structure of a tree. Specs are equal when their classes and keys are."""

    __slots__ = ("children", "cls", "count", "keys", "rest")

    def __init__(
        self,
        cls: type | None = None,
        keys: Sequence[Any] = (),
        children: Sequence["Spec"] = (),
        rest: Any = None,
    ) -> None:
        self.cls = cls
        self.keys = keys
        self.children = tuple(children)
        self.rest = rest
        self.count: int = 1 if cls is None else sum([child.count for child in children])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return NotImplemented
        return (self.cls, self.keys, self.children) == (other.cls, other.keys, other.children)

    def __hash__(self) -> int:
        return hash((self.cls, self.keys, self.children))

    def __repr__(self) -> str:
        if self.cls is None:
            return "*"
        pairs = zip(self.keys, self.children, strict=True)
        return f"{self.cls.__name__}({', '.join(f'{key!r}: {child}' for key, child in pairs)})"


LEAF = Spec()


def split(data: Any, is_leaf: IsLeaf = None, name: str = "data") -> tuple[list[Any], Spec]:
    leaves: list[Any] = []
    try:
        return leaves, _split(data, is_leaf, leaves, 0)
    except LeafError as error:
        raise error.at(name) from None


def _split(data: Any, is_leaf: IsLeaf, leaves: list[Any], depth: int) -> Spec:
    node = node_of(type(data))
    if node is None or (is_leaf is not None and is_leaf(data)):
        leaves.append(data)
        return LEAF
    if depth == MAX_DEPTH:
        raise TooDeep(MAX_DEPTH)
    keys, values, rest = node.split(data)
    children: list[Spec] = []
    try:
        for value in values:
            children.append(_split(value, is_leaf, leaves, depth + 1))
    except LeafError as error:
        error.add_parent(data, keys[len(children)])
        raise
    return Spec(type(data), keys, children, rest)


def build(spec: Spec, leaves: Iterable[Any], name: str = "data") -> Any:
    try:
        return _build(spec, iter(leaves))
    except LeafError as error:
        raise error.at(name) from None


def _build(spec: Spec, leaves: Iterator[Any]) -> Any:
    node = None if spec.cls is None else node_of(spec.cls)
    if node is None:
        return next(leaves)
    values: list[Any] = []
    try:
        for child in spec.children:
            values.append(_build(child, leaves))
    except LeafError as error:
        error.add_parent(spec, spec.keys[len(values)])
        raise
    return node.build(spec.cls, spec.keys, values, spec.rest)


def paths(spec: Spec) -> list[Path]:
    if spec.cls is None:
        return [Path()]
    pairs = zip(spec.keys, spec.children, strict=True)
    return [Path((key, *path)) for key, child in pairs for path in paths(child)]


def align(
    spec: Spec,
    other: Any,
    is_leaf: IsLeaf = None,
    *,
    names: tuple[str, str],
    prefix: bool = False,
    whole: bool = False,
    path: tuple[Any, ...] = (),
) -> list[Any]:
    """The leaves of `other`, in the order of `spec`'s. With `prefix`, one may cover a subtree.

    With `whole`, whatever stands where `spec` has a leaf is taken for one. `names` are what
    errors call the two trees.
    """
    if whole and spec.cls is None:
        return [other]
    node = node_of(type(other))
    if node is None or (is_leaf is not None and is_leaf(other)):
        if spec.cls is None or prefix:
            return [other] * spec.count
        raise _mismatch(names, path, f"is a {spec.cls.__name__}", f"is a {type(other).__name__}")
    if spec.cls is None:
        raise _mismatch(names, path, "is a leaf", f"is a {type(other).__name__}")

    keys, values, _ = node.split(other)
    by_position = issubclass(spec.cls, Sequence) and (
        isinstance(other, Sequence) and range in (type(keys), type(spec.keys))
    )
    if by_position:
        if len(keys) != len(spec.keys):
            raise _mismatch(names, path, f"has {len(spec.keys)} items", f"has {len(keys)}")
    elif issubclass(spec.cls, Mapping) != isinstance(other, Mapping) and not prefix:
        raise _mismatch(names, path, f"is a {spec.cls.__name__}", f"is a {type(other).__name__}")
    elif keys != spec.keys:
        by_key = dict(zip(keys, values, strict=True))
        if by_key.keys() != set(spec.keys):
            raise _mismatch(names, path, f"has keys {list(spec.keys)}", f"has {list(keys)}")
        values = [by_key[key] for key in spec.keys]

    leaves = []
    for key, child, value in zip(spec.keys, spec.children, values, strict=True):
        leaves += align(
            child, value, is_leaf, names=names, prefix=prefix, whole=whole, path=(*path, key)
        )
    return leaves


def match(trees: Mapping[str, Any], is_leaf: IsLeaf) -> tuple[list[list[Any]], Spec]:
    """Flatten trees of one structure, in the first one's order. Errors call each by its key."""
    (first, tree), *others = trees.items()
    leaves, spec = split(tree, is_leaf, first)
    aligned = [align(spec, other, is_leaf, names=(first, name)) for name, other in others]
    return [leaves, *aligned], spec


def combine(fn: Callable[..., Any], columns: list[list[Any]], spec: Spec, name: str) -> Any:
    """Build a tree whose leaves are `fn` of the matching entries of each column."""
    results: list[Any] = []
    try:
        for arguments in zip(*columns, strict=True):
            results.append(fn(*arguments))
    except LeafError as error:
        raise error.at(f"{name}{paths(spec)[len(results)]}") from None
    return build(spec, results)


def _mismatch(names: tuple[str, str], path: tuple[Any, ...], ours: str, theirs: str) -> ValueError:
    return ValueError(
        f"{names[1]}{Path(path)} {theirs} but {names[0]}{Path(path)} {ours}. "
        "Give both the same structure."
    )
