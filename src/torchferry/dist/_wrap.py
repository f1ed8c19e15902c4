"""Data-parallel modules."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchferry._base.torch_private import sending_no_buffers, shared_buffers
from torchferry._convert.devices import Device, as_device
from torchferry._convert.move import move_module
from torchferry._strategy.group import init, world_size


def wrappers_in(modules: Iterable[nn.Module]) -> list[DistributedDataParallel]:
    """The DDP modules among these, also under `torch.compile`."""
    inner = (module for root in modules for module in root.modules())
    return [module for module in inner if isinstance(module, DistributedDataParallel)]


def wrap(model: nn.Module, *, device: Device = "auto", **options: Any) -> nn.Module:
    """Move the model to this rank's device, and wrap it in DDP. Alone, only move it.

    A model that is wrapped already, or has nothing to train, is not wrapped. `options` go to DDP.
    `find_unused_parameters` is on by default: it lets a step leave weights out, and it keeps the
    order of summation fixed, which a bit-identical resume on three or more ranks needs.

    >>> layer = nn.Linear(1, 1)
    >>> wrap(layer, device="cpu") is layer
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"wrap takes a module, not a {type(model).__name__}.")
    if wrappers_in([model]):
        return model
    move_module(model, as_device(device))
    if world_size() == 1 or not any(weight.requires_grad for weight in model.parameters()):
        return model
    init()
    options.setdefault("find_unused_parameters", not options.get("static_graph"))
    return DistributedDataParallel(model, **options)


@contextmanager
def apart(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Let ranks run wrapped modules unequally often. First all get rank 0's buffers."""
    wrappers = wrappers_in(modules)
    share_buffers(wrappers)
    # DDP would send its buffers in the next forward pass, which not every rank may make.
    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(sending_no_buffers(wrapper))
        yield


def share_buffers(wrappers: Iterable[DistributedDataParallel]) -> None:
    """Give all ranks rank 0's running statistics, as DDP does before each forward pass."""
    for wrapper in wrappers:
        for buffer in shared_buffers(wrapper):
            torch.distributed.broadcast(buffer, group=wrapper.process_group, group_src=0)
