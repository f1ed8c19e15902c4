"""`cycle` and `prefetch`, the loaders that wrap another."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch

from torchferry._base.options import check_integer
from torchferry._base.pickling import public_call
from torchferry._batch.placing import Placer
from torchferry._convert.devices import Device, as_device
from torchferry._data.iterable import IterableSource
from torchferry._data.open import is_local, open_loader, open_stream, shard_of
from torchferry._data.pipeline import InputPipeline
from torchferry._data.resume import ResumableIterator
from torchferry._data.source import OwnLoader, StreamSource

T = TypeVar("T")


class Cycle(OwnLoader, Generic[T]):
    """What `cycle` returns."""

    def __init__(self, loader: Iterable[T]) -> None:
        if isinstance(loader, Iterator) or not hasattr(loader, "__iter__"):
            raise TypeError(
                f"cycle needs a loader that it can open again, not a {type(loader).__name__}. "
                "Pass the DataLoader, Batches or list itself."
            )
        self._loader = loader
        self._place = ResumableIterator(open_stream(loader), shard_of(loader))

    def __iter__(self) -> "Cycle[T]":
        return self

    def __next__(self) -> T:
        place = self._place
        while (chunk := next(place.chunks(), None)) is None:
            if not place.position:
                raise ValueError("cycle was given a loader with no batches. Check drop_last.")
            place.end_epoch()
        batch: T = chunk.read()
        place.position += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        return self._place.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._place.load_state_dict(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return *public_call("cycle", self._loader), self.state_dict()

    __setstate__ = load_state_dict

    def _as_source(self) -> StreamSource:
        return _CycleSource(self, is_endless=True, is_local=is_local(self._loader), resumes="state")


class _CycleSource(IterableSource):
    loader: Cycle[Any]

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Any, /) -> None:
        self.loader.load_state_dict(state)


def cycle(loader: Iterable[T]) -> Cycle[T]:
    """An endless iterator that reopens `loader` for each epoch and caches nothing.

    It has a `state_dict`, so among a `Recipe`'s parts it resumes exactly.

    >>> numbers = cycle([1, 2])
    >>> [next(numbers) for _ in range(5)]
    [1, 2, 1, 2, 1]
    """
    return Cycle(loader)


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
