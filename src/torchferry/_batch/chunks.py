"""A lazy concatenation of sequences."""

import bisect
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchferry._base.options import check_integer
from torchferry._base.pickling import public_call
from torchferry._batch.index import take
from torchferry._convert.arrays import as_array, concatenate
from torchferry._convert.values import ArrayLike


class Chunks:
    """A lazy concatenation of lists, arrays, tensors or arrays on disk, read as one sequence.

    Every index, slice and array of indices gives what the joined sequence would. Slices and arrays
    of indices read only the chunks they touch, into fresh memory. `lengths` saves asking each chunk
    for its own, so chunks that open lazily stay closed.

    >>> letters = Chunks([["a", "b"], [], ["c", "d", "e"]])
    >>> len(letters), letters[-1], letters[1:4], letters[[4, 0]]
    (5, 'e', ['b', 'c', 'd'], ['e', 'a'])
    >>> letters.locate(3)
    (2, 1)
    """

    def __init__(self, chunks: Iterable[Any], lengths: Iterable[int] | None = None) -> None:
        self._chunks = list(chunks)
        for number, chunk in enumerate(self._chunks):
            by_label = isinstance(chunk, Mapping) or hasattr(type(chunk), "iloc")
            if by_label or isinstance(chunk, str | bytes) or not hasattr(chunk, "__getitem__"):
                raise _not_rows(number, chunk)
        sizes = [
            check_integer("A chunk's length", size, least=0)
            for size in (map(len, self._chunks) if lengths is None else lengths)
        ]
        if len(sizes) != len(self._chunks):
            raise ValueError(f"There are {len(self._chunks)} chunks but {len(sizes)} lengths.")
        self._sizes = sizes
        self._starts = [0, *itertools.accumulate(sizes)]
        self._start_array = np.array(self._starts)
        if lengths is None:
            self._no_rows = _empty_result(self._chunks, sizes)

    def __len__(self) -> int:
        return self._starts[-1]

    def __repr__(self) -> str:
        return f"Chunks({len(self)} rows in {len(self._chunks)} chunks)"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if type(self) is not Chunks:
            return super().__reduce_ex__(protocol)
        return public_call("Chunks", self._chunks, self._sizes)

    def __iter__(self) -> Iterator[Any]:
        for chunk, size in zip(self._chunks, self._sizes, strict=True):
            for offset in range(size):
                yield chunk[offset]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step == 1:
                return self._slice(start, stop)
            return self._gather(np.arange(start, stop, step))
        if isinstance(index, list | range) or getattr(index, "ndim", 0) > 0:
            return self._gather(self._positions(index))
        number, offset = self.locate(index)
        return self._chunks[number][offset]

    def locate(self, index: int) -> tuple[int, int]:
        """Return the index of the chunk that holds a row, and the row's offset in it."""
        index = operator.index(index)
        self._check_range(index)
        index %= len(self)
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    @functools.cached_property
    def _no_rows(self) -> Any:
        return _empty_result(self._chunks, self._sizes)

    def _check_range(self, index: int) -> None:
        if not -len(self) <= index < len(self):
            raise IndexError(f"Index {index} is out of range for {len(self)} rows.")

    def _positions(self, index: ArrayLike) -> NDArray[np.int64]:
        positions = as_array(index)
        if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
            raise TypeError(
                f"Indices must be a vector of integers, not {positions.dtype} of shape "
                f"{positions.shape}. For a mask, pass np.flatnonzero(mask)."
            )
        if positions.size:
            self._check_range(int(positions.min()))
            self._check_range(int(positions.max()))
        return positions.astype(np.int64) % max(len(self), 1)

    def _slice(self, start: int, stop: int) -> Any:
        parts = []
        while start < stop:
            number, offset = self.locate(start)
            count = min(stop, self._starts[number + 1]) - start
            part = take(self._chunks[number], slice(offset, offset + count))
            if len(part) != count:
                raise ValueError(f"chunks[{number}] has fewer rows than its length says.")
            parts.append(part)
            start += count
        return self._join(parts)

    def _gather(self, positions: NDArray[np.int64]) -> Any:
        if not positions.size:
            return self._join([])
        owners = np.searchsorted(self._start_array, positions, side="right") - 1
        order = np.argsort(owners, kind="stable")
        offsets = (positions - self._start_array[owners])[order]
        numbers, firsts = np.unique(owners[order], return_index=True)
        spans = itertools.pairwise([*firsts.tolist(), len(order)])
        parts = [
            take(self._chunks[number], offsets[first:last])
            for number, (first, last) in zip(numbers.tolist(), spans, strict=True)
        ]
        rows = self._join(parts)
        return rows if len(parts) == 1 else take(rows, np.argsort(order))

    def _join(self, parts: list[Any]) -> Any:
        """Join fresh parts, in the dtype that all the chunks together would have."""
        dtype = getattr(self._no_rows, "dtype", None)
        if len(parts) == 1 and getattr(parts[0], "dtype", None) == dtype:
            return parts[0]
        return _concatenate([self._no_rows, *parts])


def _concatenate(parts: list[Any]) -> Any:
    if isinstance(parts[0], Tensor | np.ndarray):
        return concatenate(parts)
    return list(itertools.chain.from_iterable(parts))


def _empty_result(chunks: list[Any], sizes: list[int]) -> Any:
    """Return zero rows of the joined sequence. Empty chunks are ignored, unless all are."""
    numbers = [number for number, size in enumerate(sizes) if size] or range(len(chunks))[:1]
    empties = [take(chunks[number], slice(0, 0)) for number in numbers]
    for number, empty in zip(numbers, empties, strict=True):
        if not isinstance(empty, list | np.ndarray | Tensor) or len(empty):
            raise _not_rows(number, chunks[number])
        if _describe(empty) != _describe(empties[0]):
            raise ValueError(
                f"chunks[{number}] is {_describe(empty)}, but chunks[{numbers[0]}] is "
                f"{_describe(empties[0])}. Convert them to one kind and row shape."
            )
    return _concatenate(empties) if empties else []


def _describe(rows: object) -> str:
    """Describe the properties that all chunks must share."""
    if isinstance(rows, Tensor):
        return f"a tensor on {rows.device} with rows of shape {tuple(rows.shape[1:])}"
    if isinstance(rows, np.ndarray):
        # NumPy would join numbers with text by turning them into text.
        kind = "an array of text" if rows.dtype.kind in "SU" else "an array"
        return f"{kind} with rows of shape {rows.shape[1:]}"
    return "a list"


def _not_rows(number: int, chunk: object) -> TypeError:
    return TypeError(
        f"chunks[{number}] is a {type(chunk).__name__}, not a sequence of rows. "
        "Use lists, arrays or tensors, with one Chunks for each column."
    )
