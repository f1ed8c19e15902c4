"""A row's key: a 128-bit hash of its typed content, as two unsigned 64-bit integers.

A row that is not hashed has a key by position: its row number plus one, and zero.
"""

import io
import itertools
import os
import pickle
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import xxhash
from torch import Tensor

from torchferry._base.files import FileContent
from torchferry._batch.index import Index, positions
from torchferry._batch.rows import is_leaf, rows_in
from torchferry._convert import frames
from torchferry._convert.arrays import Array, as_array
from torchferry.tree import _spec

_KEY_BYTES = 16
_UNHASHABLE = bytes(_KEY_BYTES)


class _Field(NamedTuple):
    """One column of a batch: what its rows have in common, and equally many bytes for each."""

    description: object
    rows: Array
    is_hashed: Array | bool = True


def position_keys(places: Index) -> Array:
    numbers = positions(places)
    keys = np.zeros((len(numbers), 2), np.uint64)
    keys[:, 0] = numbers + 1
    return keys


def has_content(keys: Array) -> Array:
    """Which of these keys are hashes."""
    return np.asarray(keys[:, 1] != 0)


def row_keys(batch: Any, places: Index, *, is_divisible: bool = True) -> Array:
    """The key of each row of a batch, which does not depend on the other rows.

    The rows of a batch that cannot be divided count by the whole batch and their place in it.
    """
    keys = position_keys(places)
    if not is_divisible:
        batch = (_Shared(batch), np.arange(len(keys)))
    leaves, spec = _spec.split(batch, lambda part: is_leaf(part) or type(part) is _Shared)
    fields = [field for leaf in leaves for field in _fields(leaf, len(keys))]
    descriptions = [str(_spec.paths(spec)), *(field.description for field in fields)]
    seed = xxhash.xxh3_64_intdigest(repr(descriptions).encode())
    matrix = fields[0].rows if len(fields) == 1 else np.hstack([field.rows for field in fields])
    rows = matrix.view(f"V{matrix.shape[1]}").ravel().tolist()
    hashes = b"".join(map(xxhash.xxh3_128_digest, rows, itertools.repeat(seed)))
    is_hashed = np.ones(len(keys), bool)
    for field in fields:
        is_hashed &= field.is_hashed
    return np.where(is_hashed[:, None], np.frombuffer(hashes, "<u8").reshape(-1, 2), keys)


class _Shared(NamedTuple):
    value: Any


def _fields(leaf: Any, rows: int) -> list[_Field]:
    if frames.is_tabular(leaf):
        table = frames.wrap(leaf)
        names = table.columns if frames.is_frame(table) else [None]
        pairs = zip(names, frames.series_of(table), strict=True)
        return [field for name, series in pairs for field in _series_fields(name, series)]
    if type(leaf) is _Shared or rows_in(leaf) != rows:
        return [_hashed("shared", [_digest(leaf)] * rows)]
    if isinstance(leaf, Tensor):
        return [_fixed_size(as_array(leaf), leaf.dtype)]
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufcmM":
        return [_fixed_size(leaf, leaf.dtype)]
    return [_hashed("values", [_digest(leaf[row]) for row in range(rows)])]


def _series_fields(name: object, series: "frames.Series") -> list[_Field]:
    dtype = series.dtype
    is_null = series.is_null().to_numpy()
    fields = [_fixed_size(is_null, name)]
    if dtype.is_float() or (dtype.is_integer() and "128" not in str(dtype)):
        numbers = series.fill_null(0) if is_null.any() else series
        return [*fields, _fixed_size(numbers.to_numpy(), str(dtype))]
    if (categories := frames.categories(series)) is not None:  # `prepare` may use the codes.
        codes = {category: code for code, category in enumerate(categories)}
        values = [(value, codes.get(value)) for value in series.to_list()]
    else:
        values = series.to_list()
    return [*fields, _hashed("values", [_digest(value) for value in values])]


def _fixed_size(values: Array, kind: object) -> _Field:
    description = str(kind), values.shape[1:]
    if not values.size:
        return _Field(description, np.zeros((len(values), 1), np.uint8))
    return _Field(description, np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8))


def _hashed(description: str, digests: list[bytes]) -> _Field:
    rows = np.frombuffer(b"".join(digests), np.uint8).reshape(-1, _KEY_BYTES)
    return _Field(description, rows, np.asarray(rows.any(1)))


def _digest(value: Any) -> bytes:
    """The hash of any Python value, from its pickle. That is never stored or loaded."""
    if type(value) is str:
        return xxhash.xxh3_128_digest(value.encode("utf-8", "surrogatepass"), 1)
    buffer = io.BytesIO()
    pickler = _ContentPickler(buffer, protocol=4)
    pickler.fast = True  # Or equal values would differ by which of their parts are one object.
    try:
        pickler.dump(value)
    except Exception:
        return _UNHASHABLE
    return xxhash.xxh3_128_digest(buffer.getbuffer())


class _ContentPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # Its own pickle has its storage, by address.
            return tuple, ([str(value.dtype), as_array(value)],)
        if isinstance(value, PurePath) and os.path.isfile(value):
            return tuple, ([str(value), FileContent(value)],)
        return NotImplemented
