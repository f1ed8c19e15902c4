"""`Batches`, a loader that takes each batch of a source with one indexing operation."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex

import numpy as np
import torch

from torchferry._base.options import check_integer, optional_integer
from torchferry._base.pickling import public_call
from torchferry._batch.encoding import SameEncoding
from torchferry._batch.index import Index, part
from torchferry._convert.arrays import Array
from torchferry._convert.devices import Device, as_device, copies_async
from torchferry._convert.move import to_device
from torchferry._data.generators import EpochSeeded
from torchferry._data.iterable import IterableSource, Windows
from torchferry._data.open import open_source
from torchferry._data.shard import check_same_rows, split_rows
from torchferry._data.source import (
    Chunk,
    IndexedSource,
    OwnLoader,
    Reading,
    Shard,
    StreamSource,
    announced,
)


class Batches(OwnLoader, EpochSeeded):
    """Batches of tensors from columns in memory, on disk or on the device, or from a Dataset.

    Each iteration is the next `epoch`, and its order depends on `seed` and `epoch` alone. A
    shuffling loader with no seed draws one from torch.

    >>> [y.tolist() for x, y in Batches((np.zeros((3, 8)), [0, 1, 2]), 2)]
    [[0, 1], [2]]
    """

    def __init__(
        self,
        data: Any,
        batch_size: int = 64,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
        device: Device = None,
    ) -> None:
        self.batch_size = check_integer("batch_size", batch_size)
        self.shuffle = bool(shuffle)
        self.drop_last = drop_last
        self._device = as_device(device)
        source = open_source(data, Reading(is_training=True))
        if not isinstance(source, IndexedSource | Windows):
            raise TypeError(
                f"Batches needs rows that it can index, but data is a {type(data).__name__}. "
                "A loader gives batches already: use it as it is. Wrap single rows in ferry.Rows."
            )
        self._rows: IndexedSource | Windows = source
        seed = optional_integer("seed", seed, least=0)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu")) if shuffle else 0
        self.seed = seed
        self.epoch = 0

    def __len__(self) -> int:
        if isinstance(self._rows, Windows):
            raise TypeError("Batches over a stream has no length.")
        whole, rest = divmod(len(self._rows), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        return map(Chunk.read, announced(self._next_epoch()))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        data = getattr(self._rows, "data", None)
        if type(self) is not Batches or data is None:
            return super().__reduce_ex__(protocol)
        order = {"shuffle": self.shuffle, "drop_last": self.drop_last, "seed": self.seed}
        call = public_call("Batches", data, self.batch_size, device=self._device, **order)
        return *call, {"epoch": self.epoch}

    def _next_epoch(self, skip: int = 0) -> Iterator[Chunk]:
        """Start the next epoch, and return its unread batches but the first `skip`."""
        # NumPy promises that RandomState's stream, unlike Generator's, will never change.
        key = [*divmod(self.seed % 2**64, 2**32), self.epoch]
        random = np.random.RandomState(key) if self.shuffle else None
        self.epoch += 1
        if not isinstance(self._rows, Windows):
            return self._cut(self._rows, random, skip)
        windows = self._rows.windows(self.batch_size, random)
        return itertools.chain.from_iterable(self._cut(window, random, 0) for window in windows)

    def _cut(
        self, source: IndexedSource, random: np.random.RandomState | None, skip: int
    ) -> Iterator[Chunk]:
        rows = len(source)
        size = self.batch_size
        order = slice(0, rows) if random is None else random.permutation(rows).astype(np.int64)
        source = source if self._device is None else _OnDevice(source, self._device)
        starts = range(skip * size, rows - rows % size if self.drop_last else rows, size)
        return (Chunk(source, part(order, start, start + size)) for start in starts)

    def _as_source(self) -> StreamSource:
        if type(self).__iter__ is not Batches.__iter__:
            return IterableSource(self)
        if isinstance(self._rows, Windows):
            return _WindowBatches(self, self._rows)
        return BatchesSource(self, self._rows)


def batched(
    data: Any, batch_size: int, reading: Reading, same_encoding: SameEncoding, **order: Any
) -> Iterable[Any]:
    """Return `Batches` over what `fit` was given, unless that is a loader already."""
    source = open_source(data, reading)
    loader: Iterable[Any] = data
    if isinstance(source, IndexedSource | Windows):
        loader = Batches(source, batch_size, **order)
    if isinstance(loader, Batches):
        same_encoding.check(loader._rows.encoding())
    return loader


class _OnDevice(IndexedSource):
    """A source whose batches are moved, without waiting for the device."""

    def __init__(self, source: IndexedSource, device: torch.device) -> None:
        self._source = source
        self._device = device
        self.varies = source.varies

    def __len__(self) -> int:
        return len(self._source)

    def lengths(self, rows: Index) -> Array:
        return self._source.lengths(rows)

    def announce(self, rows: Index) -> int:
        return self._source.announce(rows)

    def fingerprint(self) -> str | None:
        return self._source.fingerprint()

    def take(self, rows: Index, pin: bool = False) -> Any:
        is_async = copies_async(self._device)
        return to_device(self._source.take(rows, is_async), self._device, non_blocking=is_async)


class BatchesSource(IterableSource):
    """The source over `Batches`. It seeks without reading, and ranks split each batch by rows."""

    loader: Batches

    def __init__(self, loader: Batches, rows: IndexedSource) -> None:
        super().__init__(
            loader,
            is_length_exact=True,
            is_fresh=True,
            reads_lazily=True,
            drops_last=loader.drop_last and len(rows) % loader.batch_size > 0,
            is_prefetch_safe=rows.is_deterministic,
            resumes="seek",
        )
        self._rows = rows
        self._is_compared = False

    def chunks(self, shard: Shard, epoch: int | None = None, skip: int = 0) -> Iterator[Chunk]:
        if self.traits.is_local and not shard.is_whole:
            return itertools.islice(super().chunks(shard, epoch), skip, None)
        self._set_epoch(epoch)
        if not self._is_compared:
            check_same_rows(self._rows, shard.strategy)
            self._is_compared = True
        self.loader.load_state_dict(shard.strategy.on_rank_zero(self.loader.state_dict))
        chunks = self.loader._next_epoch(skip)
        if shard.is_whole or shard.mode == "ordered":
            return announced(chunks)
        return announced(split_rows(chunks, shard.strategy, fill=shard.mode == "lockstep"))

    def _all_chunks(self) -> Iterator[Chunk]:
        return announced(self.loader._next_epoch())

    def length(self, shard: Shard) -> int | None:
        loader = self.loader
        rank = shard.strategy.rank
        if self.traits.is_local:
            return super().length(shard)
        if shard.mode != "uneven":
            return len(loader)
        # A rank gets rows from each batch that has more of them than its number.
        rows = min(len(self._rows), len(loader) * loader.batch_size)
        whole, rest = divmod(rows, loader.batch_size)
        return whole * (rank < loader.batch_size) + (rank < rest)

    def fingerprint(self) -> str | None:
        return self._rows.fingerprint()

    def targets(self) -> Any:
        return None if self.traits.is_local else self._rows.targets()


class _WindowBatches(IterableSource):
    """`Batches` over a stream. Ranks whose streams are alike split each batch by rows."""

    loader: Batches

    def __init__(self, loader: Batches, windows: Windows) -> None:
        super().__init__(
            loader,
            is_fresh=True,
            reads_lazily=True,
            drops_last=loader.drop_last,
            is_iterator=windows.traits.is_iterator,
        )
        self._windows = windows

    def _epoch_owners(self) -> list[object]:
        return self._windows._epoch_owners()

    def fingerprint(self) -> str | None:
        return self._windows.fingerprint()

    def _all_chunks(self) -> Iterator[Chunk]:
        return self.loader._next_epoch()
