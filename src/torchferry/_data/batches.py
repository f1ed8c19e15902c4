"""`Batches`, a loader that takes each batch of a source with one indexing operation."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._base.options import check_integer, optional_integer
from torchferry._batch.encoding import SameEncoding
from torchferry._batch.index import Index, count, part
from torchferry._convert.devices import Device, as_device, copies_async
from torchferry._convert.move import to_device
from torchferry._data.iterable import IterableSource
from torchferry._data.open import open_source
from torchferry._data.shard import check_same_rows
from torchferry._data.source import Chunk, Fingerprint, IndexedSource, Shard, Share, StreamSource


class Batches:
    """Batches of tensors from columns in memory, on disk or on the device, or from a Dataset.

    Each iteration is the next `epoch`, and its order depends on `seed` and `epoch` alone. A
    shuffling loader with no seed draws one from torch.

    >>> [y.tolist() for x, y in Batches((np.zeros((3, 8)), [0, 1, 2]), 2)]
    [[0, 1], [2]]
    """

    _ferry_seeded = True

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
        self.shuffle, self.drop_last = bool(shuffle), drop_last
        self._device = as_device(device)
        source = data.source if type(data) is _Opened else open_source(data)
        if isinstance(source, StreamSource):
            raise TypeError(
                f"Batches needs rows that it can index, but data is a {type(data).__name__}. "
                "A loader gives batches already: use it as it is."
            )
        self._rows: IndexedSource = source
        seed = optional_integer("seed", seed, least=0)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu")) if shuffle else 0
        self.seed, self.epoch = seed, 0

    def __len__(self) -> int:
        whole, rest = divmod(len(self._rows), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        return map(self._source().take, self._next_epoch())

    def state_dict(self) -> dict[str, int]:
        """The seed and the number of the next epoch."""
        return {"seed": self.seed, "epoch": self.epoch}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.seed, self.epoch = state["seed"], state["epoch"]

    def _source(self) -> IndexedSource:
        return self._rows if self._device is None else _OnDevice(self._rows, self._device)

    def _next_epoch(self, skip: int = 0) -> Iterator[Index]:
        """The rows of each batch but the first `skip`."""
        order: Index = slice(0, len(self._rows))
        if self.shuffle:
            # NumPy promises that RandomState's stream, unlike Generator's, will never change.
            key = [*divmod(self.seed % 2**64, 2**32), self.epoch]
            order = np.random.RandomState(key).permutation(len(self._rows)).astype(np.int64)
        self.epoch += 1
        size = self.batch_size
        return (part(order, batch * size, (batch + 1) * size) for batch in range(skip, len(self)))

    def _ferry_source(self) -> StreamSource:
        is_ours = type(self).__iter__ is Batches.__iter__
        return BatchesSource(self) if is_ours else IterableSource(self)


class _Opened(NamedTuple):
    source: IndexedSource


def batches_of(source: IndexedSource, batch_size: int, **order: Any) -> Batches:
    return Batches(_Opened(source), batch_size, **order)


def batched(
    data: Any, batch_size: int, has_prepare: bool, same_encoding: SameEncoding, **order: Any
) -> Iterable[Any]:
    """A loader over what `fit` was given."""
    source = open_source(data, keep_frames=has_prepare)
    loader: Iterable[Any] = (
        data if isinstance(source, StreamSource) else batches_of(source, batch_size, **order)
    )
    same_encoding.check(loader._rows.encoding() if isinstance(loader, Batches) else {})
    return loader


class _OnDevice(IndexedSource):
    """A source whose batches are moved, without waiting for the device."""

    def __init__(self, source: IndexedSource, device: torch.device) -> None:
        self._source, self._device = source, device

    def __len__(self) -> int:
        return len(self._source)

    def take(self, rows: Index, pin: bool = False) -> Any:
        is_async = copies_async(self._device)
        return to_device(self._source.take(rows, is_async), self._device, non_blocking=is_async)


class BatchesSource(IterableSource):
    """The source over `Batches`. It seeks without reading, and ranks split each batch by rows."""

    loader: Batches

    def __init__(self, loader: Batches) -> None:
        super().__init__(
            loader,
            is_length_exact=True,
            is_fresh=True,
            is_prefetch_safe=loader._rows.is_deterministic,
            resumes="seek",
        )
        self._is_compared = False

    def chunks(self, shard: Shard, epoch: int | None = None, skip: int = 0) -> Iterator[Chunk]:
        loader, source = self.loader, self.loader._source()
        if epoch is not None:
            self._set_epoch(epoch)
        if not self._is_compared:
            check_same_rows(self.fingerprint, shard.strategy)
            self._is_compared = True
        loader.load_state_dict(shard.strategy.broadcast(loader.state_dict))
        batches = loader._next_epoch(skip)
        if shard.is_whole or shard.mode == "ordered":
            return (Chunk(source, rows) for rows in batches)
        return _own_rows(source, batches, shard)

    def length(self, shard: Shard) -> int:
        loader, rank = self.loader, shard.strategy.rank
        if shard.mode != "uneven":
            return len(loader)
        rows = min(len(loader._rows), len(loader) * loader.batch_size)
        whole, rest = divmod(rows, loader.batch_size)
        return whole * (rank < loader.batch_size) + (rank < rest)

    def fingerprint(self) -> Fingerprint | None:
        return self.loader._rows.fingerprint()


def _own_rows(source: IndexedSource, batches: Iterator[Index], shard: Shard) -> Iterator[Chunk]:
    rank, ranks = shard.strategy.rank, shard.strategy.world_size
    for batch in batches:
        total = count(batch)
        each, extra = divmod(total, ranks)
        start, rows = rank * each + min(rank, extra), each + (rank < extra)
        if rows or shard.mode == "lockstep":
            mine = part(batch, start, start + rows) if rows else batch
            yield Chunk(source, mine, Share(rows, total))
