"""Conversion of pandas, Polars and Arrow data to arrays, and whether it keeps every value."""

import importlib
import math
import sys
from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from torchferry._convert import arrays
from torchferry._convert.arrays import Array, exact_numbers, has_large, is_numeric
from torchferry._convert.values import NUMBERS
from torchferry.tree._paths import LeafError

if TYPE_CHECKING:
    import narwhals as nw
    from typing_extensions import TypeIs

Frame: TypeAlias = "nw.DataFrame[Any]"
Series: TypeAlias = "nw.Series[Any]"
Table: TypeAlias = "Frame | Series"
"""A frame or a series of any supported library, wrapped by narwhals."""

Kind = Literal["number", "category", "list", "text", "other"]

_CLASSES = {
    "pandas": ("DataFrame", "Series", "Index", "Categorical"),
    "polars": ("DataFrame", "Series", "LazyFrame"),
    "pyarrow": ("Table", "RecordBatch", "ChunkedArray", "Array"),
}
# narwhals is imported late, so its dtypes go by name.
_OBJECTS = ("Object", "Unknown")
_FIT_FLOAT32 = ("Boolean", "Int8", "UInt8", "Int16", "UInt16")


def is_tabular(value: object) -> bool:
    """Whether this is a frame or a series. No library is imported to find out."""
    for library, names in _CLASSES.items():
        module = sys.modules.get(library)
        if module and isinstance(value, tuple(getattr(module, name) for name in names)):
            return True
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.api.extensions.ExtensionArray)


