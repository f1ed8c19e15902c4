"""The types of a table's cells: finding them from text, and converting without loss."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from torchferry._base.messages import option
from torchferry.read._table_file import Column

REFUSALS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)

_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>"]
# Numbers as people write them. Those that are not plain are refused later, not taken for text.
_NUMBER = (
    r"(?i)^[-+−(]?[$€£]? ?-?(\d*[.,]?\d+|\d+\.|\d{1,3}([.,'\pZ]\d{2,3})*[.,'\pZ]\d{3}([.,]\d+)?"  # noqa: RUF001
    r"|inf|infinity)(e[-+]?\d+)?\pZ?[-%$€£)]?$"
)
_CODE = r"^(0\d+|[-+]?\d{20,})$"  # As a number it would lose digits.


def arrow_type(name: str, kind: Any) -> Any:
    if isinstance(kind, pa.DataType):
        return kind
    if isinstance(kind, type) and kind in _TYPES:
        return _TYPES[kind]
    raise TypeError(
        f"types[{name!r}] must be str, int, float, bool or a pyarrow type, not {kind!r}."
    )


def common_type(first: Any, second: Any) -> Any:
    """The type that holds the values of both. It raises one of `REFUSALS` if there is none."""
    schemas = [pa.schema({"value": kind}) for kind in (first, second)]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def infer(text: Any) -> Any:
    """The type of at least half of these cells, or `None` if all are missing."""
    cells = _trimmed(text).drop_null()
    if not len(cells):
        return None
    if 2 * _count(cells, "(?i)^(true|false)$") > len(cells):
        return pa.bool_()
    numbers = cells.filter(pc.match_substring_regex(cells, _NUMBER))
    if 2 * len(numbers) < len(cells):
        return pa.string()
    if _count(numbers, r"^[-+]?\d+$") < len(numbers):
        return pa.float64()
    if _count(numbers, _CODE):
        return pa.string()
    try:
        _cast(numbers, Column("", pa.int64()), ".")
    except REFUSALS:
        return pa.string()
    return pa.int64()


def convert(values: Any, column: Column, place: Callable[[int], str], decimal: str = ".") -> Any:
    """The values in the column's type. `place` names a row, for the error if one does not fit."""
    try:
        return _cast(values, column, decimal)
    except REFUSALS:
        row = first_refused(values, lambda part: _cast(part, column, decimal))
    value, name = values[row].as_py(), column.name
    fix = f"Correct it, or pass {option('types', {name: str})} to read the column as text."
    for mark in (decimal, "," if decimal == "." else "."):
        try:
            _cast(values[row : row + 1], Column(name, pa.float64()), mark)
        except REFUSALS:
            continue
        fix = f"Pass {option('types', {name: float})}, or {option('types', {name: str})} for text."
        if mark != decimal:
            fix = f"If {mark!r} is the decimal mark, pass {option('decimal', mark)}, or remove it."
        break
    raise ValueError(
        f"{place(row)} has {value!r:.100} in the column {name!r}, which holds {column.type}. {fix}"
    )


def first_refused(values: Any, attempt: Callable[[Any], object]) -> int:
    """The position of the value that makes `attempt` fail, given with all that are before it."""
    good, bad = 0, len(values)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            attempt(values[:middle])
            good = middle
        except REFUSALS:
            bad = middle
    return good


def _cast(values: Any, column: Column, decimal: str) -> Any:
    kind = column.type
    if values.type == kind:
        return values
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if values.type == pa.string() and (is_number or kind == pa.bool_()):
        values = pc.utf8_ltrim(_trimmed(values), "+")
        if not column.is_declared and _count(values, "^0[xX]" if kind != pa.int64() else "^0."):
            raise pa.ArrowInvalid("a code, not a number")
        if decimal != ".":  # Swapped, so that a point between thousands is refused.
            values = pc.replace_substring(pc.replace_substring(values, ".", "_"), decimal, ".")
    return values.cast(kind)


def _trimmed(text: Any) -> Any:
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, pa.array(_MISSING)), None, text)


def _count(cells: Any, pattern: str) -> int:
    return int(pc.sum(pc.match_substring_regex(cells, pattern), min_count=0).as_py())
