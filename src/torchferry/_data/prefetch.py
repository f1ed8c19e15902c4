"""`prefetch`: batches that arrive on the device before they are asked for."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchferry._base.options import check_integer
from torchferry._base.pickling import public_call
from torchferry._batch.placing import Placer
from torchferry._convert.devices import Device, as_device
from torchferry._data.iterable import IterableSource
from torchferry._data.open import is_local, open_loader, shard_of
from torchferry._data.pipeline import InputPipeline
from torchferry._data.source import OwnLoader, StreamSource


class Prefetcher(OwnLoader):
    """What `prefetch` returns. It can be opened as often as its loader can."""

    def __init__(self, loader: Iterable[Any], device: torch.device | None, depth: int) -> None:
        self.loader = loader
        self._device = device
        self._depth = depth

    def __iter__(self) -> Iterator[Any]:
        source = open_loader(self.loader)
        place = Placer(self._device, for_model=False)
        pipeline = InputPipeline(None, place, self._device, for_model=False)
        chunks = source.chunks(shard_of(self.loader))
        return (loaded.inputs for loaded in pipeline.stream(chunks, source.traits, self._depth))

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return public_call("prefetch", self.loader, self._device, depth=self._depth)

    def _as_source(self) -> StreamSource:
        return IterableSource(self, is_local=is_local(self.loader))


def prefetch(loader: Iterable[Any], device: Device = "auto", *, depth: int = 2) -> Prefetcher:
    """The loader's batches, converted and moved. On a GPU the next `depth` copies overlap the step.

    >>> [batch.device.type for batch in prefetch([torch.ones(2)], "meta")]
    ['meta']
    """
    open_loader(loader)
    return Prefetcher(loader, as_device(device), check_integer("depth", depth))
