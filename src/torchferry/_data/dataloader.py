"""The sources over torch's DataLoader, and over torchdata's StatefulDataLoader."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, default_collate

from torchferry import rng
from torchferry._batch.digest import dataset_fingerprint, sampled_rows
from torchferry._batch.index import Index
from torchferry._convert.values import is_values
from torchferry._data.dataset import DatasetSource, holds_tensors, is_dataset
from torchferry._data.generators import preserving_generators, rank_zero_randomness
from torchferry._data.iterable import IterableSource, has_distributed_sampler
from torchferry._data.shard import Sample, check_same, check_same_sample, load_sample
from torchferry._data.source import Chunk, Shard, Share, Stateful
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
    _is_dataset_checked = False

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._has_batches = loader.batch_sampler is not None
        # `_order` yields the indices of each batch, and `_sampler` is what shuffles them.
        self._order: Any = loader.batch_sampler if self._has_batches else loader.sampler
        self._sampler: Any = self._order
        if type(self._order) is BatchSampler:
            self._sampler = self._order.sampler
        length = length_of(loader)
        is_map_style = not isinstance(loader.dataset, torch_data.IterableDataset)
        is_stock = type(loader) is DataLoader
        is_collated = loader.collate_fn is default_collate
        is_settled = is_map_style and type(self._sampler) in _STOCK_SAMPLERS
        self._is_indexed = (
            is_map_style and type(loader).__iter__ is DataLoader.__iter__ and length is not None
        )
        is_plain = is_stock and is_collated and self._has_batches and self._is_indexed
        gathers = is_plain and holds_tensors(loader.dataset)
        self._tensors = _GatheredTensors(loader.dataset) if gathers else None
        loads_here = not (loader.num_workers or gathers)
        draws_here = loads_here or getattr(self._sampler, "generator", None) is not None
        rows = length_of(loader.sampler) if loader.batch_size and length else None
        super().__init__(
            loader,
            is_length_exact=self._is_indexed,
            batch_size=loader.batch_size,
            expected_rows=rows and min(rows, len(loader) * (loader.batch_size or 0)),
            is_collated=is_collated,
            is_fresh=is_collated,
            reads_lazily=gathers,
            is_shuffled=self._shuffles(loader),
            drops_last=self._drops_last(),
            is_prefetch_safe=is_stock and is_settled and not draws_here,
            resumes="settled" if is_settled else "replay",
        )

    def _epoch_owners(self) -> list[object]:
        return [self.loader, self._sampler, self.loader.dataset]

    def _shuffles(self, loader: DataLoader[Any]) -> bool:
        out_of_order = loader.num_workers and not loader.in_order
        flagged = any(getattr(owner, "shuffle", None) is True for owner in (loader, self._sampler))
        return bool(out_of_order or flagged or isinstance(self._sampler, _SHUFFLING_SAMPLERS))

    def _drops_last(self) -> bool:
        if not getattr(self._order, "drop_last", False):
            return False
        rows = length_of(self._sampler)
        size = getattr(self._order, "batch_size", None)
        return not (rows and size) or rows % size > 0

    def chunks(self, shard: Shard, epoch: int | None = None, skip: int = 0) -> Iterator[Chunk]:
        loader = self.loader
        if epoch and shard.is_whole and loader.persistent_workers and loader._iterator is None:
            # Starting them draws a seed, which an unbroken run draws in its first epoch alone.
            with rng.fork(), preserving_generators(loader):
                super().chunks(shard, epoch)
        return super().chunks(shard, epoch)

    def _all_chunks(self) -> Iterator[Chunk]:
        if self._tensors is None:
            return super()._all_chunks()
        return self._tensors.chunks(self._order, self.loader.generator)

    def _own_chunks(self, shard: Shard) -> Iterator[Chunk]:
        if self._is_indexed and shard.mode != "ordered":
            return self._as_steps(self._load(self._own_order(shard)), shard)
        has_one_order = has_distributed_sampler(self.loader) or not self.traits.is_local
        if self._is_indexed and self._has_batches and has_one_order:
            return self._numbered_chunks(shard.strategy)
        return super()._own_chunks(shard)

    def _own_order(self, shard: Shard) -> list[Any]:
        """Return the indices of each of this rank's batches."""
        strategy = shard.strategy
        sampler = self._sampler
        if not self.traits.is_local:
            order = self._common_order(strategy)
            self._check_dataset(order, strategy)
            return order[strategy.rank :: strategy.world_size]
        if shard.mode == "uneven" and isinstance(sampler, torch_data.DistributedSampler):
            # It repeats or drops rows to even out the ranks, which only training wants.
            return self._every_row(sampler.rank, sampler.num_replicas)
        return list(self._order)

    def _numbered_chunks(self, strategy: Strategy) -> Iterator[Chunk]:
        """Yield this rank's batches, each with its first row's index in the whole result."""
        if self.traits.is_local:
            check_same(length_of(self.loader.dataset), "numbers of rows", strategy)
        order = self._every_row() if self.traits.is_local else self._common_order(strategy)
        self._check_dataset(order, strategy)
        starts = [0, *itertools.accumulate(map(len, order))]
        own = range(strategy.rank, len(order), strategy.world_size)
        # A rank with no batch of its own runs the first as a filler, to learn the output.
        numbers = own or range(min(len(order), 1))
        chunks = self._load([order[number] for number in numbers])
        for number, chunk in zip(numbers, chunks, strict=True):
            rows = len(order[number])
            yield chunk._replace(start=starts[number], share=Share(rows if own else 0, rows))

    def _every_row(self, first: int = 0, step: int = 1) -> list[Any]:
        """Group the Dataset's indices by the loader's batch size, leaving none out."""
        dataset: Any = self.loader.dataset
        indices = range(first, len(dataset), step)
        size = getattr(self._order, "batch_size", None) or 1
        return list(BatchSampler(indices, size, drop_last=False) if self._has_batches else indices)

    def _common_order(self, strategy: Strategy) -> list[Any]:
        """Return rank 0's batches of indices. Raise if another rank's sampler picks other rows."""
        with rank_zero_randomness(self._sampler, strategy):
            own = list(self._sampler)
        first = strategy.on_rank_zero(lambda: own)
        is_identical = is_values(own) and own == first  # The usual case, and far quicker to see.
        check_same(is_identical or _index_set(own) == _index_set(first), "samplers", strategy)
        if self._sampler is self._order:
            return first
        return list(BatchSampler(first, self._order.batch_size, self._order.drop_last))

    def _check_dataset(self, order: list[Any], strategy: Strategy) -> None:
        """Raise unless the ranks get the same items for a few of the indices in `order`."""
        if self._is_dataset_checked or not order:
            return
        keys = [order[number] for number in sampled_rows(len(order))]
        if self._has_batches:
            keys = [key for batch in keys for key in itertools.islice(batch, 1)]
        load = functools.partial(_sample_items, self.loader.dataset, keys)
        if self.loader.num_workers:
            # Loading an item here could open a file that all later workers would share.
            options = {"batch_size": None, "num_workers": 1, "generator": torch.Generator()}
            worker = self._variant(sampler=keys[:1], collate_fn=load, **options)
            check_same_sample(lambda: list(worker).pop(), strategy)
        else:
            check_same_sample(load, strategy)
        self._is_dataset_checked = True

    def _load(self, order: list[Any]) -> Iterator[Chunk]:
        """Load these batches of indices as the loader would."""
        if self._tensors is not None:
            return self._tensors.chunks(order, generator=None)
        if self._has_batches:
            return map(Chunk, self._variant(batch_sampler=order))
        return map(Chunk, self._variant(sampler=order, batch_size=None))

    def _variant(self, **changes: Any) -> Iterable[Any]:
        """Return a new DataLoader over the same Dataset, with the same workers and collation."""
        names = "num_workers collate_fn pin_memory timeout multiprocessing_context prefetch_factor"
        options = {name: getattr(self.loader, name) for name in names.split()}
        options["worker_init_fn"] = functools.partial(_start_worker, self.loader.worker_init_fn)
        return DataLoader(self.loader.dataset, **options | changes)

    def fingerprint(self) -> str | None:
        if not is_dataset(self.loader.dataset):
            return None
        return dataset_fingerprint(self.loader.dataset, self._sampler)

    def resume_hazards(self, epochs_done: int) -> list[str]:
        found = []
        if self.loader._iterator is not None and self.loader.num_workers and not epochs_done:
            found += ["its persistent workers have been started already; make the loader anew"]
        if self.loader.num_workers and not self.loader.in_order:
            found += ["it yields batches as they come; set in_order=True"]
        return found


