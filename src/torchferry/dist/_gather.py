"""Join nested data from every rank."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._batch.collate import concat
from torchferry._batch.find import find_device
from torchferry._batch.rows import is_joined_list
from torchferry._convert.move import detach, to_device
from torchferry._convert.values import NUMBERS
from torchferry._strategy import choose_strategy
from torchferry.tree import _spec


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
    everyone = strategy.all_gather(data)
    shards = {rank: tree for rank, tree in enumerate(everyone) if not _is_nothing(tree)}
    if not shards:
        return data
    first = min(shards)
    _, spec = _spec.split(shards[first], is_joined_list)
    columns = [
        _spec.align(
            spec, tree, is_joined_list, names=(f"rank {first}'s data", f"rank {rank}'s data")
        )
        for rank, tree in shards.items()
    ]
    joined = []
    for path, parts in zip(_spec.paths(spec), zip(*columns, strict=True), strict=True):
        try:
            joined.append(_join(parts, dim))
        except (TypeError, ValueError) as error:
            message = str(error).removeprefix("batches[...] ").replace("batches", "ranks")
            raise type(error)(f"Across the ranks, data{path} {message}") from None
    try:
        device = find_device(data)
    except ValueError:
        device = None
    return to_device(_spec.build(spec, joined), device)


def _is_nothing(tree: Any) -> bool:
    return tree is None or (type(tree) in (list, tuple, dict) and not tree)


def _join(parts: tuple[Any, ...], dim: int) -> Any:
    if all(isinstance(part, Tensor) and not part.ndim for part in parts):
        values = torch.stack(parts)
        if values.is_complex():
            return values.mean()
        return (
            values.double().mean().to(values.dtype if values.is_floating_point() else torch.float64)
        )
    if all(isinstance(part, (*NUMBERS, np.ndarray)) and not np.ndim(part) for part in parts):
        mean = np.mean(parts)
        return mean if isinstance(parts[0], np.generic | np.ndarray) else mean.item()
    # A rank with no rows cannot know the other axes, or the dtype.
    filled = [part for part in parts if tuple(getattr(part, "shape", ())) != (0,)]
    return concat(filled or parts, dim=dim)
