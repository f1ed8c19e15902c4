"""Picking a frame's columns: inputs for the model, and kept ones as Arrow."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from torchferry._convert import frames
from torchferry._convert.arrays import Array

Inputs = str | Sequence[Any] | Mapping[str, Any] | None
Missing = dict[str, Array]
"""For each input column that lacks values, the message for those rows, and where they are."""


def names_in(inputs: Inputs) -> list[Any]:
    if isinstance(inputs, Mapping | tuple):
        parts = inputs.values() if isinstance(inputs, Mapping) else inputs
        return list(dict.fromkeys(name for part in parts for name in names_in(part)))
    if inputs is not None and not isinstance(inputs, str | int) and not len(inputs):
        raise ValueError("inputs names no column. Give a name, or a list of names.")
    return list(inputs) if isinstance(inputs, list) else [inputs]


def existing(names: Iterable[Any], columns: Sequence[Any]) -> list[Any]:
    for name in names:
        if name not in columns:
            raise ValueError(f"There is no column {name!r}. There are {list(columns)!r:.2000}.")
    return list(names)


def with_columns(frame: "frames.Frame", names: list[Any]) -> "frames.Frame":
    """narwhals would take pandas' integer names for values."""
    if frame.implementation.is_pandas_like():
        return frames.wrap(frame.to_native()[names])  # type: ignore[no-any-return]
    return frame.select(names)


def select(frame: "frames.Frame", inputs: Inputs, missing: Missing, gaps: str) -> Any:
    """What `inputs` names. A gap that the model could not be shown is filled, and noted.

    `gaps` says which fail their rows: "any" but those among floats, those in "text", or "none".
    """
    if isinstance(inputs, Mapping):
        return {key: select(frame, part, missing, gaps) for key, part in inputs.items()}
    if isinstance(inputs, tuple):
        return tuple(select(frame, part, missing, gaps) for part in inputs)
    is_column = not isinstance(inputs, list)
    frame = with_columns(frame, names_in(inputs))
    with_gaps = [column for column in frame.iter_columns() if column.null_count()]
    has_floats = bool(with_gaps) and any(dtype.is_float() for dtype in frame.schema.values())
    for column in with_gaps:
        if _holds_text(column) and (is_column or gaps != "none"):
            missing[missing_text(column.name)] = column.is_null().to_numpy()
            frame = frame.with_columns(column.fill_null(""))
        elif gaps == "any" and not (has_floats and frames.kind_of(column) == "number"):
            frame = frame.with_columns(_filled(column, missing))
    return (next(frame.iter_columns()) if is_column else frame).to_native()


def with_named_index(kept: "frames.Frame", data: "frames.Frame") -> "frames.Frame":
    """A file has no index, so the named levels of pandas' come first among its columns."""
    if not data.implementation.is_pandas_like():
        return kept
    names = [n for n in data.to_native().index.names if n is not None and n not in kept.columns]
    return frames.wrap(kept.to_native().reset_index(names)) if names else kept


def check_same_order(kept: "frames.Frame", data: "frames.Frame") -> None:
    """Refuse to join by position two pandas frames that have one index in different orders."""
    if kept.implementation.is_pandas_like() and data.implementation.is_pandas_like():
        ours, theirs = data.to_native().index, kept.to_native().index
        if not ours.equals(theirs) and len(ours) == len(theirs) and theirs.isin(ours).all():
            raise ValueError(
                "keep has the data's index in another order, and rows are joined by position. "
                "Pass keep.loc[data.index], or reset the index of both."
            )


def missing_text(name: object) -> str:
    return f"The text in {name!r} is missing."


def _holds_text(column: "frames.Series") -> bool:
    kind = frames.kind_of(column)
    return kind == "text" or (kind == "other" and all(type(v) is str for v in column.drop_nulls()))


def _filled(column: "frames.Series", missing: Missing) -> "frames.Series":
    """Only floats have NaN. Integers would all become floats for one gap, and lists be refused."""
    import narwhals as nw

    is_whole = column.dtype.is_integer() or column.dtype == nw.Boolean
    if not column.null_count() or not (is_whole or frames.kind_of(column) in ("list", "category")):
        return column
    is_null = missing[f"The value in {column.name!r} is missing."] = column.is_null().to_numpy()
    if is_whole:
        return column.fill_null(False if column.dtype == nw.Boolean else 0)
    return column[np.where(is_null, np.argmin(is_null), np.arange(len(column)))]


def as_arrow(frame: "frames.Frame") -> pa.Table:
    """Columns to keep, with the values that they have."""
    columns = list(frame.iter_columns())
    return pa.table([_as_arrow(series) for series in columns], [str(s.name) for s in columns])


def _as_arrow(series: "frames.Series") -> pa.ChunkedArray:
    import narwhals as nw

    native = series.to_native()
    try:
        if series.implementation.is_polars() and series.dtype == nw.Object:
            raise TypeError("it holds Python objects")  # Arrow would get their addresses.
        is_arrow = isinstance(native, pa.ChunkedArray)
        column = native if is_arrow else pa.table({"": series.to_arrow()})[0]
        if "extension<pandas." in str(column.type):
            raise TypeError(f"only pandas knows its type, {native.dtype}")
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"The column {series.name!r} cannot be kept in this result: {error}. "
            "Convert it to text, or leave it out of keep=."
        ) from None
    return _joinable(column)


def _joinable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The same values, in a type whose pieces Arrow can join and write."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        values = pa.large_string() if pa.types.is_string_view(kind.value_type) else kind.value_type
        return column.cast(pa.dictionary(pa.int32(), values, kind.ordered))
    if pa.types.is_string_view(kind):
        return column.cast(pa.large_string())
    return column.cast(pa.large_binary()) if pa.types.is_binary_view(kind) else column
