"""Checks for lossy conversion of columns: large integers beside floats, and categories."""

import numpy as np

from torchferry._convert.arrays import Array, is_numeric
from torchferry._convert.frames import Series, Table, categories, kind_of, series_of, to_blocks
from torchferry.tree._paths import LeafError


def is_rounded(table: Table) -> bool:
    """Whether nulls or float columns would turn integers into floats that cannot hold them."""
    columns = series_of(table)
    integers = [series.drop_nulls() for series in columns if series.dtype.is_integer()]
    is_large = any(len(s) and max(int(s.max()), -int(s.min())) > 2**53 for s in integers)
    return is_large and _is_floating(columns)


def is_exact(table: Table) -> bool:
    """Whether `frames.to_array` gives the values themselves, neither rounded nor as codes."""
    return "category" not in map(kind_of, series_of(table)) and not is_rounded(table)


def check_matrix(frame: Table) -> None:
    if not is_exact(frame):
        raise LeafError(
            ValueError,
            "holds categories, or integers that one matrix of floats would round. "
            "Pass its columns apart: {name: df[name] for name in df.columns}.",
        )


def values_of(series: Series) -> Array:
    """The values of a series that is not exact, as numbers if an array holds them all."""
    nulls = series.is_null().to_list()
    values = [None if null else value for value, null in zip(series.to_list(), nulls, strict=True)]
    choices = categories(series)
    if choices and is_numeric(np.array(choices).dtype) and not any(nulls):
        return np.array(values, np.array(choices).dtype)
    return np.fromiter(values, object, len(values))


def _is_floating(columns: list[Series]) -> bool:
    numeric = [to_blocks(series)[1] for series in columns if kind_of(series) == "number"]
    return np.result_type(*numeric).kind == "f"
