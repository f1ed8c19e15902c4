"""The type that fits all cells of a column, and conversion to and from it without loss.

JSON and spreadsheets give Python values, whose classes decide the type. A column of text, or of
several classes, is `Mixed.CELLS`, and the traits of its text decide.
"""

import base64
import bisect
import datetime as dt
import enum
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from torchferry._base.messages import option

REFUSALS = (pa.ArrowException, OverflowError, UnicodeError)
EXACT = 2**53  # From here on, a float does not hold every integer.
_MAX_DEPTH, _MAX_KEYS = 30, 1024  # Of a nested value. With more keys, they are data and no fields.

# Carries each cell of a mixed column with its own type, from a reader to the same format's writer.
TAGGED = pa.struct({"\0time": pa.string(), "\0json": pa.string()})
_TIMES = {dt.date: "date", dt.datetime: "datetime", dt.time: "time"}
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_SCALARS: dict[Any, set[type]] = {
    pa.bool_(): {bool},
    pa.string(): {str},
    pa.int64(): {int},
    pa.float64(): {int, float},
    pa.date32(): {dt.date},
    pa.timestamp("us"): {dt.date, dt.datetime},
    pa.time64("us"): {dt.time},
    pa.duration("us"): {dt.timedelta},
}

_SAMPLE = 2**12
_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>"])
# Numbers as people write them. Those that are not plain are refused later, not taken for text.
_NUMBER = (
    r"(?i)^[-+−(]?[$€£]? ?-?(\d*[.,]?\d+|\d+\.|\d{1,3}([.,'\pZ]\d{2,3})*[.,'\pZ]\d{3}([.,]\d+)?"  # noqa: RUF001
    r"|inf|infinity)(e[-+]?\d+)?\pZ?[-%$€£)]?$"
)
_CODE = r"^(0\d+|0[xX]\w+|\+\d{7,})$"  # As a number it would lose a zero, or a phone number's plus.


class Mixed(enum.Enum):
    """What a file says of a column that has no one type."""

    CELLS = enum.auto()  # Text, or plain values of several types. Their text decides the type.
    NESTED = enum.auto()  # Lists or mappings that fit no type. They can be kept, but are no input.


def is_nested(kind: Any) -> bool:
    return kind is Mixed.NESTED or isinstance(kind, pa.ListType | pa.StructType)


def has_long(numbers: Any) -> bool:
    return any(abs(end or 0) >= EXACT for end in pc.min_max(numbers).as_py().values())


def widen(types: dict[str, Any], records: list[dict[str, Any]], depth: int = 0) -> dict[str, Any]:
    """Widen the types of these keys, in place, to hold the records. Return them."""
    columns: dict[str, list[Any]] = {}
    for key, value in (item for record in records for item in record.items()):
        columns.setdefault(key, []).append(value)
    types |= {key: widened(types.get(key, pa.null()), v, depth) for key, v in columns.items()}
    return types


def widened(known: Any, values: list[Any], depth: int = 0) -> Any:
    """Return the type that holds these values and those of type `known`, or a kind of `Mixed`."""
    values = [value for value in values if value is not None]
    classes = set(map(type, values))
    is_new = known == pa.null()
    if not values:
        return known
    if classes == {list} and depth < _MAX_DEPTH and (is_new or type(known) is pa.ListType):
        items = [item for value in values for item in value]
        inner = widened(known if is_new else known.value_type, items, depth + 1)
        return Mixed.NESTED if isinstance(inner, Mixed) else pa.list_(inner)
    if classes == {dict} and depth < _MAX_DEPTH and (is_new or type(known) is pa.StructType):
        fields = widen({} if is_new else {f.name: f.type for f in known}, values, depth + 1)
        is_mixed = len(fields) > _MAX_KEYS or any(isinstance(k, Mixed) for k in fields.values())
        return Mixed.NESTED if is_mixed else pa.struct(fields)
    if classes & {list, dict} or is_nested(known):
        return Mixed.NESTED
    classes |= _SCALARS.get(known, set() if is_new else {object})
    if any(type(v) is int and abs(v) >= (EXACT if float in classes else 2**63) for v in values):
        return Mixed.CELLS
    return next((kind for kind, held in _SCALARS.items() if classes <= held), Mixed.CELLS)


def common_type(first: Any, second: Any) -> Any:
    """Return the type that holds the values of both, or a kind of `Mixed`."""
    if len(kinds := {first, second} - {pa.null()}) < 2:
        return next(iter(kinds), first)
    kinds = {kind.value_type if isinstance(kind, pa.DictionaryType) else kind for kind in kinds}
    with suppress(TypeError, *REFUSALS):
        schemas = [pa.schema({"": _WITHOUT_VIEWS.get(kind, kind)}) for kind in kinds]
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        if not (pa.types.is_floating(kind) and any(map(pa.types.is_decimal, kinds))):
            return kind
    return Mixed.NESTED if any(map(is_nested, kinds)) else Mixed.CELLS


def traits_of(text: Any, known: set[str]) -> set[str]:
    """Add what these cells show to what is known of their column.

    Its first values decide whether it holds "text", "flags" or "numbers", by a majority.
    """
    if not known and len(sample := _trimmed(text).drop_null()[:_SAMPLE]):
        if 2 * len(_matching(sample, "(?i)^(true|false)$")) > len(sample):
            return {"flags"}
        if 2 * len(_matching(sample, _NUMBER)) < len(sample):
            return {"text"}
        known = _traits_of_numbers(sample)
    if "numbers" not in known or _is_plain(text, "fractions" in known):
        return known
    return known | _traits_of_numbers(_trimmed(text))


