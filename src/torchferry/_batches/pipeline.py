"""Batches that arrive on the device before they are asked for."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchferry._base.options import whole_number
from torchferry._batches.cuda import link_to, overlaps
from torchferry._batches.overlap import ahead
from torchferry._batches.placing import Placer, copied
from torchferry._batches.sources import check_loader, is_fresh, sliced
from torchferry._transfer.devices import Device, as_device


def placed(
    batches: Iterable[Any], place: Callable[..., Any], device: torch.device | None, depth: int = 2
) -> Iterator[tuple[Any, Any]]:
    """Yield each batch with `place(batch)`. On CUDA, the next `depth` are under way meanwhile."""
    link = link_to(device) if depth else None
    if link is None:
        for batch in batches:
            yield batch, place(batch)
    else:
        for batch, upload in ahead(batches, lambda batch: link.upload(place, batch), depth):
            yield batch, upload.result()()


class Prefetcher:
    """What `prefetch` returns. It can be opened as often as its loader can."""

    def __init__(self, loader: Iterable[Any], device: torch.device | None, depth: int) -> None:
        self.loader, self._device, self._depth = loader, device, depth

    def __iter__(self) -> Iterator[Any]:
        place = Placer(self._device, for_model=False)
        batches = sliced(self.loader)
        if overlaps(self._device) and not is_fresh(self.loader):
            batches = map(copied, batches)  # Reading ahead may overwrite a buffer that it reuses.
        pairs = placed(batches, place, self._device, self._depth)
        return (moved for _, moved in pairs)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]


def prefetch(loader: Iterable[Any], device: Device = "auto", *, depth: int = 2) -> Prefetcher:
    """The loader's batches, converted and moved. On CUDA the next `depth` copies overlap the step.

    >>> [batch.device.type for batch in prefetch([torch.ones(2)], "meta")]
    ['meta']
    """
    check_loader(loader)
    return Prefetcher(loader, as_device(device), whole_number("depth", depth))
