"""The same script on many processes, started by `torchrun`. Everything here also works alone."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchferry._batch.collate import concat_leaves, find_device
from torchferry._batch.rows import is_joined_list
from torchferry._convert.devices import Device, as_device
from torchferry._convert.move import detach, move_module, to_device
from torchferry._convert.values import NUMBERS
from torchferry._data.open import open_loader, open_stream
from torchferry._data.source import OwnLoader, Shard, StreamSource
from torchferry._strategy import choose_strategy, init, is_main, rank, world_size
from torchferry._strategy.ddp import wrappers_in
from torchferry.tree import _spec

__all__ = ["barrier", "gather", "init", "is_main", "local", "rank", "shard", "world_size", "wrap"]


def barrier() -> None:
    """Wait until every rank has come here."""
    choose_strategy().barrier()


def gather(data: Any, *, dim: int = 0) -> Any:
    """Give every rank the data of all, joined leaf by leaf along `dim` in rank order.

    Shards may be uneven or empty, and a rank with nothing may pass `None`. Lone numbers and 0-d
    values are averaged. The result is detached, and on the device that `data` was on.

    >>> gather({"x": torch.arange(2)})
    {'x': tensor([0, 1])}
    """
    strategy = choose_strategy()
    if strategy.world_size == 1:
        return detach(data)
    everyone = enumerate(strategy.all_gather(data))
    shards = {f"rank {number}'s data": tree for number, tree in everyone if not _is_nothing(tree)}
    if not shards:
        return data
    columns, spec = _spec.match(shards, is_joined_list)
    joined = _spec.combine(
        lambda *parts: _join(parts, dim), columns, spec, "Across the ranks, data"
    )
    try:
        device = find_device(data)
    except ValueError:
        device = None
    return to_device(joined, device)


def _is_nothing(tree: Any) -> bool:
    return tree is None or (type(tree) in (list, tuple, dict) and not tree)


def _join(parts: tuple[Any, ...], dim: int) -> Any:
    if all(isinstance(part, Tensor) and not part.ndim for part in parts):
        values = torch.stack(parts)
        if values.is_complex():
            return values.mean()
        mean = values.double().mean()
        return mean.to(values.dtype) if values.is_floating_point() else mean
    if all(isinstance(part, (*NUMBERS, np.ndarray)) and not np.ndim(part) for part in parts):
        number = np.mean(parts)
        return number if isinstance(parts[0], np.generic | np.ndarray) else number.item()
    # A rank with no rows cannot know the other axes, or the dtype.
    filled = [part for part in parts if tuple(getattr(part, "shape", ())) != (0,)]
    return concat_leaves(filled or list(parts), dim)


class ShardedLoader(OwnLoader):
    """What `shard` returns. `fit`, `evaluate` and `Recipe` shard the loader inside it afresh."""

    def __init__(self, loader: Iterable[Any], shard: Shard) -> None:
        self.loader = loader
        self._shard = shard

    def _as_source(self) -> StreamSource:
        return open_stream(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return (chunk.read() for chunk in self._as_source().chunks(self._shard))

    def __len__(self) -> int:
        length = self._as_source().length(self._shard)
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


class LocalLoader(OwnLoader):
    """What `local` returns."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def _as_source(self) -> StreamSource:
        source = open_stream(self.loader)
        source.traits = dataclasses.replace(source.traits, is_local=True)
        return source


def local(loader: Iterable[Any]) -> Iterable[Any]:
    """Say that a loader holds only this rank's rows, so that it is not divided again.

    Without this or a `DistributedSampler`, every rank must hold the same data.

    >>> list(local([1, 2]))
    [1, 2]
    """
    open_loader(loader)
    return loader if choose_strategy().world_size == 1 else LocalLoader(loader)


def wrap(model: nn.Module, *, device: Device = "auto", **options: Any) -> nn.Module:
    """Move the model to this rank's device, and wrap it in DDP. Alone, only move it.

    A model that is wrapped already, or has nothing to train, is not wrapped. `options` go to DDP.
    `find_unused_parameters` is on by default: it lets a step leave weights out, and it keeps the
    order of summation fixed, which a bit-identical resume on three or more ranks needs.

    >>> layer = nn.Linear(1, 1)
    >>> wrap(layer, device="cpu") is layer
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"wrap takes a module, not a {type(model).__name__}.")
    if wrappers_in([model]):
        return model
    move_module(model, as_device(device))
    if world_size() == 1 or not any(weight.requires_grad for weight in model.parameters()):
        return model
    init()
    options.setdefault("find_unused_parameters", not options.get("static_graph"))
    return nn.parallel.DistributedDataParallel(model, **options)
