"""Checks for lossy conversion of columns: large integers beside floats, and categories."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from torchferry._convert.arrays import Array, is_large, is_numeric
from torchferry._convert.frames import Series, Table, categories, kind_of, series_of, to_blocks
from torchferry.tree._paths import LeafError


def is_rounded(table: Table) -> bool:
    """Whether integers would turn into floats that cannot hold them."""
    columns = [series for series in series_of(table) if kind_of(series) in ("number", "list")]
    return any(map(_has_large_integers, columns)) and _is_floating(columns)


def is_exact(table: Table) -> bool:
    """Whether `frames.to_array` gives the values themselves, neither rounded nor as codes."""
    columns = series_of(table)
    if "category" in map(kind_of, columns) or is_rounded(table):
        return False
    decimals = [
        series.drop_nulls().to_list() for series in columns if _element_dtype(series).is_decimal()
    ]
    # A float gives back any decimal of up to 15 digits, and integers have been checked.
    return all(d == int(d) or d == Decimal(f"{float(d):.15g}") for d in _scalars(decimals))


def _has_large_integers(series: Series) -> bool:
    if series.dtype.is_integer():
        present = series.drop_nulls()
        return len(present) > 0 and max(int(present.max()), -int(present.min())) > 2**53
    if _element_dtype(series).is_float():
        return False
    (block,), _ = to_blocks(series)
    if block.dtype.itemsize < 8 or not is_large(block).any():
        return False
    values = _scalars(series.drop_nulls().to_list())
    return any(isinstance(v, int | np.integer | Decimal) and abs(int(v)) > 2**53 for v in values)


def _element_dtype(series: Series) -> Any:
    dtype: Any = series.dtype
    while hasattr(dtype, "inner"):
        dtype = dtype.inner
    return dtype


def _scalars(rows: Any) -> Iterator[Any]:
    for row in rows:
        if isinstance(row, list | tuple | np.ndarray):
            yield from _scalars(row)
        elif row is not None:
            yield row


def check_matrix(frame: Table) -> None:
    if not is_exact(frame):
        raise LeafError(
            ValueError,
            "holds categories, or integers that one matrix of floats would round. "
            "Pass its columns apart: {name: df[name] for name in df.columns}.",
        )


def values_of(series: Series) -> Array:
    """Return a series' exact values: as numbers if one dtype holds them all, else as objects."""
    nulls = series.is_null().to_list()
    values = [None if null else value for value, null in zip(series.to_list(), nulls, strict=True)]
    choices = categories(series)
    if choices and is_numeric(np.array(choices).dtype) and not any(nulls):
        return np.array(values, np.array(choices).dtype)
    return np.fromiter(values, object, len(values))


def _is_floating(columns: list[Series]) -> bool:
    numeric = [to_blocks(series)[1] for series in columns]
    return np.result_type(*numeric).kind == "f"
