"""What counts as one column of values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from torchferry.tree._nodes import node_of
from torchferry.tree._walk import MAX_DEPTH

NUMBERS = (int, float, complex, np.number, np.bool_)
_STARTS_A_COLUMN = (*NUMBERS, str, list, tuple)
_starts_no_column: set[type] = set()


class Indexable(Protocol):
    """Anything with a length that can be indexed."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class _HasArrayInterface(Protocol):
    @property
    def __array_interface__(self) -> object: ...


ArrayLike: TypeAlias = npt.ArrayLike | Indexable | _HasArrayInterface
"""What `np.asarray` reads. NumPy's own alias leaves out images, and sequences such as `Chunks`."""


def is_values(data: Any) -> bool:
    """Whether this is a plain list or tuple of only strings, or of only numbers at one depth."""
    cls = type(data)
    if cls is not tuple and cls is not list:
        return False
    if not data:
        return cls is list
    # A failing isinstance is slow, and nearly every batch fails here, on its first item.
    first = type(data[0])
    if first in _starts_no_column:
        return False
    if not issubclass(first, _STARTS_A_COLUMN):
        _starts_no_column.add(first)
        return False
    return is_text(data) or _only_numbers(data)


def is_text(data: object) -> bool:
    """Whether this is a plain list or tuple of one or more strings and nothing else."""
    if type(data) is not list and type(data) is not tuple:
        return False
    return len(data) > 0 and all(isinstance(row, str) for row in data)


def is_missing(value: object) -> bool:
    """Whether this is `None`, or the NaN that pandas puts in its place."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_records(data: object) -> bool:
    """Whether this is a plain list of mappings, one per row."""
    return type(data) is list and all(isinstance(row, Mapping) for row in data)


def _only_numbers(data: Sequence[Any]) -> bool:
    # The first path down gives the depth, so that a cycle or a tensor is met early.
    first: Any = data
    depth = 0
    while type(first) in (list, tuple) and first and depth <= MAX_DEPTH:
        depth = depth + 1
        first = next((row for row in first if not _is_empty(row)), first[0])
    if depth > MAX_DEPTH or not (isinstance(first, NUMBERS) or _is_empty(first)):
        return False
    return _numbers_at(data, depth + _is_empty(first))


def _is_empty(row: object) -> bool:
    return type(row) is list and not row


def _numbers_at(rows: Sequence[Any], depth: int) -> bool:
    if depth == 1:
        return all(issubclass(cls, NUMBERS) for cls in set(map(type, rows)))
    return all(type(row) in (list, tuple) and _numbers_at(row, depth - 1) for row in rows)


def is_tree(option: object) -> bool:
    return node_of(type(option)) is not None
