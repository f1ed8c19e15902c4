"""Read any data as a series of blocks, each a run of rows with its place in the result."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, SequentialSampler

from torchferry._batch.find import count_rows, holds_rows, rows_of
from torchferry._batch.index import Index, count, own_copy, take
from torchferry._batch.placing import copied, unmarked
from torchferry._batch.ragged import Ragged
from torchferry._convert import frames
from torchferry._convert.arrays import is_array_like
from torchferry._convert.values import NUMBERS, is_text, is_values
from torchferry._data.columns import Columns, Rows, is_column
from torchferry._data.open import (
    DatasetRows,
    as_batch,
    collates,
    is_sliceable,
    open_rows,
    sampler_of,
    shuffles,
    sliced,
)
from torchferry._model.sizing import PROBE_ROWS
from torchferry._predict.options import Options
from torchferry._strategy.group import rank, world_size
from torchferry.dist import _shard
from torchferry.tree import _spec
from torchferry.tree._walk import apply


class Block(NamedTuple):
    """`size` is a loader's own batch size. `is_mine` says that no other rank has this block."""

    start: int
    source: Rows
    size: int | None = None
    is_mine: bool = False


class LoaderBatch(Rows):
    """A batch that a loader made and `prepare` has seen. It is cut only if it must be, and can."""

    def __init__(self, batch: Any, has_label: bool) -> None:
        self._batch = batch
        fields = unmarked(batch)
        # Labels have one row a sample even where the inputs are graphs, or have time first.
        labels = count_rows(fields[1:]) if has_label and isinstance(fields, tuple) else None
        rows = count_rows(fields) if labels is None else labels
        if rows is None:
            raise TypeError(
                f"data yielded a {type(batch).__name__} in which no rows can be counted. "
                "Yield arrays or tensors with the batch first, or give rows as a Dataset."
            )
        self.rows = rows

    def can_split(self) -> bool:
        return all(
            rows_of(leaf) == self.rows and (is_array_like(leaf) or type(leaf) in (list, tuple))
            for leaf in _spec.split(self._batch, holds_rows)[0]
            if not (leaf is None or isinstance(leaf, (*NUMBERS, str, bytes)))
            and getattr(leaf, "shape", None) != ()
        )

    def take(self, index: Index, pin: bool = False) -> Any:
        if isinstance(index, slice) and count(index) == self.rows:
            return copied(self._batch, pin)
        leaves, spec = _spec.split(self._batch, holds_rows)
        picked = [
            own_copy(leaf) if rows_of(leaf) is None else copied(take(leaf, index))
            for leaf in leaves
        ]
        return _spec.build(spec, picked)


def can_split(source: Rows) -> bool:
    return not isinstance(source, LoaderBatch) or source.can_split()


def open_blocks(data: Any, options: Options, shared: bool) -> tuple[Iterable[Block], int | None]:
    """The blocks, and the number of rows if it is known. With `shared`, ranks divide the work."""
    rows = open_rows(data, keep_frames=options.prepare is not None, has_label=options.has_label)
    size = None
    if rows is None and _is_plain_slicing(data):
        rows, size = DatasetRows(data.dataset), data.batch_sampler.batch_size
        rows.rows = min(rows.rows, len(data) * size)
    if rows is not None:
        if shared:
            _shard.check_same_rows(rows)
        return [Block(0, rows, size)], rows.rows
    if shuffles(data) and not options.has_label:
        warnings.warn(
            "This loader shuffles, so the rows of the result cannot be matched to the inputs. "
            "Turn shuffling off, or yield ids beside the inputs and pass has_label=True.",
            stacklevel=4,
        )
    if shared and _shard.is_indexed(data) and data.batch_sampler is not None:
        _shard.check_same_rows(DatasetRows(data.dataset))
        order = _shard.shared_order(data)
        return _own_blocks(data, order, options), sum(map(len, order))
    return _stream(data, options, shared), None


def _is_plain_slicing(loader: Any) -> bool:
    return (
        is_sliceable(loader)
        and type(loader.batch_sampler) is BatchSampler
        and type(sampler_of(loader)) is SequentialSampler
        and len(sampler_of(loader)) == len(loader.dataset)
    )


def _stream(data: Any, options: Options, shared: bool) -> Iterator[Block]:
    items = sliced(data)
    if shared:
        items, is_alike = _shard.open_together(items)
        if not is_alike:
            raise ValueError(
                "The ranks' streams differ, so their rows have no one order. Give every rank the "
                "whole stream, or drop distributed=True to let each predict its own."
            )
    start, first = 0, None
    for item in items:
        source = _source(item, data, options)
        if isinstance(source, Columns):
            first = source.encoding() if first is None else first
            if not source.check_encoding(first, "the stream's first piece"):
                first = {}  # One warning is enough.
        yield Block(start, source, source.rows if isinstance(source, LoaderBatch) else None)
        start += source.rows


def _own_blocks(loader: Any, order: list[Any], options: Options) -> Iterator[Block]:
    """Load only this rank's batches. A rank with none still sees one, to learn the output."""
    starts = [0, *itertools.accumulate(map(len, order))]
    mine = range(rank(), len(order), world_size())
    numbers = mine or range(min(len(order), 1))
    batches = _shard.reordered(loader, [order[number] for number in numbers])
    for number, item in zip(numbers, batches, strict=True):
        source = _source(item, loader, options)
        if source.rows != len(order[number]):
            raise ValueError(
                f"A batch of {len(order[number])} samples became {source.rows} rows, so ranks "
                "cannot tell where their rows belong. Pass iter(loader) instead."
            )
        yield Block(starts[number], source, source.rows, is_mine=bool(mine))


def _source(item: Any, loader: Any, options: Options) -> Rows:
    batch = as_batch(item, collated=collates(loader))
    is_batched = hasattr(loader, "batch_size")
    if not is_batched and _is_table(batch, options.has_label):
        return Columns(batch, keep_frames=options.prepare is not None, has_label=options.has_label)
    if options.prepare is not None:
        batch = options.prepare(copied(batch))
    return LoaderBatch(batch, options.has_label)


def _is_table(batch: Any, has_label: bool) -> bool:
    """Frames, text and ragged rows come in pieces of any size, which are batched afresh."""
    inputs = batch[0] if has_label and isinstance(batch, tuple) and batch else batch
    leaves = _spec.split(inputs, is_column)[0]
    return bool(leaves) and all(
        is_text(leaf) or isinstance(leaf, Ragged) or frames.is_tabular(leaf) for leaf in leaves
    )


class Zeros(Rows):
    """Rows of zeros shaped like data that has none, to learn the shape of its empty result."""

    def __init__(self, source: Rows, has_text: bool) -> None:
        self._empty, self._has_text = source.take(slice(0, 0)), has_text
        # No rows can be made up for a frame that `prepare` reads, so the call gets none.
        self.rows = 0 if any(map(frames.is_tabular, _spec.split(self._empty)[0])) else PROBE_ROWS

    def take(self, index: Index, pin: bool = False) -> Any:
        def fill(leaf: Any) -> Any:
            if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim:
                shape = (count(index), *(size or 1 for size in leaf.shape[1:]))
                return (
                    leaf.new_zeros(shape)
                    if isinstance(leaf, Tensor)
                    else np.zeros(shape, leaf.dtype)
                )
            if isinstance(leaf, Ragged):
                return Ragged.from_offsets(leaf.values, [0] * (count(index) + 1))
            if type(leaf) is list:
                return ["" if self._has_text else 0.0] * count(index)
            return leaf

        return apply(fill, self._empty, is_values)
