"""Find a batch's size, its device or its first leaf."""

from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from torchferry._batch.ragged import Ragged
from torchferry._batch.rows import size_of_batch
from torchferry._convert.values import is_values
from torchferry.tree import _spec


def find_batch_size(batch: Any) -> int:
    """The number of rows, from the first leaf that has rows.

    A list holds one item a row. But a list of arrays or sequences that is the whole batch holds
    fields, as a DataLoader's `[x, y]` does.

    >>> find_batch_size({"scale": 2.0, "x": torch.ones(4, 3)})
    4
    >>> find_batch_size(([torch.ones(3, 5, 5), torch.ones(3, 8, 8)], [{}, {}]))
    2
    """
    _spec.split(batch, is_values, "batch")  # Refuses a cycle.
    rows = size_of_batch(batch)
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