def wrap(value: Any) -> Any:
    """The narwhals DataFrame or Series over a frame or a series."""
    import narwhals as nw

    pandas = sys.modules.get("pandas")
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(value, arrow.RecordBatch):
        value = arrow.Table.from_batches([value])
    elif arrow and isinstance(value, arrow.Array):
        value = arrow.chunked_array([value])
    elif pandas and isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        value = pandas.Series(value)
    elif pandas and isinstance(value, pandas.DataFrame) and not value.columns.is_unique:
        names = [f"{name} ({position})" for position, name in enumerate(value.columns)]
        value = value.set_axis(names, axis="columns")
    wrapped: Table | nw.LazyFrame[Any] = nw.from_native(value, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise LeafError(TypeError, "is a lazy frame. Call .collect() on it first.")
    return wrapped


def as_frame(value: object) -> "Frame | None":
    """The wrapped frame, or `None` for a series and for anything else."""
    table = wrap(value) if is_tabular(value) else None
    return table if table is not None and is_frame(table) else None


def series_of(table: Table) -> list[Series]:
    return list(table.iter_columns()) if is_frame(table) else [table]


def is_frame(table: Table) -> "TypeIs[Frame]":
    return hasattr(table, "iter_columns")


def join(tables: list[Any]) -> Any:
    """Concatenate wrapped frames or series, and return the native result."""
    import narwhals as nw

    if all(map(is_frame, tables)):
        return nw.concat(tables).to_native()
    joined = nw.concat([series.alias("values").to_frame() for series in tables])
    return joined["values"].alias(tables[0].name).to_native()


def kind_of(series: Series) -> Kind:
    """Classify a column by its dtype, or by its first values if it holds objects."""
    dtype = series.dtype
    name = type(dtype).__name__
    if dtype.is_numeric() or name == "Boolean":
        return "number"
    if name in ("Categorical", "Enum"):
        return "category"
    if name in ("List", "Array"):
        return "list"
    if name in _OBJECTS:
        present = series.head(64).drop_nulls().to_list() or series.drop_nulls().head(1).to_list()
        if all(isinstance(value, NUMBERS) for value in present):
            return "number"
        if isinstance(present[0], list | tuple | np.ndarray):
            return "list"
    return "text" if name == "String" else "other"


def lists_mappings(series: Series) -> bool:
    """Whether a column's lists hold mappings, as a chat's do, and none of the lists is missing."""
    name = _element_dtype(series)
    first = next(_scalars(series.head(1).to_list()), None) if name in _OBJECTS else None
    return (name == "Struct" or isinstance(first, dict)) and not series.null_count()


def categories(series: Series) -> list[Any] | None:
    """The categories of a pandas category or a Polars enum, in the order of their codes."""
    if kind_of(series) != "category":
        return None
    found: Any = getattr(getattr(series.to_native(), "dtype", None), "categories", None)
    return found.to_list() if hasattr(found, "to_list") else None


def values_of(series: Series) -> Array:
    """Return a series' exact values: as numbers if it has such categories, else as objects."""
    nulls = series.is_null().to_list()
    values = [None if null else value for value, null in zip(series.to_list(), nulls, strict=True)]
    choices = categories(series)
    if choices and is_numeric(np.array(choices).dtype) and not any(nulls):
        return np.array(values, np.array(choices).dtype)
    return np.fromiter(values, object, len(values))


def to_blocks(table: Table, *, may_round: bool = False) -> tuple[list[Array], np.dtype[Any]]:
    """Each column as an array, which may share its memory, and one dtype for them all."""
    columns = series_of(table)
    blocks = [_block(series) for series in columns]
    categories = [series.name for series in columns if kind_of(series) == "category"]
    floats = [s.name for s, block in zip(columns, blocks, strict=True) if block.dtype.kind in "fc"]
    if categories and floats:
        raise LeafError(
            TypeError,
            f"has the category column {categories[0]!r} beside the float column {floats[0]!r}, "
            "and its codes would become floats. Pass (df[numbers], df[categories]).",
        )
    if not may_round and _rounds(columns, blocks):
        raise arrays.would_round()
    return blocks, _common_dtype(blocks)


def width_of(blocks: list[Array]) -> int:
    """The number of matrix columns that the blocks fill. A list column fills several."""
    return sum(math.prod(block.shape[1:]) for block in blocks)


def side_by_side(blocks: list[Array], matrix: Array) -> Array:
    """Stack the blocks horizontally into `matrix`, and return it."""
    start = 0
    for block in blocks:
        width = math.prod(block.shape[1:])
        matrix[:, start : start + width] = block.reshape(len(matrix), width)
        start += width
    return matrix


def to_array(table: Table, *, may_round: bool = False) -> Array:
    """A frame as one new matrix, or a series as a new array."""
    blocks, dtype = to_blocks(table, may_round=may_round)
    if not is_frame(table):
        return blocks[0].copy()
    return side_by_side(blocks, np.empty((len(table), width_of(blocks)), dtype))


def is_rounded(table: Table) -> bool:
    """Whether integers would turn into floats that cannot hold them."""
    columns = [series for series in series_of(table) if kind_of(series) in ("number", "list")]
    return _rounds(columns, [_block(series) for series in columns])


def is_exact(table: Table) -> bool:
    """Whether `to_array` gives the values themselves, neither rounded nor as codes."""
    columns = series_of(table)
    if "category" in map(kind_of, columns) or is_rounded(table):
        return False
    decimals = [series.to_list() for series in columns if _element_dtype(series) == "Decimal"]
    # A float gives back any decimal of up to 15 digits, and integers have been checked.
    present = (value for value in _scalars(decimals) if isinstance(value, Decimal))
    return all(d == int(d) or d == Decimal(f"{float(d):.15g}") for d in present)


def check_matrix(frame: Table) -> None:
    if not is_exact(frame):
        raise LeafError(
            ValueError,
            "holds categories, or integers that one matrix of floats would round. "
            "Pass its columns apart: {name: df[name] for name in df.columns}.",
        )


def _common_dtype(blocks: list[Array]) -> np.dtype[Any]:
    dtypes = {block.dtype for block in blocks}
    return np.result_type(*dtypes) if dtypes else np.dtype(np.float64)


def _rounds(columns: list[Series], blocks: list[Array]) -> bool:
    """Whether the blocks make floats, although their columns have integers beyond 2**53."""
    if _common_dtype(blocks).kind not in "fc":
        return False
    pairs = zip(columns, blocks, strict=True)
    suspects = (s for s, block in pairs if "Float" not in _element_dtype(s) and has_large(block))
    values = _scalars(series.to_list() for series in suspects)
    return any(isinstance(v, int | np.integer | Decimal) and abs(int(v)) > 2**53 for v in values)


def _element_dtype(series: Series) -> str:
    """The name of a column's dtype, or of the one inside its lists."""
    dtype: Any = series.dtype
    while hasattr(dtype, "inner"):
        dtype = dtype.inner
    return type(dtype).__name__


def _scalars(rows: Any) -> Iterator[Any]:
    for row in rows:
        if isinstance(row, list | tuple | np.ndarray):
            yield from _scalars(row)
        elif row is not None:
            yield row


def _error(series: Series, kind: type[Exception], message: str) -> LeafError:
    subject = "is a column" if series.name in (None, "") else f"has the column {series.name!r}"
    return LeafError(kind, f"{subject} {message}")


def _block(series: Series) -> Array:
    """One column as an array of numbers, with NaN for its nulls."""
    kind = kind_of(series)
    if kind in ("text", "other"):
        raise _error(
            series,
            TypeError,
            f"of {'text' if kind == 'text' else series.dtype}, which a matrix of numbers cannot "
            "hold. Drop it, encode it, or pass it apart: (df[numbers], df[name]).",
        )
    return {"number": _numbers, "category": _codes, "list": _lists}[kind](series)


def _numbers(series: Series) -> Array:
    import narwhals as nw

    name = _element_dtype(series)
    if name in _OBJECTS:
        values = [np.nan if value is None else value for value in values_of(series)]
        if not all(isinstance(value, NUMBERS) for value in values):
            raise _error(series, TypeError, "that mixes numbers with other objects. Clean it.")
        array = exact_numbers(values)
        return array if is_numeric(array.dtype) else array.astype(np.float64)
    if name in ("Decimal", "Int128", "UInt128"):
        array = series.cast(nw.Float64).to_numpy()
        if has_large(array) and not series.null_count():
            values = series.to_list()
            integers = exact_numbers([int(value) for value in values])
            if is_numeric(integers.dtype) and integers.tolist() == values:
                return integers
        return array
    if name in _FIT_FLOAT32 and series.null_count():
        series = series.cast(nw.Float32)
    return np.asarray(series.to_numpy())


def _codes(series: Series) -> Array:
    if series.null_count():
        raise _error(series, ValueError, "with a missing category. Give nulls a category first.")
    native = series.to_native()
    if series.implementation.is_pandas_like():
        return np.asarray(native.cat.codes.to_numpy(), np.int64)
    if _element_dtype(series) == "Enum":
        return np.asarray(native.to_physical().to_numpy(), np.int64)
    raise _error(
        series,
        TypeError,
        "of categories whose codes differ between files and processes. Encode it against a fixed "
        "list: cast it to pl.Enum([...]), or use pyarrow.compute.index_in.",
    )


def _lists(series: Series) -> Array:
    values, lengths = flat_lists(series)
    if len(lengths) and (lengths != lengths[0]).any():
        fix = "Pass it apart, as ferry.Ragged(df[name])."
        raise _error(series, ValueError, f"of lists with different lengths. {fix}")
    width = lengths[0] if len(lengths) else getattr(series.dtype, "size", 0)
    return values.reshape(len(lengths), width, *values.shape[1:])


def flat_lists(series: Series) -> tuple[Array, Array]:
    """The values of a list column, joined along the first axis, and each row's length."""
    if series.null_count():
        raise _error(series, ValueError, "with a missing list. Fill or drop that row.")
    if series.implementation.is_pandas_like():
        return _flat_objects(series)
    native = series.to_native()
    if series.implementation.is_polars():
        if hasattr(native.dtype, "ext_storage"):
            return flat_lists(wrap(native.to_arrow()).alias(series.name))
        lengths = (native.arr if hasattr(native.dtype, "size") else native.list).len().to_numpy()
        inner = native.filter(lengths > 0).explode()
        inner = inner if lengths.any() else inner.clear()
    elif hasattr(native.type, "storage_type"):
        return _flat_extension(series)
    else:
        compute = importlib.import_module("pyarrow.compute")
        lengths = compute.list_value_length(native).to_numpy()
        inner = compute.list_flatten(native)
    return _block(wrap(inner).alias(series.name)), lengths.astype(np.int64)


def _flat_objects(series: Series) -> tuple[Array, Array]:
    """Like `flat_lists` for pandas, whose rows are lists or arrays."""
    try:
        rows = [np.asarray(row) for row in series.to_list()]
        filled = [row for row in rows if len(row)]
        values = np.concatenate(filled) if filled else np.empty(0)
        if values.dtype == object and not arrays.holds_text(values):
            values = values.astype(np.float64)  # This reads None as NaN.
        if not is_numeric(values.dtype):
            raise TypeError(values.dtype)
    except (TypeError, ValueError):
        raise _error(series, TypeError, "whose rows are not all lists of numbers.") from None
    return values, np.array([len(row) for row in rows], np.int64)


def _flat_extension(series: Series) -> tuple[Array, Array]:
    """Like `flat_lists` for an Arrow extension type, such as tensors that are stored flat."""
    native = series.to_native()
    storage = wrap(native.cast(native.type.storage_type)).alias(series.name)
    values, lengths = flat_lists(storage)
    if native.type.extension_name != "arrow.fixed_shape_tensor":
        return values, lengths
    rows = values.reshape(len(series), *native.type.shape)
    if order := native.type.permutation:
        rows = rows.transpose(0, *(axis + 1 for axis in order))
    return rows.reshape(-1, *rows.shape[2:]), np.full(len(rows), rows.shape[1], np.int64)
