"""The only place that inspects the type of `data`. A new source needs one line here."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchferry._batch.chunks import Chunks
from torchferry._batch.ragged import Ragged
from torchferry._batch.rows import Rows, is_column
from torchferry._convert import arrays, frames
from torchferry._convert.values import is_tree
from torchferry._data.columns import Columns
from torchferry._data.dataloader import DataLoaderSource, StatefulLoaderSource
from torchferry._data.dataset import ArrowDatasetSource, DatasetSource, is_arrow_dataset, is_dataset
from torchferry._data.iterable import IterableSource, Windows, not_batches
from torchferry._data.samples import RowsSource, RowsStream
from torchferry._data.source import IndexedSource, OwnLoader, Reading, Shard, StreamSource


def open_source(data: Any, reading: Reading = Reading()) -> IndexedSource | StreamSource:  # noqa: B008
    """Return the source over what `predict`, `fit` or `evaluate` was given."""
    if isinstance(data, IndexedSource | Windows):
        return data
    if isinstance(data, Rows):
        return RowsSource(data, reading) if data._is_indexed else RowsStream(data, reading)
    if hasattr(type(data), "_ferry_windows"):  # A table of files, which is built on this package.
        return cast(StreamSource, data._ferry_windows(reading))
    if type(data) is list and not is_column(data):
        raise TypeError(
            "data is a list of arrays or containers, which could mean three things. "
            "For several inputs write tuple(data). "
            "For rows write ferry.Rows(data) or ferry.stack(data), or ferry.Ragged(data). "
            "For batches write DataLoader(data, batch_size=None), or iter(data) for one pass."
        )
    if _looks_like_columns(data):
        return Columns(data, reading)
    if is_dataset(data):
        return ArrowDatasetSource(data, reading) if is_arrow_dataset(data) else DatasetSource(data)
    if not isinstance(data, Iterable):
        return Columns(data, reading)  # It raises, and lists what data can be.
    if isinstance(data, IterableDataset) and reading.batch_size:
        raise not_batches("data is an IterableDataset, and batch_size is given")
    return open_stream(data)


def open_loader(loader: Iterable[Any]) -> StreamSource:
    """Return the source over a loader. Columns and Datasets raise: their items are no batches."""
    if type(loader) is tuple:
        holds_rows = bool(loader) and all(map(arrays.is_array_like, loader))
    elif isinstance(loader, list | range):
        holds_rows = False
    else:
        is_map_style = isinstance(loader, Dataset) and is_dataset(loader)
        holds_rows = is_map_style or _looks_like_columns(loader)
    if holds_rows or not isinstance(loader, Iterable):
        raise TypeError(
            f"loader must be an iterable of batches, but it is a {type(loader).__name__}. "
            "To batch columns or a Dataset, wrap them in ferry.Batches."
        )
    return open_stream(loader)


def open_stream(loader: Iterable[Any]) -> StreamSource:
    """Return the source over any iterable, whose items are taken for batches."""
    if isinstance(loader, OwnLoader):
        return loader._as_source()
    if not isinstance(loader, DataLoader):
        return IterableSource(loader)
    is_stateful = StatefulLoaderSource.accepts(loader)
    return StatefulLoaderSource(loader) if is_stateful else DataLoaderSource(loader)


def shard_of(loader: object) -> Shard:
    """Return the part of a loader's source that iterating over the loader yields."""
    return loader._shard if isinstance(loader, OwnLoader) else Shard()


def is_local(loader: Iterable[Any]) -> bool:
    """Whether iterating over a loader yields only this rank's rows."""
    return not shard_of(loader).is_whole or open_stream(loader).traits.is_local


def _looks_like_columns(data: object) -> bool:
    if isinstance(data, (np.ndarray, Tensor, tuple, list, str, bytes, range, Ragged, Chunks)):
        return True
    if isinstance(data, Dataset):  # Even one that is written as a dataclass.
        return False
    return (
        isinstance(data, Mapping)
        or (is_tree(data) and not isinstance(data, Iterable) and not is_dataset(data))
        or frames.is_tabular(data)
        or arrays.is_sparse_matrix(data)
        or arrays.is_array_like(data)
    )
