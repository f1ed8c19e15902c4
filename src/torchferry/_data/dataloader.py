"""`DataLoaderSource`, the source over torch's DataLoader."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, default_collate

from torchferry import rng
from torchferry._batch.digest import digest
from torchferry._batch.index import Index
from torchferry._data.dataset import DatasetSource, holds_tensors, is_dataset
from torchferry._data.fingerprint import dataset_fingerprint
from torchferry._data.iterable import IterableSource
from torchferry._data.shard import (
    compare_items,
    differs_by_rank,
    leaf_digests,
    no_one_order,
    warn_may_be_split,
)
from torchferry._data.source import Chunk, Fingerprint, Shard, Share
from torchferry._progress import length_of
from torchferry._strategy import Strategy

_SHUFFLING_SAMPLERS = (
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
)
_STOCK_SAMPLERS = (SequentialSampler, *_SHUFFLING_SAMPLERS, torch_data.DistributedSampler)


class DataLoaderSource(IterableSource):
    """A DataLoader. Over a map-style Dataset, each rank loads only its own batches."""

    loader: DataLoader[Any]

    def __init__(self, loader: DataLoader[Any]) -> None:
        # What yields the indices, a batch an item, and what decides their order.
        self._order: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._sampler: Any = (
            self._order.sampler if type(self._order) is BatchSampler else self._order
        )
        is_map_style = not isinstance(loader.dataset, torch_data.IterableDataset)
        is_plain, length = type(loader) is DataLoader, length_of(loader)
        is_collated = loader.collate_fn is default_collate
        is_settled = is_map_style and type(self._sampler) in _STOCK_SAMPLERS
        self._is_indexed = (
            is_map_style and type(loader).__iter__ is DataLoader.__iter__ and length is not None
        )
        self._tensors, has_batches = None, loader.batch_sampler is not None
        if is_plain and is_collated and has_batches and holds_tensors(loader.dataset):
            self._tensors = _GatheredTensors(loader.dataset)
        draws_here = getattr(self._sampler, "generator", None) is not None or not (
            loader.num_workers or self._tensors is not None
        )
        rows = length_of(loader.sampler) if loader.batch_size and length else None
        super().__init__(
            loader,
            is_length_exact=self._is_indexed,
            batch_size=loader.batch_size,
            expected_rows=rows and min(rows, len(loader) * (loader.batch_size or 0)),
            is_collated=is_collated,
            is_fresh=is_collated,
            reads_lazily=self._tensors is not None,
            is_shuffled=self._shuffles(loader),
            drops_last=self._drops_last(loader),
            is_prefetch_safe=is_plain and is_settled and not draws_here,
            resumes="settled" if is_settled else "replay",
            in_order=self._in_order(loader),
        )

    def _shuffles(self, loader: DataLoader[Any]) -> bool:
        out_of_order = loader.num_workers and not loader.in_order
        flagged = any(getattr(owner, "shuffle", None) is True for owner in (loader, self._sampler))
        return bool(out_of_order or flagged or isinstance(self._sampler, _SHUFFLING_SAMPLERS))

    def _drops_last(self, loader: DataLoader[Any]) -> bool:
        if not getattr(self._order, "drop_last", False):
            return False
        rows, size = length_of(self._sampler), getattr(self._order, "batch_size", None)
        return not (rows and size) or rows % size > 0

    def _in_order(self, loader: DataLoader[Any]) -> tuple[DatasetSource, int] | None:
        is_slicing = type(self._order) is BatchSampler and type(self._sampler) is SequentialSampler
        if self._tensors is None or not is_slicing or len(self._sampler) != len(self._tensors):
            return None
        size = self._order.batch_size
        return DatasetSource(loader.dataset, min(len(self._tensors), len(loader) * size)), size

    def _epoch_owners(self) -> list[object]:
        return [self.loader, self._sampler, self.loader.dataset]

    def _all_chunks(self) -> Iterator[Chunk]:
        if self._tensors is None:
            return super()._all_chunks()
        return self._gathered(self._tensors, self._order, self.loader.generator)

    def _gathered(self, tensors: DatasetSource, order: Any, generator: Any) -> Iterator[Chunk]:
        """A DataLoader still yields the indices, so that the random draws are the loader's own."""

        def to_chunk(numbers: list[int]) -> Chunk:
            rows = np.asarray(numbers, np.int64)
            return Chunk(tensors, np.where(rows < 0, rows + len(tensors), rows))

        options = {"batch_size": None, "collate_fn": to_chunk, "generator": generator}
        return iter(DataLoader(_Indices(), sampler=order, **options))

    def _own_chunks(self, shard: Shard) -> Iterator[Chunk]:
        strategy = shard.strategy
        if not self._is_indexed or (shard.mode == "ordered" and self.loader.batch_sampler is None):
            return super()._own_chunks(shard)
        if shard.mode == "ordered":
            return self._numbered_chunks(strategy)
        # A DistributedSampler repeats rows to even out the ranks, which only training wants.
        is_padded = isinstance(self._sampler, torch_data.DistributedSampler)
        is_split = self._knows_ranks and (shard.mode == "lockstep" or not is_padded)
        if differs_by_rank(self.fingerprint(), strategy) or is_split:
            return self._load(list(self._order))
        order, is_own = self._agree_on_order(strategy)
        return self._load(order if is_own else order[strategy.rank :: strategy.world_size])

    def _local_chunks(self, shard: Shard) -> Iterator[Chunk]:
        if self._is_indexed and shard.mode != "ordered":
            return self._load(list(self._order))
        return super()._local_chunks(shard)

    def _numbered_chunks(self, strategy: Strategy) -> Iterator[Chunk]:
        """A rank with no batch of its own gets the first, with no rows, to learn the output."""
        is_own = differs_by_rank(self.fingerprint(), strategy)
        order, is_own = ([], True) if is_own else self._agree_on_order(strategy)
        if is_own:
            raise no_one_order()
        starts = [0, *itertools.accumulate(map(len, order))]
        mine = range(strategy.rank, len(order), strategy.world_size)
        numbers = mine or range(min(len(order), 1))
        chunks = self._load([order[number] for number in numbers])
        for number, chunk in zip(numbers, chunks, strict=True):
            rows = len(order[number])
            yield chunk._replace(start=starts[number], share=Share(rows if mine else 0, rows))

    def _compare_items(self, strategy: Strategy) -> None:
        loader = self.loader

        def load(numbers: list[int]) -> Iterable[list[str]]:
            # In a worker if the loader has any: loading may open a file that they would share.
            options: dict[str, Any]
            options = {"num_workers": min(loader.num_workers, 1), "timeout": loader.timeout}
            options |= {"worker_init_fn": loader.worker_init_fn, "collate_fn": leaf_digests}
            context = loader.multiprocessing_context
            return DataLoader(
                loader.dataset, None, sampler=numbers, multiprocessing_context=context, **options
            )

        if not holds_tensors(loader.dataset):
            compare_items(loader.dataset, load, strategy)

    @property
    def _knows_ranks(self) -> bool:
        return hasattr(self._sampler, "num_replicas")

    def _agree_on_order(self, strategy: Strategy) -> tuple[list[Any], bool]:
        """Rank 0's batches of indices; or each rank's own, if the samplers pick other rows."""
        self._compare_items(strategy)
        order = self._order
        if self._knows_ranks:  # Its repeats are left out.
            order = range(len(self.loader.dataset))  # type: ignore[arg-type]
            if self.loader.batch_sampler is not None:
                size = getattr(self._order, "batch_size", None) or 1
                order = BatchSampler(order, size, drop_last=False)
        elif type(self._sampler) is torch_data.WeightedRandomSampler:
            weights = digest([self._sampler.weights, self._sampler.num_samples])
            if len(set(strategy.all_gather_object(weights))) > 1:
                return list(order), True
        elif type(self._sampler) not in _STOCK_SAMPLERS:
            return _compare_orders(order, strategy)
        return strategy.broadcast(lambda: list(order)), False

    def _load(self, order: list[Any]) -> Iterator[Chunk]:
        """The same loader over other indices."""
        if self._tensors is not None:
            return self._gathered(self._tensors, order, None)
        loader = self.loader
        settings = "num_workers collate_fn pin_memory timeout multiprocessing_context"
        options = {name: getattr(loader, name) for name in (*settings.split(), "prefetch_factor")}
        options["worker_init_fn"] = functools.partial(_start_worker, loader.worker_init_fn)
        if loader.batch_sampler is None:
            options |= {"sampler": order, "batch_size": None}
        else:
            options |= {"batch_sampler": order}
        twin: Iterable[Any] = DataLoader(loader.dataset, **options)
        return map(Chunk, twin)

    def fingerprint(self) -> Fingerprint | None:
        dataset = self.loader.dataset
        return dataset_fingerprint(dataset, self._sampler) if is_dataset(dataset) else None

    def resume_hazards(self, epochs_done: int) -> list[str]:
        loader, found = self.loader, []
        if loader.num_workers and loader.persistent_workers and epochs_done:
            found += ["its persistent workers keep their random state; turn persistent_workers off"]
        if loader.num_workers and not loader.in_order:
            found += ["it yields batches as they come; set in_order=True"]
        return found