def type_with(traits: set[str]) -> Any:
    loses_digits = {"long ids", "huge ids"} if "fractions" in traits else {"codes", "huge ids"}
    if traits & {"text", *loses_digits}:
        return pa.string()
    if "flags" in traits:
        return pa.bool_()
    return pa.int64() if traits and "fractions" not in traits else pa.float64()


def _traits_of_numbers(cells: Any) -> set[str]:
    integers = _matching(cells, r"^[-+]?\d+$")
    fit = _fits(integers, pa.int64(), ".")
    found = {
        "fractions": len(integers) < len(_matching(cells, _NUMBER)),
        "codes": len(_matching(cells, _CODE)) > 0,
        "long ids": fit and has_long(_cast(integers, pa.int64(), ".")),
        "huge ids": not fit,
    }
    return {"numbers", *(trait for trait, is_found in found.items() if is_found)}


def _is_plain(text: Any, has_fractions: bool) -> bool:
    """Find quickly that these cells have no new trait."""
    if (pc.max(pc.binary_length(text)).as_py() or 0) > 15:
        return has_fractions and not len(_matching(text, r"^\s*[-+]?\d{16}"))
    if has_fractions:
        return True
    digits = pc.ascii_ltrim(text, "-")
    is_code = pc.and_(pc.starts_with(digits, "0"), pc.not_equal(digits, "0"))
    return bool(pc.all(pc.and_not(pc.ascii_is_decimal(digits), is_code), min_count=0).as_py())


def convert(values: Any, name: str, kind: Any, decimal: str, file: str, first_row: int) -> Any:
    """Return a column's values in this type, or name the first that does not fit."""
    try:
        return _cast(values, kind, decimal)
    except REFUSALS:
        rows = range(len(values) - 1)
    row = bisect.bisect(rows, False, key=lambda n: not _fits(values[: n + 1], kind, decimal))
    cell = values[row : row + 1]
    mark = "," if decimal == "." else "."
    fix = f"Correct it, or pass {option('types', {name: str})} to read the column as text."
    if _fits(cell, pa.float64(), decimal):
        fix = f"Pass {option('types', {name: float})}, or {option('types', {name: str})} for text."
    elif _fits(cell, pa.float64(), mark):
        fix = f"If {mark!r} is the decimal mark, pass {option('decimal', mark)}, or remove it."
    found = f"{file}, data row {first_row + row + 1} has {cell[0].as_py()!r:.100}"
    raise ValueError(f"{found} in the column {name!r}, which holds {kind}. {fix}")


def _fits(values: Any, kind: Any, decimal: str) -> bool:
    with suppress(*REFUSALS):
        return _cast(values, kind, decimal) is not None
    return False


def _cast(values: Any, kind: Any, decimal: str) -> Any:
    if values.type == kind:
        return values
    if "struct<" in str(values.type) and "struct<" in str(kind):  # Another file has more fields.
        return pa.array(values.to_pylist(), kind)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if values.type != pa.string() or not (is_number or kind == pa.bool_()):
        return values.cast(kind)
    if decimal != ".":  # Swapped, so that a point between thousands is refused.
        values = pc.replace_substring(pc.replace_substring(values, ".", "_"), decimal, ".")
    with suppress(*REFUSALS):  # Most columns need no trimming, which takes longer than the cast.
        found = values.cast(kind)
        if not (pa.types.is_floating(kind) and pc.any(pc.is_nan(found)).as_py()):
            return found
    return pc.utf8_ltrim(_trimmed(values), "+").cast(kind)


def _trimmed(text: Any) -> Any:
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, _MISSING), None, text)


def _matching(cells: Any, pattern: str) -> Any:
    return cells.filter(pc.match_substring_regex(cells, pattern))


def from_python(values: list[Any], own: Any, wanted: Any) -> Any:
    """Return values of the type `own` as an array that can be converted to `wanted`."""
    if wanted == TAGGED:
        return pa.array([(_TIMES.get(type(v)), as_json(v)) for v in values], TAGGED)
    if own == pa.timestamp("us") and wanted != pa.string():
        values = [dt.datetime.combine(v, dt.time()) if type(v) is dt.date else v for v in values]
    if not isinstance(own, Mixed) and wanted != pa.string():
        with suppress(*REFUSALS):  # As text, the value at fault is found and named.
            return pa.array(values, own)
    return pa.array(map(as_text, values), pa.string())


def rows_of(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(1024):  # So many at a time become Python objects.
        yield from zip(*map(_to_python, batch.columns), strict=True)


def _to_python(column: Any) -> list[Any]:
    """Return a column's values. Times that Python cannot hold come as text."""
    if column.type == TAGGED:
        cells = ((time, json.loads(text)) for time, text in map(dict.values, column.to_pylist()))
        return [getattr(dt, time).fromisoformat(cell) if time else cell for time, cell in cells]
    try:
        return list(column.to_pylist())
    except (OverflowError, ValueError):
        return list(column.cast(_with_times_as_text(column.type)).to_pylist())


def _with_times_as_text(kind: Any) -> Any:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times_as_text(field.type)) for field in kind])
    if pa.types.is_nested(kind):
        return pa.list_(_with_times_as_text(kind.field(0).type))
    return pa.string() if pa.types.is_temporal(kind) else kind


def as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):  # JSON can hold half of a surrogate pair.
        return value and value.encode(errors="backslashreplace").decode()
    if isinstance(value, bool | int | float | list | dict):
        return as_json(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, dt.date | dt.time) else str(value)


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=as_text)
    except ValueError:  # JSON has neither NaN nor infinity, so they become null.
        text = json.dumps(value, default=as_text)
        return as_json(json.loads(text, parse_constant=lambda _: None))
