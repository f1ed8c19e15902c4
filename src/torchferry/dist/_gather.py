"""Join nested data from every rank."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchferry._batch.find import find_device
from torchferry._batch.collate import concat, is_rows
from torchferry._convert.arrays import dense, plain
from torchferry._convert.move import detach, to_device
from torchferry._convert.values import NUMBERS
from torchferry._strategy.group import exchange, world_size
from torchferry.tree import _spec
from torchferry.tree._walk import apply


class _Bytes(NamedTuple):
    """A tensor for the wire. Pickle cannot carry every dtype, and sends all of a view's storage."""

    raw: Any
    dtype: torch.dtype
    shape: tuple[int, ...]


def _pack(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor) or plain(leaf) is not leaf:
        return leaf.clone() if isinstance(leaf, Tensor) else leaf
    flat = dense(leaf).resolve_conj().resolve_neg().reshape(-1)
    raw = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return _Bytes(raw, leaf.dtype, tuple(leaf.shape))


def _unpack(leaf: Any) -> Any:
    if not isinstance(leaf, _Bytes):
        return leaf
    tensor = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = leaf.raw
    return tensor


def exchange_trees(data: Any) -> list[Any]:
    """Every rank's nested data, on the CPU and in rank order."""
    packed = apply(_pack, detach(data, cpu=True))
    return [apply(_unpack, tree, lambda part: type(part) is _Bytes) for tree in exchange(packed)]


def gather(data: Any, *, dim: int = 0) -> Any:
    """Give every rank the data of all, joined leaf by leaf along `dim` in rank order.

    Shards may be uneven or empty, and a rank with nothing may pass `None`. Lone numbers and 0-d
    values are averaged. The result is detached, and on the device that `data` was on.

    >>> gather({"x": torch.arange(2)})
    {'x': tensor([0, 1])}
    """
    if world_size() == 1:
        return detach(data)
    everyone = exchange_trees(data)
    shards = {rank: tree for rank, tree in enumerate(everyone) if not _is_nothing(tree)}
    if not shards:
        return data
    first = min(shards)
    _, spec = _spec.split(shards[first], is_rows)
    columns = [
        _spec.align(spec, tree, is_rows, names=(f"rank {first}'s data", f"rank {rank}'s data"))
        for rank, tree in shards.items()
    ]
    joined = []
    for path, parts in zip(_spec.paths(spec), zip(*columns, strict=True), strict=True):
        try:
            joined.append(_join(parts, dim))
        except (TypeError, ValueError) as error:
            complaint = str(error).removeprefix("batches[...] ").replace("batches", "ranks")
            raise type(error)(f"Across the ranks, data{path} {complaint}") from None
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
