"""The process group."""

import atexit
import os
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from torchferry._convert.devices import default_device, is_accelerator, ranks_share_devices

RENDEZVOUS = "TORCHFERRY_RENDEZVOUS"  # The command sets it for the ranks that it starts.
_PATIENCE = timedelta(days=365)
# A group that outlived `destroy_process_group` would keep threads, which may abort Python's exit.
_host_groups: WeakValueDictionary[Any, Any] = WeakValueDictionary()


def _is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def _was_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank() -> int:
    """Return this process's number, from 0."""
    if _is_running():
        return dist.get_rank()
    return int(os.environ["RANK"]) if _was_launched() else 0


def world_size() -> int:
    """Return the number of processes: 1 when alone."""
    if _is_running():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if _was_launched() else 1


def is_main() -> bool:
    """Whether this is rank 0, which logs and writes checkpoints."""
    return rank() == 0


def init(*, timeout: float | None = None) -> None:
    """Join the processes that `torchrun` started, or adopt a group that exists. Alone, do nothing.

    Whatever needs the group calls this, so call it yourself only to set `timeout`: the seconds
    that a rank waits for the others. It uses gloo, and for tensors on an accelerator that device's
    own back end, such as NCCL, if each rank has a device to itself.
    """
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if _is_running() or world_size() == 1:
        return
    if not dist.is_available():
        raise RuntimeError(
            f"There are {world_size()} ranks, but this build of torch has no distributed support. "
            "Run the script without torchrun."
        )
    from torch.distributed.rendezvous import rendezvous

    device = default_device()
    backend = "gloo"
    if is_accelerator(device):
        torch.accelerator.set_device_index(device)
        own = dist.Backend.default_device_backend_map.get(device.type, "gloo")
        if not ranks_share_devices() and own != "gloo" and dist.is_backend_available(own):
            backend = f"cpu:gloo,{device.type}:{own}"
    limit = timedelta(seconds=timeout) if timeout else dist.default_pg_timeout
    address = os.environ.get(RENDEZVOUS, "env://")
    store, number, size = next(rendezvous(address, rank(), world_size(), timeout=limit))
    # The launcher's store outlives a restart, and still holds the addresses of the dead ranks.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    dist.init_process_group(
        backend,
        store=dist.PrefixStore(f"torchferry/{attempt}", store),  # type: ignore[attr-defined]
        rank=number,
        world_size=size,
        timeout=limit,
    )
    atexit.register(_leave)


def _leave() -> None:
    if _is_running():
        dist.destroy_process_group()


def host_group(is_patient: bool = False) -> Any:
    """Return a group that carries CPU tensors, so that agreeing never waits for a GPU.

    A patient one has no timeout to speak of. It still raises at once if a rank has died.
    """
    init()
    world = dist.group.WORLD
    if "gloo" in dist.get_backend() and not is_patient:
        return world
    if (world, is_patient) not in _host_groups:
        timeout = _PATIENCE if is_patient else None
        _host_groups[world, is_patient] = dist.new_group(backend="gloo", timeout=timeout)
    return _host_groups[world, is_patient]


def barrier() -> None:
    """Wait until every rank has come here."""
    if world_size() > 1:
        dist.barrier(host_group())
