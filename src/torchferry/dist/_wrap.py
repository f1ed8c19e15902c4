"""Put a module under DDP, for a training step of the user's own."""

from typing import Any

from torch import nn

from torchferry._convert.devices import Device, as_device
from torchferry._convert.move import move_module
from torchferry._strategy.ddp import wrappers_in
from torchferry._strategy.group import init, world_size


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
    return nn.parallel.DistributedDataParallel(model, **options)
