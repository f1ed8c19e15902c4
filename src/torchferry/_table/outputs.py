"""A batch of a model's output as Arrow columns."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from torchferry._batch.digest import digest
from torchferry._batch.ragged import Ragged
from torchferry._convert.arrays import Array, as_array
from torchferry._model.calibration import has_shape
from torchferry._predict.spec import OutputSpec
from torchferry.tree import _spec
from torchferry.tree._paths import Path


def columns_of(spec: OutputSpec, leaves: list[Any]) -> dict[str, pa.Array]:
    """A column for each leaf. A bare list of one mapping a row gives one for each key."""
    columns: dict[str, pa.Array] = {}
    for number, (path, leaf) in enumerate(zip(_spec.paths(spec.tree), leaves, strict=True)):
        if leaf is None:
            continue
        try:
            column = _column(leaf)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise TypeError(
                f"{spec.name(number)} cannot be a column of a table: {error}. Return numbers, "
                "text, and lists or mappings of those, with one type in each place."
            ) from None
        found = {_name(path): column}
        if not path and pa.types.is_null(column.type):  # Other batches may give mappings.
            found = {}
        elif not path and pa.types.is_struct(column.type):
            found = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        if twice := found.keys() & columns.keys():
            raise ValueError(f"Two parts of the output would be the column {min(twice)!r}.")
        columns |= found
    return columns


def form_of(spec: OutputSpec, leaves: list[Any]) -> str:
    """A digest of what every batch of one model's output has in common."""
    forms = [
        str(_fixed_size(as_array(leaf[:0])).type) if has_shape(leaf) else type(leaf).__name__
        for leaf in leaves
    ]
    return digest([*map(_name, _spec.paths(spec.tree)), *forms])


def _name(path: Path) -> str:
    is_named = bool(path) and isinstance(path[0], str)
    return "_".join(map(str, path if is_named else ("output", *path)))


def _column(leaf: Any) -> pa.Array:
    if isinstance(leaf, Ragged):
        if leaf.shapes is None:
            values = _fixed_size(as_array(leaf.values))
            return pa.ListArray.from_arrays(pa.array(leaf.offsets, pa.int32()), values)
        kind = pa.from_numpy_dtype(as_array(leaf.values).dtype)
        for _ in range(leaf.shapes.shape[1]):
            kind = pa.list_(kind)
        return pa.array(leaf.tolist(), kind)
    if isinstance(leaf, list):
        return pa.array([_plain(row) for row in leaf])
    return _fixed_size(as_array(leaf))


def _fixed_size(rows: Array) -> pa.Array:
    """Each further axis is a fixed-size list. The values are copied."""
    column = pa.array(rows.astype(rows.dtype.newbyteorder("="), order="C").reshape(-1))
    for axis in range(rows.ndim - 1, 0, -1):
        count = int(np.prod(rows.shape[:axis]))
        if rows.shape[axis]:
            column = pa.FixedSizeListArray.from_arrays(column, rows.shape[axis])
        else:
            column = pa.ListArray.from_arrays(np.zeros(count + 1, np.int32), column)
    return column


def _plain(value: Any) -> Any:
    """Python's own values, so that a row's type does not depend on the library that made it."""
    if value is None or type(value) in (str, float, int, bool):
        return value
    if isinstance(value, Tensor | np.ndarray | np.number | np.bool_):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()} or None  # No empty struct.
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