def _sample_items(dataset: Any, keys: list[Any], first_item: object = None) -> Sample:
    """Digest some items. As a loader's `collate_fn` it runs in a worker, and ignores the item."""
    return load_sample(dataset, dataset.__getitem__, keys, lambda: dataset_fingerprint(dataset))


def _index_set(order: list[Any]) -> set[Any]:
    """Return the distinct indices in what a sampler or a batch sampler yielded."""
    found = set()
    for entry in order:
        entry = entry.tolist() if hasattr(entry, "tolist") else entry
        for index in entry if isinstance(entry, list | tuple | range) else [entry]:
            found.add(int(index) if hasattr(index, "__index__") else repr(index))
    return found


def _start_worker(init: Callable[[int], None] | None, worker: int) -> None:
    # torchrun signals a rank's whole process group. A worker that died of it would fail its rank
    # in the middle of a step that the others are waiting on, and nothing could be saved.
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    if init is not None:
        init(worker)


class _GatheredTensors(DatasetSource):
    """A TensorDataset's batches as default collation gives them, but not built row by row."""

    def take(self, rows: Index, pin: bool = False) -> Any:
        return list(super().take(rows, pin))

    def chunks(self, order: Iterable[Any], generator: torch.Generator | None) -> Iterator[Chunk]:
        """Yield a chunk for each batch of indices."""
        # A DataLoader still runs the sampler, so that the random draws are the loader's own.
        rows: Any = range(len(self))
        batches = DataLoader(rows, batch_sampler=order, collate_fn=list, generator=generator)
        return (Chunk(self, np.array(batch, np.int64)) for batch in batches)


