"""Cells of text: finding the type that fits all of a column, and converting without loss."""

import bisect
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from torchferry._base.messages import option
from torchferry._formats.table_file import TableFile
from torchferry._formats.values import REFUSALS, has_long

_SAMPLE = 2**12
_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>"])
# Numbers as people write them. Those that are not plain are refused later, not taken for text.
_NUMBER = (
    r"(?i)^[-+−(]?[$€£]? ?-?(\d*[.,]?\d+|\d+\.|\d{1,3}([.,'\pZ]\d{2,3})*[.,'\pZ]\d{3}([.,]\d+)?"  # noqa: RUF001
    r"|inf|infinity)(e[-+]?\d+)?\pZ?[-%$€£)]?$"
)
_CODE = r"^(0\d+|0[xX]\w+|\+\d{7,})$"  # As a number it would lose a zero, or a phone number's plus.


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


def convert(values: Any, name: str, kind: Any, file: TableFile, first_row: int) -> Any:
    """Return a column's values in this type, or name the first that does not fit."""
    decimal = file.options.decimal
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
