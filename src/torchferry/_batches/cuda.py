"""Copies to and from a CUDA device, on side streams. `overlap` decides when they happen."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry._batches.placing import Send
from torchferry._batches.rows import own_copy
from torchferry._transfer.move import map_inside, move_and_cast
from torchferry._transfer.values import is_values
from torchferry.tree._walk import apply


class _Sent(NamedTuple):
    """A tensor on its way, and the dtype that it takes on arrival.

    Until then `stand_in` holds its place, since a container may look at the tensors put into it.
    """

    stand_in: Tensor
    tensor: Tensor
    dtype: torch.dtype


class CudaLink:
    """Each copy gets a fresh pinned buffer, which torch's allocator reuses only once it is free."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def upload(self, place: Callable[[Any, Send], Any], batch: Any) -> Callable[[], Any]:
        """Start to send a batch, from any thread. The consumer calls the result to receive it."""
        under_way: dict[int, _Sent] = {}

        def send(tensor: Tensor, device: torch.device | None, dtype: torch.dtype) -> Tensor:
            sent = self._send(tensor, dtype)
            under_way[id(sent.stand_in)] = sent
            return sent.stand_in

        def swap(leaf: Any) -> Any:
            return self._receive(under_way[id(leaf)]) if id(leaf) in under_way else leaf

        with torch.cuda.device(self._device):
            waiting = place(batch, send)
            arrived = self._up.record_event()

        def receive() -> Any:
            torch.cuda.current_stream(self._device).wait_event(arrived)
            return apply(swap, waiting, is_values)

        return receive

    def _send(self, tensor: Tensor, dtype: torch.dtype) -> _Sent:
        is_ordinary = type(tensor) is Tensor and tensor.layout is torch.strided
        if not is_ordinary or not tensor.is_cpu or tensor.requires_grad or tensor.is_quantized:
            return _Sent(tensor.detach(), tensor, dtype)  # It is moved on arrival.
        wire = dtype if dtype.itemsize <= tensor.dtype.itemsize else tensor.dtype
        # Even a pinned source is copied, because its owner may overwrite it while it travels.
        pinned = torch.empty_like(tensor, dtype=wire, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(self._up):
            return _Sent(pinned, pinned.to(self._device, non_blocking=True), dtype)

    def _receive(self, sent: _Sent) -> Tensor:
        if sent.tensor.device != sent.stand_in.device:
            # Or the side stream could be handed this memory again while the model still reads it.
            sent.tensor.record_stream(torch.cuda.current_stream(self._device))
        return move_and_cast(sent.tensor, self._device, sent.dtype)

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
        if snapshot.device != self._device:
            return snapshot.cpu()
        pinned = torch.empty_like(snapshot, device="cpu", pin_memory=True)
        self._down.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._down):
            pinned.copy_(snapshot, non_blocking=True)
        snapshot.record_stream(self._down)
        return pinned


def overlaps(device: torch.device | None) -> bool:
    """Whether copies can overlap compute on this device."""
    return device is not None and device.type == "cuda"


def link_to(device: torch.device | None) -> CudaLink | None:
    return CudaLink(device) if device is not None and overlaps(device) else None
