"""Tell columns, Datasets and loaders apart."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from torchferry._batch.chunks import Chunks
from torchferry._batch.index import Index, count, positions
from torchferry._batch.ragged import Ragged
from torchferry._convert import arrays, frames
from torchferry._convert.values import is_text, is_tree, is_values
from torchferry._data.columns import Columns, Rows, is_column
from torchferry.tree import leaves
from torchferry.tree._walk import apply

_SHUFFLING_SAMPLERS = (
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
)
STOCK_SAMPLERS = (torch_data.SequentialSampler, *_SHUFFLING_SAMPLERS, torch_data.DistributedSampler)


def open_rows(data: Any, *, keep_frames: bool = False, has_label: bool = False) -> Rows | None:
    """Columns or a map-style Dataset as `Rows`; `None` for a loader or other iterable."""
    if isinstance(data, Rows):
        return data
    if type(data) is list and not is_column(data):
        raise TypeError(
            "data is a list of arrays or containers, which could mean three things. "
            "For several inputs write tuple(data). "
            "For rows write ferry.stack(data), or ferry.Ragged(data) if their lengths differ. "
            "For batches write DataLoader(data, batch_size=None), or iter(data) for one pass."
        )
    if not looks_like_columns(data):
        if is_dataset(data):
            return DatasetRows(data)
        if isinstance(data, Iterable):
            return None
    return Columns(data, keep_frames=keep_frames, has_label=has_label)


def looks_like_columns(data: Any) -> bool:
    if isinstance(data, (np.ndarray, Tensor, tuple, list, str, bytes, range, Ragged, Chunks)):
        return True
    if isinstance(data, torch_data.Dataset):  # Even one that is written as a dataclass.
        return False
    return (
        isinstance(data, Mapping)
        or (is_tree(data) and not isinstance(data, Iterable) and not is_dataset(data))
        or frames.is_tabular(data)
        or arrays.is_sparse_matrix(data)
        or arrays.is_array_like(data)
    )


def is_dataset(data: Any) -> bool:
    if isinstance(data, IterableDataset | deque):
        return False
    return hasattr(type(data), "__getitem__") and hasattr(type(data), "__len__")


class DatasetRows(Rows):
    """A map-style Dataset, read in this process and collated as a DataLoader would."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.rows = len(dataset)
        self._tensors, self._subset = _tensors_of(dataset)

    def take(self, index: Index, pin: bool = False) -> Any:
        if self._tensors is not None:
            return self._tensors.take(index if self._subset is None else self._subset[index], pin)
        if not count(index):
            return None
        numbers = positions(index).tolist()
        fetch_many = getattr(self.dataset, "__getitems__", None)
        samples = fetch_many(numbers) if fetch_many else [self.dataset[i] for i in numbers]
        return as_batch(default_collate(_with_lists_as_arrays(samples)), collated=True)


def _is_number_list(part: Any) -> bool:
    return type(part) is list and is_values(part) and not is_text(part)


def _with_lists_as_arrays(samples: Any) -> Any:
    """A field that is a list of numbers is one row. Left as it is, collation would transpose it."""
    first = samples[0] if type(samples) is list else None
    fields = () if _is_number_list(first) else leaves(first, is_leaf=_is_number_list)
    if not any(map(_is_number_list, fields)):
        return samples

    def convert(leaf: Any) -> Any:
        return arrays.from_numbers(leaf) if _is_number_list(leaf) else leaf

    return [apply(convert, sample, _is_number_list, "sample") for sample in samples]


def _tensors_of(dataset: Any) -> tuple[Columns | None, Any]:
    """The columns behind a stock TensorDataset, and which of their rows a Subset of it holds."""
    if type(dataset) is TensorDataset:
        return Columns(tuple(dataset.tensors)), None
    if type(dataset) is Subset and type(dataset.dataset) is TensorDataset:
        # Indexing a range settles negative numbers, and refuses those beyond the end.
        subset = np.arange(len(dataset.dataset))[np.asarray(dataset.indices, np.int64)]
        return Columns(tuple(dataset.dataset.tensors)), subset
    return None, None


class _Gather(torch_data.Dataset[Any]):
    def __init__(self, rows: Rows, pin: bool) -> None:
        self._rows, self._pin = rows, pin

    def __getitem__(self, numbers: list[int]) -> Any:
        index = np.asarray(numbers, np.int64)
        return self._rows.take(np.where(index < 0, index + self._rows.rows, index), self._pin)


def is_sliceable(loader: Any) -> bool:
    """Whether this is a stock DataLoader over tensors, whose batches one index can gather."""
    return (
        type(loader) is DataLoader
        and loader.batch_sampler is not None
        and loader.collate_fn is default_collate
        and _tensors_of(loader.dataset)[0] is not None
    )


def sliced(loader: Any, pin: bool = False) -> Any:
    """The same batches and random draws as `loader`, without collating row by row if possible."""
    if not is_sliceable(loader):
        return loader
    return DataLoader(
        _Gather(DatasetRows(loader.dataset), pin),
        sampler=loader.batch_sampler,
        batch_size=None,
        collate_fn=list,
        generator=loader.generator,
    )


def sampler_of(loader: Any) -> Any:
    """What decides a DataLoader's order: the sampler under any stock batch sampler."""
    if not isinstance(loader, DataLoader):
        return None
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return sampler.sampler if type(sampler) is torch_data.BatchSampler else sampler


def shuffles(loader: Any) -> bool:
    """Whether a loader is known to give its rows in another order than its data's."""
    sampler = sampler_of(loader)
    out_of_order = getattr(loader, "num_workers", 0) and not getattr(loader, "in_order", True)
    flagged = any(getattr(owner, "shuffle", None) is True for owner in (loader, sampler))
    return bool(out_of_order or flagged or isinstance(sampler, _SHUFFLING_SAMPLERS))


def collates(loader: Any) -> bool:
    """Whether torch's default collate makes this loader's batches, turning tuples into lists."""
    return isinstance(loader, DataLoader) and loader.collate_fn is default_collate


def is_fresh(loader: Any) -> bool:
    """Whether each batch is known to be in memory of its own, which nothing else will write to."""
    return hasattr(loader, "_ferry_iter") or collates(loader)


def as_batch(batch: Any, *, collated: bool) -> Any:
    """Make a tuple of a list that is a loader's whole batch, or that default collation made."""
    if collated:
        return apply(_as_tuple, batch, lambda part: type(part) is list or is_values(part))
    return tuple(batch) if type(batch) is list and not is_column(batch) else batch


def _as_tuple(part: Any) -> Any:
    if is_text(part):
        return list(part)
    if type(part) is not list or is_values(part):
        return part
    return tuple(as_batch(item, collated=True) for item in part)


def check_loader(loader: Any) -> None:
    """Refuse rows where batches are wanted: stepping through them would go wrong silently."""
    if type(loader) is tuple:
        holds_rows = bool(loader) and all(map(arrays.is_array_like, loader))
    elif isinstance(loader, list | range):
        holds_rows = False
    else:
        is_map_style = isinstance(loader, torch_data.Dataset) and is_dataset(loader)
        holds_rows = is_map_style or looks_like_columns(loader)
    if holds_rows or not isinstance(loader, Iterable):
        raise TypeError(
            f"loader must be an iterable of batches, but it is a {type(loader).__name__}. "
            "To batch columns or a Dataset, wrap them in ferry.Batches."
        )
