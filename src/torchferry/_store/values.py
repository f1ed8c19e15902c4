"""One Python value as bytes, without pickle: text as it is, and anything else as JSON."""

import json
import math
import sys
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

import numpy as np
from torch import Tensor

from torchferry._convert.arrays import Array, as_array, from_array, is_numeric
from torchferry.tree._nodes import node_of
from torchferry.tree._paths import LeafError

MARK = b"\xff"
"""The first byte of a row that is not text. UTF-8 never has it."""

_PLAIN = frozenset({str, int, float, bool, type(None)})
_AS_TEXT: dict[str, tuple[type, Callable[[str], Any]]] = {
    "path": (PurePath, Path),
    "decimal": (Decimal, Decimal),
    "uuid": (UUID, UUID),
    "complex": (complex, complex),
    "datetime": (datetime, datetime.fromisoformat),
    "date": (date, date.fromisoformat),
}
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def encode(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    arrays = bytearray()
    try:
        text = _dumps(to_json(value, arrays))
    except (RecursionError, ValueError) as error:
        raise LeafError(ValueError, f"has a row that cannot be stored: {error}") from None
    return b"".join([MARK, text.encode("utf-8", "surrogatepass"), b"\n", arrays])


def decode(data: bytes, tensors: bool = False) -> Any:
    if not data.startswith(MARK):
        return data.decode("utf-8", "surrogatepass")
    text, _, arrays = data[1:].partition(b"\n")
    return from_json(json.loads(text.decode("utf-8", "surrogatepass")), arrays, tensors)


def to_json(value: Any, arrays: bytearray) -> Any:
    """What JSON lacks becomes `{"$": [kind, content]}`. Arrays' values are added to `arrays`."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor | np.ndarray | np.generic) and not isinstance(value, str):
        array = np.asarray(as_array(value) if isinstance(value, Tensor) else value)
        if array.dtype.kind in "OVT" or np.ma.is_masked(value):
            raise _refusal(f"a {type(value).__name__} of {array.dtype}")
        content = [array.dtype.str, array.shape, len(arrays)]
        arrays += array.tobytes()
        return {"$": ["scalar" if isinstance(value, np.generic) else "array", content]}
    if node := node_of(type(value)):
        keys, parts, _ = node.split(value)
        items = [to_json(part, arrays) for part in parts]
        if isinstance(keys, range):
            return items if isinstance(value, list) else {"$": ["tuple", items]}
        if all(isinstance(key, str) and key != "$" for key in keys):
            return dict(zip(keys, items, strict=True))
        return {"$": ["dict", [[to_json(key, arrays) for key in keys], items]]}
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return {"$": ["bytes", value.hex()]}
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    for kind, (cls, _) in _AS_TEXT.items():
        if isinstance(value, cls) and not getattr(value, "nanosecond", 0):
            return {"$": [kind, str(value)]}
    raise _refusal(f"a {type(value).__name__}")


def _refusal(what: str) -> LeafError:
    return LeafError(
        TypeError,
        f"holds {what}, which cannot be stored without pickle. "
        "Convert it to numbers, text, arrays, or lists and dicts of those.",
    )


def from_json(value: Any, arrays: bytes, tensors: bool = False) -> Any:
    if type(value) is list:
        return [from_json(item, arrays, tensors) for item in value]
    if type(value) is not dict:
        return value
    if "$" not in value:
        return {key: from_json(item, arrays, tensors) for key, item in value.items()}
    kind, content = value["$"]
    if kind in ("array", "scalar"):
        dtype, shape, at = content
        array: Array = np.frombuffer(arrays, dtype, math.prod(shape), at).reshape(shape)
        if kind == "scalar":
            return array[()]
        return from_array(array) if tensors and is_numeric(array.dtype) else array
    if kind == "tuple":
        return tuple(from_json(content, arrays, tensors))
    if kind == "dict":
        return dict(zip(*from_json(content, arrays, tensors), strict=True))
    return bytes.fromhex(content) if kind == "bytes" else _AS_TEXT[kind][1](content)
