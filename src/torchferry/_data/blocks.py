"""Any source as blocks: indexed runs of rows, each with its place in a prediction's result."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torchferry._batch.encoding import SameEncoding
from torchferry._batch.fields import Prepare
from torchferry._batch.index import Index, count, own_copy, take
from torchferry._batch.placing import copied, unmarked, with_plain_text
from torchferry._batch.ragged import Ragged
from torchferry._batch.rows import as_fields, count_rows, is_column, is_leaf, rows_in
from torchferry._convert import frames
from torchferry._convert.arrays import Array, is_array_like
from torchferry._convert.values import NUMBERS, is_text
from torchferry._data.columns import Columns
from torchferry._data.iterable import check_is_batch, check_keeps_all_rows
from torchferry._data.shard import check_same_rows
from torchferry._data.source import IndexedSource, Reading, Shard, StreamSource
from torchferry.tree import _spec


class Block(NamedTuple):
    """A source whose first row is row `start` of the result.

    `owner` is the rank that computes all of the block, or `None`
    if the ranks divide its rows. `missing` has, for each message, a mask of the rows that fail with
    it unseen. `kept` is the Arrow table of the columns that go beside their results.
    """

    source: IndexedSource
    start: int = 0
    owner: int | None = None
    missing: Mapping[str, Array] = MappingProxyType({})
    kept: Any = None
    limit: int | None = None

    @property
    def rows(self) -> int:
        """How many of the source's first rows are wanted."""
        return len(self.source) if self.limit is None else min(len(self.source), self.limit)


class Blocks:
    """One block for an indexed source, or one for each item of a stream.

    With `keep`, a block stays valid when the next is read, even if the stream reuses its buffers.
    """

    def __init__(
        self,
        source: IndexedSource | StreamSource,
        shard: Shard,
        reading: Reading,
        prepare: Prepare | None = None,
        *,
        keep: bool = False,
    ) -> None:
        self._shard, self._prepare, self._reading = shard, prepare, reading
        self._has_label = reading.has_label
        self.about_data = source.options()
        self.indexed: IndexedSource | None = None  # The one block's source, if there is one block.
        self.total: int | None = None
        if isinstance(source, StreamSource):
            check_keeps_all_rows(source.traits)
            if source.traits.is_shuffled and not self._has_label:
                raise ValueError(
                    "This loader shuffles, so the rows of the result could not be matched to the "
                    "inputs. Turn shuffling off, or yield ids beside the inputs and pass "
                    "has_label=True. If their order does not matter, pass iter(loader)."
                )
            self._blocks = self._of_stream(source, keep)
            self.expected = source.traits.expected_rows
        else:
            check_same_rows(source, shard.strategy)
            self._blocks = iter([Block(source)])
            self.indexed = source
            self.total = self.expected = len(source)

    def __iter__(self) -> Iterator[Block]:
        return self._blocks

    def _of_stream(self, stream: StreamSource, keep: bool) -> Iterator[Block]:
        traits, strategy, start = stream.traits, self._shard.strategy, 0
        same_encoding = SameEncoding("the stream's first piece")
        for number, chunk in enumerate(stream.chunks(self._shard)):
            if chunk.rows is not None and not traits.is_batched:  # A window of rows.
                owner = None if self._shard.mode == "ordered" else strategy.rank
                yield Block(chunk.data, start, owner=owner)
                start += len(chunk.data)
                continue
            batch = chunk.read()
            if not number:
                check_is_batch(batch, traits, self._has_label)
            batch = as_fields(batch, collated=traits.is_collated)
            source: IndexedSource
            if not traits.is_batched and _is_table(batch, self._has_label):
                batch = copied(batch) if keep else batch
                source = Columns(batch, self._reading)
                same_encoding.check(source.encoding())
                block = Block(source, start)
            else:
                if self._prepare is not None:
                    batch = self._prepare(copied(batch))
                if keep and (self._prepare is not None or not traits.is_fresh):
                    batch = copied(batch)
                source = LoaderBatch(batch, self._has_label)
                block = Block(source, start, number % strategy.world_size)
            if chunk.start is not None and chunk.share is not None:  # Only this rank has read it.
                _check_one_row_a_sample(len(source), chunk.share.total)
                owner = strategy.rank if chunk.share.rows else 0
                block = block._replace(start=chunk.start, owner=owner)
            yield block
            start += len(source)


def _check_one_row_a_sample(rows: int, samples: int) -> None:
    if rows != samples:
        raise ValueError(
            f"A batch of {samples} samples became {rows} rows, so ranks cannot tell where their "
            "rows belong. Pass iter(loader) instead."
        )


def _is_table(batch: Any, has_label: bool) -> bool:
    """Frames, text and ragged rows come in pieces of any size, which are batched afresh."""
    inputs = batch[0] if has_label and isinstance(batch, tuple) and batch else batch
    leaves = _spec.split(inputs, is_column)[0]
    return bool(leaves) and all(
        is_text(leaf)
        or (type(leaf) is list and not leaf)
        or isinstance(leaf, Ragged)
        or frames.is_tabular(leaf)
        for leaf in leaves
    )


class LoaderBatch(IndexedSource):
    """A batch that a loader made and `prepare` has seen. It is cut only if it must be, and can."""

    is_prepared = True
    _is_whole = False

    def __init__(self, batch: Any, has_label: bool) -> None:
        self._batch = batch
        fields = unmarked(batch)
        labels = None
        if has_label and isinstance(fields, tuple):  # A tuple of lists would count as one matrix.
            labels = count_rows(dict(enumerate(fields[1:])))
        rows = count_rows(fields, has_label) if labels is None else labels
        if rows is None:
            raise TypeError(
                f"data yielded a {type(batch).__name__} in which no rows can be counted. "
                "Yield arrays or tensors with the batch first, or wrap single rows in ferry.Rows."
            )
        self._length = rows

    def __len__(self) -> int:
        return self._length

    def keep_whole(self) -> None:
        self._is_whole = True

    def can_split(self) -> bool:
        return not self._is_whole and all(
            rows_in(leaf) == self._length and (is_array_like(leaf) or type(leaf) in (list, tuple))
            for leaf in _spec.split(self._batch, is_leaf)[0]
            if not (leaf is None or isinstance(leaf, (*NUMBERS, str, bytes)))
            and getattr(leaf, "shape", None) != ()
        )

    def take(self, rows: Index, pin: bool = False) -> Any:
        if isinstance(rows, slice) and count(rows) == self._length:
            return copied(self._batch, pin)
        leaves, spec = _spec.split(with_plain_text(self._batch), is_leaf)
        picked = [
            own_copy(leaf) if rows_in(leaf) is None else copied(take(leaf, rows)) for leaf in leaves
        ]
        return _spec.build(spec, picked)
