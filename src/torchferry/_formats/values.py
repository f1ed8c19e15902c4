"""Python values, as JSON and spreadsheets have them, to Arrow and back."""

import base64
import datetime as dt
import enum
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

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