class StatefulLoaderSource(DataLoaderSource):
    """A StatefulDataLoader, which resumes from its own state without reading earlier batches."""

    loader: Any
    _iterator: Any = None

    @staticmethod
    def accepts(loader: Any) -> bool:
        """Whether this is a StatefulDataLoader whose state decides all the rest of an epoch."""
        library = sys.modules.get("torchdata.stateful_dataloader")
        # The state leaves out the random generators of workers.
        if library is None or type(loader) is not library.StatefulDataLoader or loader.num_workers:
            return False
        if isinstance(loader.dataset, torch_data.IterableDataset):
            # That of a Hugging Face stream leaves out the rows in its shuffle buffer.
            lossy = getattr(sys.modules.get("datasets"), "IterableDataset", ())
            return isinstance(loader.dataset, Stateful) and not isinstance(loader.dataset, lossy)
        # Other batch samplers are wound forward later, under another random state.
        return type(loader.batch_sampler) is library.sampler.BatchSampler

    def _all_chunks(self) -> Iterator[Chunk]:
        self._iterator = iter(self.loader)
        return map(Chunk, self._iterator)

    def bookmark(self, position: int) -> Any:
        """Return the loader's state after this many batches, or `None` if it is not there."""
        state = self._iterator.state_dict()
        # The state of a finished epoch would open the next.
        is_there = state.get("_num_yielded") == position and not state["_iterator_finished"]
        return state if is_there and _is_storable(state) else None


def _is_storable(state: object) -> bool:
    """Whether a checkpoint is sure to be able to hold this."""
    if type(state) is dict:
        return all(map(_is_storable, state.items()))
    if type(state) is list or type(state) is tuple:
        return all(map(_is_storable, state))
    return type(state) in (type(None), bool, int, float, str, bytes, Tensor)
