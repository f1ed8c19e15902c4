"""Asynchronous copies to and from an accelerator, on side streams."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry._batch.index import is_pinnable, own_copy
from torchferry._batch.placing import Place
from torchferry._convert.devices import copies_async, is_accelerator, supported
from torchferry._convert.move import map_inside, move_and_cast
from torchferry._convert.values import is_values
from torchferry.tree._walk import apply

Context = Callable[[], AbstractContextManager[None]]


class _Upload(NamedTuple):
    """A copy under way, and the dtype that the tensor takes on arrival."""

    pinned: Tensor
    tensor: Tensor
    dtype: torch.dtype


class CopyStreams:
    """A device's upload stream and download stream. Any thread may use them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._up = torch.Stream(device)
        self._down = torch.Stream(device)

    def upload(self, place: Place, batch: Any) -> Callable[[], Any]:
        """Start to send a batch. The consumer calls the result to receive it.

        Pinned tensors are sent as they are, so nobody may write to the batch afterwards.
        """
        # A container may compute with the tensors put into it, so until they have arrived it
        # holds the pinned ones, by which they are found again.
        uploads: list[_Upload] = []

        def send(tensor: Tensor, device: torch.device | None, dtype: torch.dtype) -> Tensor:
            if not is_pinnable(tensor):
                return move_and_cast(tensor, device, dtype)
            pinned = _pinned(tensor, dtype, self.device)
            with on_stream(self._up):
                uploads.append(_Upload(pinned, pinned.to(self.device, non_blocking=True), dtype))
            return pinned

        with torch.accelerator.device_index(self.device.index):
            staged = place(batch, send)
            if not uploads:
                return lambda: staged
            arrived = self._up.record_event()

        def receive() -> Any:
            stream = torch.accelerator.current_stream(self.device)
            stream.wait_event(arrived)
            for upload in uploads:
                # Or the side stream could be handed this memory while the model still reads it.
                upload.tensor.record_stream(stream)
            received = {id(pinned): tensor.to(dtype) for pinned, tensor, dtype in uploads}
            return apply(lambda leaf: received.get(id(leaf), leaf), staged, is_values)

        return receive

    def download(self, results: Any) -> Callable[[], Any]:
        """Start to fetch results. Calling the result waits for them, and gives pinned tensors."""
        fetched = apply(self._fetch, results, is_values)
        arrived = self._down.record_event()

        def receive() -> Any:
            arrived.synchronize()
            return fetched

        return receive

    def _fetch(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return map_inside(own_copy(leaf), self._fetch)
        # The model may overwrite its output in the next call, before the copy has ended.
        snapshot = leaf.detach().clone(memory_format=torch.contiguous_format)
        if snapshot.device != self.device:
            return snapshot.cpu()
        pinned = torch.empty_like(snapshot, device="cpu", pin_memory=True)
        self._down.wait_stream(torch.accelerator.current_stream(self.device))
        with on_stream(self._down):
            pinned.copy_(snapshot, non_blocking=True)
        snapshot.record_stream(self._down)
        return pinned


def _pinned(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a new tensor object in pinned memory. If that takes a copy, narrow the dtype too."""
    if tensor.is_pinned() and supported(tensor.dtype, device) == tensor.dtype:
        return tensor.detach()
    narrower = dtype if dtype.itemsize <= tensor.dtype.itemsize else tensor.dtype
    return torch.empty_like(tensor, dtype=narrower, pin_memory=True).copy_(tensor)


def copy_streams(device: torch.device | None) -> CopyStreams | None:
    """The device's side streams, or `None` if its copies have to block."""
    return _streams_of(device) if device is not None and copies_async(device) else None


# A device has one pair for good, because the allocator caches memory for each stream apart.
_streams_of = functools.cache(CopyStreams)


def thread_context(device: torch.device | None) -> Context:
    """Capture this thread's stream and modes, for a worker thread to enter."""
    stream = torch.accelerator.current_stream(device) if copies_async(device) else None
    kinds = {"cpu", device.type} if device is not None and is_accelerator(device) else {"cpu"}
    casts = [
        (kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind)
    ]

    is_inference = torch.is_inference_mode_enabled()

    @contextmanager
    def context() -> Iterator[None]:
        with ExitStack() as stack:
            if stream is not None:
                # For good: going back to device 0 afterwards would start that device.
                torch.accelerator.set_device_index(stream.device_index)
                stack.enter_context(on_stream(stream))
            if is_inference:
                stack.enter_context(torch.inference_mode())
            for kind, dtype in casts:
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return context


def on_stream(stream: torch.Stream) -> torch.Stream:
    """Return a copy of a stream to enter, since `with stream:` serves one thread at a time."""
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)
