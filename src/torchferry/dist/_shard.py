"""Take this rank's part of a loader, or say that a loader is that part already."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from torchferry._data.open import open_loader, open_stream
from torchferry._data.source import Shard, StreamSource
from torchferry._strategy import choose_strategy


class ShardedLoader:
    """What `shard` returns. `fit`, `evaluate` and `Recipe` shard the loader inside it afresh."""

    def __init__(self, loader: Iterable[Any], shard: Shard) -> None:
        self._ferry_unsharded, self._ferry_shard = loader, shard

    def __iter__(self) -> Iterator[Any]:
        return (chunk.read() for chunk in open_stream(self).chunks(self._ferry_shard))

    def __len__(self) -> int:
        length = open_stream(self).length(self._ferry_shard)
        if length is None:
            raise TypeError(
                "How many batches a rank gets from this loader is known only afterwards."
            )
        return length


def shard(loader: Iterable[Any]) -> Iterable[Any]:
    """This rank's part of a loader. Each row goes to exactly one rank, and none is repeated.

    `Batches` are each split by rows, and other loaders are dealt out batch by batch, so ranks may
    get unequal counts. `fit`, `evaluate` and `Recipe` do this by themselves. Every rank must call
    this, and open the result, at the same point.

    >>> list(shard([1, 2]))
    [1, 2]
    """
    open_loader(loader)
    strategy = choose_strategy()
    if strategy.world_size == 1 or isinstance(loader, ShardedLoader):
        return loader
    return ShardedLoader(loader, Shard(strategy))


class LocalLoader:
    """What `local` returns."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def _ferry_source(self) -> StreamSource:
        source = open_stream(self.loader)
        source.traits = dataclasses.replace(source.traits, is_local=True, in_order=None)
        return source


def local(loader: Iterable[Any]) -> Iterable[Any]:
    """Say that a loader holds only this rank's rows, so that it is not shared out again.

    >>> list(local([1, 2]))
    [1, 2]
    """
    open_loader(loader)
    return loader if choose_strategy().world_size == 1 else LocalLoader(loader)