def _compare_orders(sampler: Iterable[Any], strategy: Strategy) -> tuple[list[Any], bool]:
    """Every rank asks its sampler once, from rank 0's random state."""
    start = strategy.broadcast(rng.state)
    with rng.fork() if strategy.rank else nullcontext():
        rng.restore(start)
        mine = list(sampler)
    first = strategy.broadcast(lambda: mine)
    ours, theirs = _indices_in(mine), _indices_in(first)
    # A sampler that evens out the ranks repeats fewer rows than there are ranks.
    is_apart = len(ours & theirs) < min(strategy.world_size, len(ours))
    verdicts = strategy.all_gather_object((ours == theirs, is_apart))[1:]
    if all(is_apart for _, is_apart in verdicts):
        return mine, True
    if not all(is_same for is_same, _ in verdicts):
        warn_may_be_split(
            "The ranks' samplers pick partly different rows. Rank 0's are shared out."
        )
    return first, False


def _indices_in(order: list[Any]) -> set[Any]:
    batches = (batch.tolist() if hasattr(batch, "tolist") else batch for batch in order)
    indices = (
        index
        for batch in batches
        for index in (batch if isinstance(batch, list | tuple | range) else [batch])
    )
    return {int(index) if hasattr(index, "__index__") else repr(index) for index in indices}


class _GatheredTensors(DatasetSource):
    """A TensorDataset's batches as default collation gives them, but not built row by row."""

    def take(self, rows: Index, pin: bool = False) -> Any:
        return list(super().take(rows, pin))


class _Indices(torch_data.Dataset[Any]):
    def __getitem__(self, numbers: list[int]) -> list[int]:
        return numbers


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    # torchrun signals a rank's whole process group. A worker that died of it would fail its rank
    # in the middle of a step that the others are waiting on, and nothing could be saved.
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    if then is not None:
        then(worker)
