"""Ragged arrays: rows of different shapes, stored as values and offsets."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchferry._base.pickling import public_call
from torchferry._batch.index import take
from torchferry._convert import arrays, frames
from torchferry._convert.arrays import Array
from torchferry._convert.values import NUMBERS, ArrayLike, Indexable, is_text, is_values
from torchferry.tree._paths import located

Scalar: TypeAlias = "complex | np.number[Any] | np.bool_"


class Ragged:
    """A ragged array: a sequence of rows whose shapes differ.

    As input, each batch is padded on the right with `pad` to its own longest row. The model must
    ignore the padding, and `mask()` is the column that tells it where.

    Row `i` is `values[offsets[i]:offsets[i + 1]]`. Where rows differ in more than their first
    axis, `values` is flat and that slice has the shape `shapes[i]`; else `shapes` is `None`.

    >>> rows = Ragged([[1, 2, 3], [4]])
    >>> rows[1], rows.lengths
    (array([4]), array([3, 1]))
    >>> rows.padded().tolist(), rows.mask().padded().tolist()
    ([[1, 2, 3], [4, 0, 0]], [[True, True, True], [True, False, False]])
    """

    __slots__ = ("offsets", "pad", "shapes", "values")
    values: Any
    offsets: Array
    shapes: Array | None
    pad: Any

    def __init__(self, rows: Iterable[Any], *, pad: Scalar = 0) -> None:
        if not isinstance(pad, NUMBERS):
            raise TypeError(f"pad must be a number, not {pad!r}.")
        self.pad = pad
        self.shapes = None
        with located("rows"):
            if isinstance(rows, Ragged):
                self.values = rows.values
                self.offsets = rows.offsets
                self.shapes = rows.shapes
            elif frames.is_tabular(rows):
                series = frames.wrap(rows)
                if frames.is_frame(series) or frames.kind_of(series) != "list":
                    raise TypeError("Ragged takes one column of lists of numbers: df[name].")
                self.values, lengths = frames.flat_lists(series)
                self.offsets = offsets_of(lengths)
            else:
                self.values, self.offsets, self.shapes = _join_rows(list(rows))

    @classmethod
    def from_offsets(
        cls, values: Indexable, offsets: ArrayLike, *, pad: "Scalar | Tensor" = 0
    ) -> "Ragged":
        """Wrap joined rows without a copy. `offsets` runs from 0 to `len(values)`."""
        offsets = _integers(offsets, "offsets")
        ends = offsets[[0, -1]].tolist() if len(offsets) else None
        if ends != [0, len(values)] or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(f"offsets must rise from 0 to len(values), which is {len(values)}.")
        values = values if isinstance(values, Tensor | np.ndarray) else np.asarray(values)
        return assemble(values, offsets, None, pad)

    @classmethod
    def from_padded(
        cls, padded: ArrayLike, lengths_or_mask: ArrayLike, *, pad: "Scalar | Tensor" = 0
    ) -> "Ragged":
        """Drop the padding of a batch, given each row's length or a mask of what to keep.

        >>> Ragged.from_padded(np.array([[1, 2], [3, 0]]), [2, 1]).tolist()
        [[1, 2], [3]]
        """
        padded = padded if isinstance(padded, Tensor) else np.asarray(padded)
        given = arrays.as_array(lengths_or_mask)
        if padded.ndim < 2 or given.shape not in (padded.shape[:1], padded.shape[:2]):
            raise ValueError(
                f"For a padded batch of shape {tuple(padded.shape)}, give a length for each row "
                f"or a mask over the first two axes, not something of shape {given.shape}."
            )
        if given.ndim == 1:
            lengths = _integers(given, "lengths")
            if ((lengths < 0) | (lengths > padded.shape[1])).any():
                raise ValueError(f"Each length must be from 0 to {padded.shape[1]}.")
            given = np.arange(padded.shape[1]) < lengths[:, None]
        elif ((given != 0) & (given != 1)).any():
            raise ValueError("A mask holds only 1 (keep) and 0 (padding).")
        mask = given.astype(bool)
        values = padded[torch.from_numpy(mask)] if isinstance(padded, Tensor) else padded[mask]
        return assemble(values, offsets_of(mask.sum(1)), None, pad)

    @property
    def lengths(self) -> Array:
        """The size of each row's first axis."""
        return np.diff(self.offsets) if self.shapes is None else self.shapes[:, 0]

    def mask(self) -> "Ragged":
        """A column of true values shaped like the rows, which is false wherever they are padded."""
        ones = np.broadcast_to(True, len(self.values))
        return assemble(ones, self.offsets, self.shapes, False)

    def padded(self) -> Any:
        """The rows in one array or tensor, padded on the right of each axis that varies."""
        sizes = self.lengths[:, None] if self.shapes is None else self.shapes
        shape = (len(self), *sizes.max(0, initial=0).tolist(), *self.values.shape[1:])
        is_tensor = isinstance(self.values, Tensor)
        if is_tensor:
            batch = self.values.new_full(shape, self.pad)
            stored = self.values.new_full((), self.pad)
        else:
            stored = np.array(self.pad).astype(self.values.dtype)
            batch = np.full(shape, stored)
        if not (_is_inexact(self.values) or stored.item() == self.pad):
            raise ValueError(f"pad={self.pad} does not fit rows of {self.values.dtype}. Cast them.")
        if self.shapes is None:
            mask = np.arange(shape[1]) < sizes
            batch[torch.from_numpy(mask) if is_tensor else mask] = self.values
        else:
            for number, row in enumerate(self):
                batch[(number, *map(slice, row.shape))] = row
        return batch

    def tolist(self) -> list[Any]:
        """The rows as nested lists."""
        return [row.tolist() for row in self]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """One row for an integer; a `Ragged` for a slice, a list of integers or a mask."""
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step != 1:
                return self[np.arange(start, stop, step)]
            stop = max(start, stop)
            offsets = self.offsets[start : stop + 1]
            values = self.values[offsets[0] : offsets[-1]]
            shapes = None if self.shapes is None else self.shapes[start:stop]
            return assemble(values, offsets - offsets[0], shapes, self.pad)
        if np.ndim(index) == 0:
            number = range(len(self))[operator.index(index)]
            row = self.values[self.offsets[number] : self.offsets[number + 1]]
            return row if self.shapes is None else row.reshape(self.shapes[number].tolist())
        index = arrays.as_array(index) if len(index) else np.empty(0, np.int64)
        starts = self.offsets[:-1][index]
        sizes = self.offsets[1:][index] - starts
        offsets = offsets_of(sizes)
        picked = np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])
        shapes = None if self.shapes is None else self.shapes[index]
        return assemble(take(self.values, picked), offsets, shapes, self.pad)

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, {len(self.values)} values, dtype={self.values.dtype})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if type(self) is not Ragged:
            return super().__reduce_ex__(protocol)
        slots = {name: getattr(self, name) for name in self.__slots__}
        return *public_call("Ragged", []), (None, slots)

    def _ferry_map(self, fn: Callable[[Any], Any]) -> "Ragged":
        """Apply `fn` to the values. This is how `_convert`, a layer below, moves and casts them."""
        return assemble(fn(self.values), self.offsets, self.shapes, self.pad)


