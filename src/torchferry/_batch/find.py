"""Questions about a batch, answered from the first leaf that can."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchferry._batch.chunks import Chunks
from torchferry._batch.ragged import Ragged
from torchferry._convert import frames
from torchferry._convert.arrays import is_array_like
from torchferry._convert.values import is_records, is_values
from torchferry._data.columns import is_column
from torchferry.tree import _spec


def rows_of(leaf: Any) -> int | None:
    """The number of rows in one leaf, if it has rows."""
    if isinstance(leaf, Tensor):
        return leaf.size(0) if leaf.ndim else None
    if type(leaf) in (list, tuple, range) or isinstance(leaf, Ragged | Chunks):
        return len(leaf)
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0])
    if frames.is_tabular(leaf):
        return len(leaf)
    if is_array_like(leaf):
        return int(leaf.shape[0]) if leaf.shape else None
    graphs = getattr(leaf, "num_graphs", None)
    return graphs if isinstance(graphs, int) else None


def holds_rows(part: Any) -> bool:
    """Inside a batch, a list has one item for each row."""
    return type(part) is list or is_values(part)


def count_rows(batch: Any) -> int | None:
    """The rows of a batch in which any list that stood for a tuple has been made one."""
    first = batch[0] if type(batch) is tuple and batch else batch
    if type(first) is Tensor and first.ndim:
        return first.shape[0]
    for leaf in _spec.split(batch, holds_rows, "batch")[0]:
        if (rows := rows_of(leaf)) is not None:
            return rows
    return None


def lists_as_fields(batch: Any) -> Any:
    """Read a list that is a whole batch as its fields, unless it plainly holds rows."""
    if type(batch) is not list or is_column(batch) or is_records(batch):
        return batch
    if all(isinstance(item, Tensor | np.ndarray) and item.ndim for item in batch):
        shapes = {tuple(item.shape) for item in batch}
        leading = {shape[0] for shape in shapes}
        alike = len({(item.ndim, item.dtype) for item in batch}) == 1
        are_images = alike and batch[0].ndim == 3 and leading <= {1, 3} and len(shapes) > 1
        if len(leading) > 1 or are_images:
            return batch
    return tuple(map(lists_as_fields, batch))


def find_batch_size(batch: Any) -> int:
    """The number of rows, from the first leaf that has rows.

    A list inside the batch holds one item a row, and counts by its length. A list that is the
    whole batch is read as a DataLoader's `[x, y]`, unless its items are mappings, differ in their
    first axis, or are images of different sizes.

    >>> find_batch_size({"scale": 2.0, "x": torch.ones(4, 3)})
    4
    >>> find_batch_size(([torch.ones(3, 5, 5), torch.ones(3, 8, 8)], [{}, {}]))
    2
    """
    _spec.split(batch, is_values, "batch")  # Refuses a cycle.
    rows = count_rows(lists_as_fields(batch))
    if rows is None:
        raise ValueError(
            f"batch is a {type(batch).__name__} with no rows. "
            "It needs an array or tensor with at least one axis, or a list."
        )
    return rows


def find_device(data: Any) -> torch.device:
    """The device of the first tensor or module.

    >>> find_device({"id": "a", "x": torch.ones(1, device="meta")})
    device(type='meta')
    """
    for leaf in _spec.split(data, is_values)[0]:
        if isinstance(leaf, torch.nn.Module):
            leaf = next(leaf.parameters(), next(leaf.buffers(), None))
        elif isinstance(leaf, PackedSequence | Ragged):
            leaf = leaf.values if isinstance(leaf, Ragged) else leaf.data
        device = getattr(leaf, "device", None)
        if isinstance(device, torch.device):
            return device
    raise ValueError("data holds no tensor, so it has no device. Convert it with to_tensor first.")


def first_leaf(data: Any) -> Any:
    """The first leaf, depth first. A list of numbers or of strings is one leaf.

    >>> first_leaf({"a": ((), [1, 2]), "b": 3})
    [1, 2]
    """
    leaves = _spec.split(data, is_values)[0]
    if not leaves:
        raise ValueError(f"data is a {type(data).__name__} with no leaves.")
    return leaves[0]
