"""The outputs and targets that metric functions wait for, and how they are joined."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchferry._batch.collate import concat
from torchferry._batch.index import take
from torchferry._batch.ragged import Ragged
from torchferry._batch.rows import count_rows, is_joined_list, is_leaf, rows_in
from torchferry._convert.arrays import Array
from torchferry._convert.values import is_values
from torchferry.tree import _spec
from torchferry.tree._walk import apply


class Kept(NamedTuple):
    """One batch. `places` are where its rows were before they were sorted by length."""

    output: Any
    target: Any
    rows: int | None = None
    places: Array | None = None


def joined(batches: Sequence[Kept]) -> tuple[Any, Any]:
    """All outputs and all targets, in the order of the data."""
    order = None
    if batches[0].places is not None:
        order = np.argsort(np.concatenate([batch.places for batch in batches]))
        order = None if (np.diff(order) > 0).all() else order
    counts = [batch.rows for batch in batches]
    outputs = _joined([batch.output for batch in batches], counts, order, "output")
    return outputs, _joined([batch.target for batch in batches], counts, order, "target")


def _joined(trees: list[Any], counts: list[int | None], order: Array | None, name: str) -> Any:
    def unsort(leaf: Any) -> Any:
        if order is None or rows_in(leaf) != len(order):
            return leaf
        return leaf[order] if isinstance(leaf, Ragged) else take(leaf, order)

    def join(parts: Sequence[Any]) -> Any:
        if _are_lists_of_rows(parts, counts):
            return unsort(list(itertools.chain.from_iterable(parts)))
        whole = concat(parts, ragged=True)
        return whole if order is None else apply(unsort, whole, is_joined_list)

    _, spec = _spec.split(trees[0], is_leaf, name)
    names = (f"the first batch's {name}", f"a later batch's {name}")
    leaves = [_spec.align(spec, tree, is_leaf, names=names) for tree in trees]
    return _spec.build(spec, [join(parts) for parts in zip(*leaves, strict=True)])


def _are_lists_of_rows(parts: Sequence[Any], counts: list[int | None]) -> bool:
    """A list has an item for each row, or else one for each head, which then has all the rows."""
    pairs = list(zip(parts, counts, strict=True))
    if not all(type(part) is list and rows in (None, len(part)) for part, rows in pairs):
        return False
    return any(
        is_values(item) or rows not in (None, count_rows(item))
        for part, rows in pairs
        for item in part
    )