def assemble(
    values: Tensor | Array, offsets: Array, shapes: Array | None, pad: "Scalar | Tensor"
) -> Ragged:
    """Build a `Ragged` from its parts, without checks or copies."""
    ragged = Ragged.__new__(Ragged)
    ragged.values = values
    ragged.offsets = offsets
    ragged.shapes = shapes
    ragged.pad = pad
    return ragged


def offsets_of(sizes: Sequence[int] | Array) -> Array:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def row_shapes(ragged: Ragged) -> Array:
    """A matrix that holds each row's full shape."""
    if ragged.shapes is not None:
        return ragged.shapes
    shapes = np.empty((len(ragged), ragged.values.ndim), np.int64)
    shapes[:, 0] = ragged.lengths
    shapes[:, 1:] = ragged.values.shape[1:]
    return shapes


def from_flat(flat: Tensor | Array, shapes: Array, pad: Scalar = 0) -> Ragged:
    """Rows from their joined elements and their shapes. Shared trailing axes become real axes."""
    if len(shapes) and (shapes[:, 1:] != shapes[0, 1:]).any():
        return assemble(flat, offsets_of(shapes.prod(1)), shapes, pad)
    offsets = offsets_of(shapes[:, 0])
    trailing = shapes[0, 1:].tolist() if len(shapes) else [0] * (shapes.shape[1] - 1)
    return assemble(flat.reshape(int(offsets[-1]), *trailing), offsets, None, pad)


def join(parts: Sequence[Ragged]) -> Ragged:
    """Concatenate along the rows."""
    filled = [part for part in parts if len(part)] or parts[:1]
    shapes = [row_shapes(part) for part in filled]
    _check_same_ndim(table.shape[1] for table in shapes)
    flat = arrays.concatenate([part.values.reshape(-1) for part in filled])
    return from_flat(flat, np.concatenate(shapes), filled[0].pad)


def _join_rows(rows: list[ArrayLike]) -> tuple[Tensor | Array, Array, Array | None]:
    if not rows:
        return np.empty(0, np.float32), offsets_of([]), None
    converted = [_row(row, number) for number, row in enumerate(rows)]
    # An empty list has no dtype and no trailing axes of its own, so it takes its neighbours'.
    blank = [isinstance(row, list | tuple) and not row for row in rows]
    if any(blank) and not all(blank):
        empty = converted[blank.index(False)][:0]
        converted = [empty if flag else row for row, flag in zip(converted, blank, strict=True)]
    _check_same_ndim(row.ndim for row in converted)
    if len({row.shape[1:] for row in converted}) == 1:
        return arrays.concatenate(converted), offsets_of([len(row) for row in converted]), None
    shapes = np.array([row.shape for row in converted], np.int64)
    flat = arrays.concatenate([row.reshape(math.prod(row.shape)) for row in converted])
    return flat, offsets_of(shapes.prod(1)), shapes


def _check_same_ndim(ndims: Iterable[int]) -> None:
    if len(set(ndims)) > 1:
        raise ValueError("The rows of a Ragged must all have the same number of axes.")


def _listed(row: ArrayLike) -> Array:
    return arrays.from_numbers(row) if is_values(row) and not is_text(row) else np.asarray(row)


def _row(row: ArrayLike, number: int) -> Tensor | Array:
    if not isinstance(row, Tensor):
        row = arrays.fill_masked(row) if isinstance(row, np.ndarray) else _listed(row)
    if not row.ndim or not (isinstance(row, Tensor) or arrays.is_numeric(row.dtype)):
        raise TypeError(
            f"rows[{number}] is not a sequence of numbers. "
            "Text needs no Ragged: pass the list of strings, and tokenize in prepare=."
        )
    return row


def _is_inexact(values: Tensor | Array) -> bool:
    if isinstance(values, Tensor):
        return values.is_floating_point() or values.is_complex()
    return bool(values.dtype.kind in "fc")


def _integers(values: ArrayLike, name: str) -> Array:
    array = arrays.as_array(values)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise TypeError(f"{name} must be a vector of integers, not {array.shape} {array.dtype}.")
    return array.astype(np.int64, copy=False)
