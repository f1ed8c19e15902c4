"""Batches that arrive on the device before they are asked for."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchferry._base.options import whole_number
from torchferry._batch.placing import Placer, copied
from torchferry._convert.devices import Device, as_device, copies_async
from torchferry._data.batches import Batches
from torchferry._data.open import check_loader, is_fresh, sliced
from torchferry._data.ordered_map import ahead
from torchferry._data.streams import copy_streams, current_stream, on_stream


def placed(
    batches: Iterable[Any], place: Callable[..., Any], device: torch.device | None, depth: int = 2
) -> Iterator[tuple[Any, Any]]:
    """Yield each batch with `place(batch)`, while the next `depth` are being uploaded.

    Where copies are asynchronous, nobody may write to a batch once it has been read.
    """
    streams = copy_streams(device)
    if streams is None:
        for batch in batches:
            yield batch, place(batch)
    elif not depth:
        for batch in batches:
            yield batch, streams.upload(place, batch)()
    else:

        def upload(task: tuple[Any, torch.Stream | None]) -> Callable[[], Any]:
            batch, stream = task
            with on_stream(stream):
                return streams.upload(place, batch)

        tasks = ((batch, current_stream(device)) for batch in batches)
        for (batch, _), started in ahead(tasks, upload, depth):
            yield batch, started.result()()


class Prefetcher:
    """What `prefetch` returns. It can be opened as often as its loader can."""

    def __init__(self, loader: Iterable[Any], device: torch.device | None, depth: int) -> None:
        self.loader, self._device, self._depth = loader, device, depth

    def __iter__(self) -> Iterator[Any]:
        pin = copies_async(self._device)
        batches = sliced(self.loader, pin)
        if type(batches) is Batches:
            batches = batches._ferry_iter(0, pin)
        elif pin and not is_fresh(self.loader):  # It may write its next batch into the same memory.
            batches = (copied(batch, pin) for batch in batches)
        pairs = placed(batches, Placer(self._device, for_model=False), self._device, self._depth)
        return (moved for _, moved in pairs)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]


def prefetch(loader: Iterable[Any], device: Device = "auto", *, depth: int = 2) -> Prefetcher:
    """The loader's batches, converted and moved. On a GPU the next `depth` copies overlap the step.

    >>> [batch.device.type for batch in prefetch([torch.ones(2)], "meta")]
    ['meta']
    """
    check_loader(loader)
    return Prefetcher(loader, as_device(device), whole_number("depth", depth))
