"""`InputPipeline` reads a batch, prepares it and puts it on the device. `prefetch` offers it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from torchferry._base.options import check_integer
from torchferry._base.pickling import public_call
from torchferry._batch.fields import Prepare
from torchferry._batch.placing import Place, Placer, copied
from torchferry._batch.rows import as_fields
from torchferry._convert.devices import Device, as_device
from torchferry._convert.move import move_and_cast
from torchferry._data.iterable import IterableSource
from torchferry._data.open import is_local, open_loader, shard_of
from torchferry._data.ordered_map import lookahead, ordered_map
from torchferry._data.source import BatchRef, Chunk, OwnLoader, StreamSource, Traits
from torchferry._data.streams import Context, copy_streams, thread_context

_OnHost = tuple[Chunk, Any, Any]


class Loaded(NamedTuple):
    """A chunk's batch at each stage: as read, as prepared, and on the device."""

    chunk: Chunk
    raw: Any
    prepared: Any
    inputs: Any


class InputPipeline:
    """The one way from a source to the device, for `predict`, `fit`, `evaluate` and `prefetch`.

    Uploads are asynchronous, so whatever somebody else might overwrite is first copied, once,
    into pinned memory. `for_model` also keeps a model from writing into the user's data, and makes
    tuples of a loader's lists.
    """

    def __init__(
        self,
        prepare: Prepare | None,
        place: Place,
        device: torch.device | None,
        *,
        for_model: bool = True,
    ) -> None:
        self.prepare = prepare
        self.place = place
        self.device = device
        self.for_model = for_model
        self.streams = copy_streams(device)
        self._pins = self.streams is not None

    def read(self, ref: BatchRef) -> Any:
        """Read a batch's rows on the host."""
        is_final = self.prepare is None or ref.source.is_prepared
        return ref.source.take(ref.rows, self._pins and is_final)

    def start(self, ref: BatchRef, batch: Any) -> Callable[[], Any]:
        """Prepare what `read` returned, start to upload it, and return what receives it."""
        return self._upload(self._prepared(ref, batch))

    def load(self, ref: BatchRef) -> Any:
        """Read a batch, prepare it, and put it on the device."""
        return self.start(ref, self.read(ref))()

    def stages(self, ref: BatchRef) -> Loaded:
        """Like `load`, but also return the batch as read and as prepared."""
        raw = self.read(ref)
        prepared = self._prepared(ref, raw)
        return Loaded(Chunk(ref.source, ref.rows), raw, prepared, self._upload(prepared)())

    def prepared(self, ref: BatchRef) -> Any:
        """Read a batch and prepare it, on the host."""
        return self._prepared(ref, self.read(ref))

    def _prepared(self, ref: BatchRef, batch: Any) -> Any:
        if self.prepare is None or ref.source.is_prepared:
            return batch
        return self._pinned(self.prepare(batch))

    def stream(self, chunks: Iterable[Chunk], traits: Traits, depth: int) -> Iterator[Loaded]:
        """Load each chunk. On an accelerator, the next `depth` are uploaded meanwhile."""
        hosts = (self._on_host(chunk, traits) for chunk in chunks)
        uploads: Iterator[tuple[_OnHost, Callable[[], Any]]]
        uploads = ((host, self._upload(host[2])) for host in hosts)
        if self._pins and depth:
            # A thread pays only where it takes over the copy into pinned memory. Other batches are
            # pinned as they are read, since they are ours, or since their memory may be reused.
            needs_pinning = traits.is_fresh and not traits.reads_lazily
            uploads = (
                self._upload_ahead(hosts, depth) if needs_pinning else lookahead(uploads, depth)
            )
        return (Loaded(*host, receive()) for host, receive in uploads)

    def _on_host(self, chunk: Chunk, traits: Traits) -> _OnHost:
        raw = batch = chunk.read(self._pins and self.prepare is None)
        is_own = traits.is_fresh
        if self.for_model:
            if not is_own and (self.prepare is not None or not self._pins):
                batch = copied(batch)
            if chunk.rows is None or traits.is_collated:
                batch = as_fields(batch, collated=traits.is_collated)
        if self.prepare is not None:
            batch = self.prepare(batch)
            is_own = False
        return chunk, raw, batch if is_own else self._pinned(batch)

    def _pinned(self, batch: Any) -> Any:
        """Copy a batch into pinned memory, since a loader or `prepare` may reuse its buffers."""
        return copied(batch, pin=True) if self._pins else batch

    def _upload(self, batch: Any) -> Callable[[], Any]:
        """Start to send a batch to the device, and return the function that receives it."""
        if self.streams is not None:
            return self.streams.upload(self.place, batch)
        inputs = self.place(batch, move_and_cast)
        return lambda: inputs

    def _upload_ahead(
        self, hosts: Iterator[_OnHost], depth: int
    ) -> Iterator[tuple[_OnHost, Callable[[], Any]]]:
        """Pin and upload the next `depth` batches on a thread."""

        def upload(item: tuple[_OnHost, Context]) -> tuple[_OnHost, Callable[[], Any]]:
            host, context = item
            with context():
                return host, self._upload(host[2])

        items = ((host, thread_context(self.device)) for host in hosts)
        return ordered_map(upload, items, ThreadPoolExecutor(1, "torchferry-upload"), depth)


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
