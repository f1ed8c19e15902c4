"""Give each rank its part of a loader."""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from torchferry import rng
from torchferry._data.columns import Rows
from torchferry._batch.digest import digest
from torchferry._batch.find import count_rows
from torchferry._data.fingerprint import identity
from torchferry._data.batches import Batches
from torchferry._batch.index import count, part
from torchferry._data.open import as_batch, check_loader, collates, sampler_of, sliced
from torchferry._progress import length_of
from torchferry._strategy.group import combine, common_seed, exchange, from_main, rank, world_size

_END: Any = object()


@dataclass
class Share:
    """One rank's batch of a step, its `rows`, and the rows of all ranks together.

    A rank with no rows still gets a batch, which counts for nothing, so that it keeps in step.
    """

    batch: Any
    rows: int
    total: int


class Shard:
    """This rank's batches. With `in_step`, each is a `Share`, and all ranks get equally many."""

    def __init__(self, loader: Iterable[Any], *, in_step: bool = False) -> None:
        self._ferry_inner, self._in_step = loader, in_step
        if isinstance(loader, Batches):
            check_same_rows(loader._rows)
            loader.load_state_dict(from_main(loader.state_dict))

    def __iter__(self) -> Iterator[Any]:
        loader = self._ferry_inner
        if isinstance(loader, Batches):
            return self._ferry_iter(0)
        batches = _own_batches(loader, padded=self._in_step)
        return _in_step(batches, collates(loader)) if self._in_step else batches

    def __len__(self) -> int:
        loader: Any = self._ferry_inner
        if isinstance(loader, Batches):
            rows = min(loader._rows.rows, len(loader) * loader.batch_size)
            whole, rest = divmod(rows, loader.batch_size)
            mine = whole * (rank() < loader.batch_size) + (rank() < rest)
            return len(loader) if self._in_step else mine
        raise TypeError("How many batches a rank gets from this loader is known only afterwards.")

    def _ferry_iter(self, skip: int, pin: bool = False) -> Iterator[Any]:
        loader: Any = self._ferry_inner
        return self._parts(loader, loader._indices(skip), pin)

    def _parts(self, loader: Batches, indices: Iterator[Any], pin: bool) -> Iterator[Any]:
        me, ranks = rank(), world_size()
        for index in indices:
            total = count(index)
            each, extra = divmod(total, ranks)
            start, rows = me * each + min(me, extra), each + (me < extra)
            if rows or self._in_step:
                batch = loader._read(part(index, start, start + rows) if rows else index, pin)
                yield Share(batch, rows, total) if self._in_step else batch


def shard(loader: Iterable[Any]) -> Iterable[Any]:
    """This rank's part of a loader. Each row goes to exactly one rank, and none is repeated.

    `Batches` are each split by rows, and other loaders are dealt out batch by batch, so ranks may
    get unequal counts. `fit`, `evaluate` and `Recipe` do this by themselves. Every rank must call
    this, and open the result, at the same point.

    >>> list(shard([1, 2]))
    [1, 2]
    """
    check_loader(loader)
    return loader if world_size() == 1 or isinstance(loader, Shard) else Shard(loader)


def _differs_by_rank(data: Any) -> bool:
    found = [each for each in exchange(identity(data)) if each is not None]
    if len({each.sure for each in found}) > 1:
        return True
    if len({each.likely for each in found}) > 1:
        warnings.warn(
            "The ranks' datasets have one length but hold different values. They are taken to be "
            "the same data, and shared out. If you split it by hand, give each rank the whole.",
            UserWarning,
            stacklevel=2,
        )
    return False


def check_same_rows(rows: Rows) -> None:
    if _differs_by_rank(rows):
        raise ValueError(
            "The ranks were given different data. Give each the whole of it, and seed whatever "
            "makes or splits it: torchferry shares out the rows itself."
        )


def is_indexed(loader: Any) -> bool:
    """Whether this is a DataLoader whose batches can be chosen before they are loaded."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and length_of(loader) is not None
    )


def _knows_ranks(loader: Any) -> bool:
    return hasattr(sampler_of(loader), "num_replicas")


def _order_of(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    # torchrun signals a rank's whole process group. A worker that died of it would fail its rank
    # in the middle of a step that the others are waiting on, and nothing could be saved.
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    if then is not None:
        then(worker)


def shared_order(loader: DataLoader[Any]) -> list[Any]:
    """Rank 0's indices for one pass, a batch an item. A DistributedSampler's repeats are left out."""
    order = _order_of(loader)
    if _knows_ranks(loader):
        order = SequentialSampler(range(len(loader.dataset)))  # type: ignore[arg-type]
        if loader.batch_sampler is not None:
            size = getattr(loader.batch_sampler, "batch_size", None) or 1
            order = BatchSampler(order, size, drop_last=False)
    return from_main(lambda: list(order))


def reordered(loader: DataLoader[Any], order: list[Any]) -> Iterable[Any]:
    """The same loader over other indices."""
    settings = "num_workers collate_fn pin_memory timeout multiprocessing_context"
    options = {name: getattr(loader, name) for name in (*settings.split(), "prefetch_factor")}
    options["worker_init_fn"] = functools.partial(_start_worker, loader.worker_init_fn)
    if loader.batch_sampler is None:
        options |= {"sampler": order, "batch_size": None}
    else:
        options |= {"batch_sampler": order}
    twin: Iterable[Any] = sliced(DataLoader(loader.dataset, **options))
    return twin


def _own_batches(loader: Any, *, padded: bool) -> Iterator[Any]:
    if not is_indexed(loader):
        return _dealt(loader)
    has_own_rows = _differs_by_rank(loader)
    is_stock = isinstance(sampler_of(loader), torch.utils.data.DistributedSampler)
    if has_own_rows or (_knows_ranks(loader) and (padded or not is_stock)):
        return iter(reordered(loader, list(_order_of(loader))))
    return iter(reordered(loader, shared_order(loader)[rank() :: world_size()]))


def _dealt(loader: Iterable[Any]) -> Iterator[Any]:
    """Every rank reads all and keeps its turn, unless the ranks' streams are their own already."""
    batches, is_shared = open_together(loader)
    return itertools.islice(batches, rank(), None, world_size()) if is_shared else batches


def open_together(loader: Iterable[Any]) -> tuple[Iterator[Any], bool]:
    """Open a stream with one random state on all ranks, and say whether it then begins alike."""
    batches = _with_own_randomness(loader, common_seed())
    first = next(batches, _END)
    is_shared = len(set(exchange((digest(first), length_of(loader))))) == 1
    return itertools.chain(() if first is _END else (first,), batches), is_shared


def _with_own_randomness(loader: Iterable[Any], seed: int) -> Iterator[Any]:
    with rng.fork():
        rng.seed(seed)
        batches, state = iter(loader), rng.state()
    while True:
        with rng.fork():
            rng.restore(state)
            batch, state = next(batches, _END), rng.state()
        if batch is _END:
            return
        yield batch


def _in_step(batches: Iterator[Any], collated: bool) -> Iterator[Share]:
    spare = _END
    for number in itertools.count():
        batch = next(batches, _END)
        rows = 0 if batch is _END else count_rows(as_batch(batch, collated=collated)) or 1
        total, idle = combine([rows, batch is _END])
        if not total:
            return
        if batch is not _END:
            spare = batch
        if idle and not number:
            lent = [found for found in exchange([] if batch is _END else [batch]) if found]
            spare = lent[0][0] if spare is _END else spare
        yield Share(spare, rows, int(total))
