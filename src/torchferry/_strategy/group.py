"""The process group, and the small messages by which ranks agree."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as engine

from torchferry._convert.devices import default_device, is_accelerator, ranks_share_devices

T = TypeVar("T")

_host_groups: dict[Any, Any] = {}


def _is_running() -> bool:
    return engine.is_available() and engine.is_initialized()


def _was_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank() -> int:
    """This process's number, from 0."""
    if _is_running():
        return engine.get_rank()
    return int(os.environ["RANK"]) if _was_launched() else 0


def world_size() -> int:
    """How many processes there are: 1 when alone."""
    if _is_running():
        return engine.get_world_size()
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
    if not engine.is_available():
        raise RuntimeError(
            f"There are {world_size()} ranks, but this build of torch has no distributed support. "
            "Run the script without torchrun."
        )
    from torch.distributed.rendezvous import rendezvous

    device, backend = default_device(), "gloo"
    if is_accelerator(device):
        torch.accelerator.set_device_index(device)
        own = engine.Backend.default_device_backend_map.get(device.type, "gloo")
        if not ranks_share_devices() and own != "gloo" and engine.is_backend_available(own):
            backend = f"cpu:gloo,{device.type}:{own}"
    limit = timedelta(seconds=timeout) if timeout else engine.default_pg_timeout
    store, number, size = next(rendezvous("env://", timeout=limit))
    # The launcher's store outlives a restart, and still holds the addresses of the dead ranks.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    engine.init_process_group(
        backend,
        store=engine.PrefixStore(f"torchferry/{attempt}", store),  # type: ignore[attr-defined]
        rank=number,
        world_size=size,
        timeout=limit,
    )
    atexit.register(_leave)


def _leave() -> None:
    if _is_running():
        engine.destroy_process_group()


def _host_group() -> Any:
    """A group that carries CPU tensors, so that agreeing never waits for a GPU."""
    init()
    world = engine.group.WORLD
    if "gloo" in engine.get_backend():
        return world
    if world not in _host_groups:
        _host_groups[world] = engine.new_group(backend="gloo")
    return _host_groups[world]


def barrier() -> None:
    """Wait until every rank has come here."""
    if world_size() > 1:
        engine.barrier(_host_group())


def exchange(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    engine.all_gather_object(values, value, group=_host_group())
    return values


def collect(value: T) -> list[T]:
    """On rank 0, every rank's value. Elsewhere, nothing."""
    if world_size() == 1:
        return [value]
    values: list[Any] | None = [None] * world_size() if is_main() else None
    engine.gather_object(value, values, dst=0, group=_host_group())
    return values or []


def from_main(fn: Callable[[], T]) -> T:
    """Run `fn` on rank 0 alone. Every rank gets its result, or raises its error."""
    if world_size() == 1:
        return fn()
    group = _host_group()
    message: list[Any] = [None, None]
    failure = None
    if is_main():
        try:
            message[0] = fn()
        except Exception as error:
            failure = error
            kind = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
            message[1] = (RuntimeError if issubclass(kind, UnicodeError) else kind, str(error))
    engine.broadcast_object_list(message, src=0, group=group)
    if message[1] is not None:
        kind, text = message[1]
        raise failure or kind(f"On rank 0: {text}")
    result: T = message[0]
    return result


def common_seed() -> int:
    """Rank 0's draw. Every rank draws, so that generators that were alike stay alike."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    return from_main(lambda: seed)


def combine(numbers: list[float], *, largest: bool = False) -> list[float]:
    """The sum, or the largest, of each number over the ranks."""
    values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    operation = engine.ReduceOp.MAX if largest else engine.ReduceOp.SUM
    engine.all_reduce(values, operation, group=_host_group())
    return values.tolist()
