"""The result in memory, with each batch copied once, into its final place."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._batch import ragged
from torchferry._batch.index import Index, count, positions, shifted
from torchferry._batch.ragged import Ragged
from torchferry._convert.arrays import (
    Array,
    as_array,
    dense,
    from_array,
    is_numeric,
    plain,
    to_array,
)
from torchferry._convert.dtypes import NUMPY_DTYPES
from torchferry._convert.values import is_values
from torchferry._data.blocks import Blocks
from torchferry._predict.engine import Engine, Result
from torchferry._predict.spec import OutputSpec
from torchferry.tree._paths import LeafError
from torchferry.tree._walk import apply


def end_of(index: Index) -> int:
    return int(index.stop if isinstance(index, slice) else index.max(initial=-1) + 1)


class _Growing:
    """An array that grows in place. The system remaps its pages, so no second copy is needed."""

    def __init__(self, capacity: int, tensors: bool) -> None:
        self._capacity, self._tensors = capacity, tensors
        self._array: Array | None = None
        self._torch_dtype: torch.dtype | None = None

    def put(self, index: Index, value: Any) -> None:
        if self._tensors and isinstance(value, Tensor) and value.dtype not in NUMPY_DTYPES:
            self._torch_dtype = value.dtype  # It is kept as integers of the same width.
            value = value.detach().view(getattr(torch, f"int{8 * value.element_size()}"))
        rows, end = as_array(value), end_of(index)
        if self._array is None:
            dtype = rows.dtype.newbyteorder("=")
            self._array = np.empty((max(self._capacity, end), *rows.shape[1:]), dtype)
        elif end > len(self._array):
            self._resize(end + end // 16)
        self._array[index] = rows

    def _resize(self, rows: int) -> None:
        assert self._array is not None
        self._array.resize((rows, *self._array.shape[1:]), refcheck=False)

    def result(self, rows: int) -> Any:
        assert self._array is not None
        if len(self._array) != rows:
            self._resize(rows)
        if not self._tensors or not is_numeric(self._array.dtype):
            return self._array
        tensor = from_array(self._array)
        return tensor if self._torch_dtype is None else tensor.view(self._torch_dtype)


class RaggedRows:
    """Values can only be appended, so the batches of a sorted window wait until it is whole."""

    def __init__(self, tensors: bool) -> None:
        self._values, self._shapes = _Growing(0, tensors), _Growing(0, False)
        self._tensors = tensors
        self._waiting: list[tuple[Array, Ragged]] = []
        self._seen = self._end = self._rows = self._elements = 0
        self._first: Ragged | None = None

    def put(self, index: Index, rows: Ragged) -> None:
        rows = rows._ferry_map(lambda values: on_host(values, self._tensors))
        if len(rows.values):
            self._first = self._first or rows[:1]
            check_alike(rows, type_of(self._first))
        self._waiting.append((positions(index), rows))
        self._seen, self._end = self._seen + count(index), max(self._end, end_of(index))
        if self._seen == self._end:
            self._append_waiting()

    def _append_waiting(self) -> None:
        if self._first is None:  # Rows without values tell neither the dtype nor the axes.
            return
        places = np.concatenate([place for place, _ in self._waiting])
        window = ragged.join([like(rows, self._first) for _, rows in self._waiting])
        self._waiting.clear()
        if (np.diff(places) < 0).any():
            window = window[np.argsort(places)]
        flat = window.values.reshape(-1)
        self._values.put(slice(self._elements, self._elements + len(flat)), flat)
        self._shapes.put(slice(self._rows, self._seen), ragged.row_shapes(window))
        self._elements, self._rows = self._elements + len(flat), self._seen

    def result(self, rows: int) -> Ragged:
        if self._first is None:
            empty = self._waiting[0][1]
            return ragged.assemble(empty.values, np.zeros(rows + 1, np.int64), None, empty.pad)
        flat, shapes = self._values.result(self._elements), self._shapes.result(rows)
        return ragged.from_flat(flat, shapes, self._first.pad)


def _axes(rows: Ragged) -> int:
    return int(rows.values.ndim if rows.shapes is None else rows.shapes.shape[1])


def type_of(rows: Ragged) -> tuple[int, str]:
    """The axes and the dtype of ragged rows."""
    return _axes(rows), str(rows.values.dtype)


def check_alike(rows: Ragged, first: tuple[int, str]) -> None:
    if (found := type_of(rows)) != first:
        raise LeafError(
            TypeError,
            f"has rows of {found[0]} axes and {found[1]} in one batch, and of {first[0]} axes and "
            f"{first[1]} in another. Make them alike.",
        )


def like(rows: Ragged, first: Ragged) -> Ragged:
    """Give rows that hold no values the dtype of `first`, and its axes if they have others."""
    if len(rows.values):
        return rows
    if _axes(rows) == _axes(first):
        return ragged.from_flat(first.values.reshape(-1)[:0], ragged.row_shapes(rows), first.pad)
    shapes = np.tile([0, *ragged.row_shapes(first)[0, 1:]], (len(rows), 1))
    return ragged.from_flat(first.values.reshape(-1)[:0], shapes, first.pad)


def on_host(leaf: Any, tensors: bool) -> Any:
    """A tensor or array in host memory of its own, as the kind that the result holds."""
    if isinstance(leaf, Tensor):
        return (
            dense(plain(leaf).detach()).to("cpu", copy=True) if tensors else to_array(leaf).copy()
        )
    if isinstance(leaf, np.ndarray):
        return from_array(leaf, copy=True) if tensors and is_numeric(leaf.dtype) else leaf.copy()
    return copy.copy(leaf) if type(leaf) is list else leaf


class _ListRows:
    def __init__(self, tensors: bool) -> None:
        self._items: list[Any] = []
        self._tensors = tensors

    def put(self, index: Index, items: list[Any]) -> None:
        self._items += [None] * (end_of(index) - len(self._items))
        for place, item in zip(positions(index).tolist(), items, strict=True):
            self._items[place] = item if type(item) is str else apply(self._own, item, is_values)

    def _own(self, leaf: Any) -> Any:
        return on_host(leaf, self._tensors)

    def result(self, rows: int) -> list[Any]:
        return self._items


class Collector:
    """A result in memory, leaf by leaf. `capacity` is how many rows are expected."""

    def __init__(self, spec: OutputSpec, capacity: int | None, tensors: bool) -> None:
        self._spec = spec
        self._columns = [_column(leaf.kind, capacity or 0, tensors) for leaf in spec.leaf_specs]
        self.rows = self._end = 0

    def put(self, places: Index, leaves: list[Any]) -> None:
        """Copy rows to their places. They may come in any order."""
        for number, column in enumerate(self._columns):
            if column is not None:
                try:
                    column.put(places, leaves[number])
                except LeafError as error:
                    raise error.at(self._spec.name(number)) from None
        self.rows += count(places)
        self._end = max(self._end, end_of(places))

    def is_whole(self) -> bool:
        """Whether it holds rows, and none is missing between them."""
        return 0 < self.rows == self._end

    def leaves(self) -> list[Any]:
        return [column and column.result(self.rows) for column in self._columns]


def _column(kind: str, capacity: int, tensors: bool) -> _Growing | RaggedRows | _ListRows | None:
    if kind == "array":
        return _Growing(capacity, tensors)
    if kind == "ragged":
        return RaggedRows(tensors)
    return _ListRows(tensors) if kind == "list" else None


def collect(engine: Engine, blocks: Blocks) -> Any:
    """Run a prediction into memory. Under several ranks, each gets the whole result."""
    tensors, is_alone = engine.options.tensors, engine.strategy.world_size == 1
    collector, places = None, []
    with engine.eval_mode:
        for result in _at_least_one(engine, blocks):
            assert engine.spec is not None
            if is_alone:
                collector = collector or Collector(engine.spec, blocks.expected, tensors)
                collector.put(result.batch.places, result.value)
            else:  # This rank's rows are packed together, and placed after the exchange.
                collector = collector or Collector(engine.spec, None, tensors=True)
                places.append(positions(result.batch.places))
                collector.put(slice(collector.rows, collector.rows + len(places[-1])), result.value)
    assert collector is not None and engine.spec is not None
    if not is_alone:
        everyone = engine.strategy.all_gather((np.concatenate(places), collector.leaves()))
        collector = Collector(engine.spec, blocks.expected, tensors)
        for rows, leaves in [share for share in everyone if len(share[0])] or everyone[:1]:
            collector.put(rows, engine.spec.checked(leaves, len(rows)))
    return engine.spec.build(collector.leaves())


def _at_least_one(engine: Engine, blocks: Blocks) -> Iterator[Result]:
    yield from engine.run(blocks, blocks.expected)
    if engine.spec is None:
        yield engine.empty_result()


def in_order(engine: Engine, blocks: Blocks) -> Iterator[Any]:
    """Yield results as soon as no row is missing: a batch, or a window of sorted rows."""
    engine.is_idle_between_results = True  # The caller may change the model meanwhile.
    collector, start = None, 0
    for result in engine.run(blocks, blocks.expected):
        assert engine.spec is not None
        collector = collector or Collector(engine.spec, None, engine.options.tensors)
        collector.put(shifted(result.batch.places, -start), result.value)
        if collector.is_whole():
            start += collector.rows
            leaves, collector = collector.leaves(), None
            yield engine.spec.build(leaves)
