"""The processes of a job, one or many: their group, and `Strategy`, the collectives over it."""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from torchferry._convert.arrays import dense, plain
from torchferry._convert.devices import default_device, is_accelerator, ranks_share_devices
from torchferry._convert.move import detach
from torchferry.tree._walk import apply

T = TypeVar("T")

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


@dataclass(frozen=True)
class Strategy:
    """The processes of one job. All must call each method, in the same order.

    Every message goes through gloo, so that none waits for a GPU.
    """

    rank: int = 0
    world_size: int = 1
    is_patient: bool = False  # Whether a rank waits for the others however long they work.

    def _host_group(self) -> Any:
        """Return a group that carries CPU tensors. Even a patient one raises if a rank has died."""
        init()
        world = dist.group.WORLD
        if "gloo" in dist.get_backend() and not self.is_patient:
            return world
        key = world, self.is_patient
        if key not in _host_groups:
            timeout = _PATIENCE if self.is_patient else None
            _host_groups[key] = dist.new_group(backend="gloo", timeout=timeout)
        return _host_groups[key]

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        if self.world_size > 1:
            dist.barrier(self._host_group())

    def on_rank_zero(self, fn: Callable[..., T], *args: Any) -> T:
        """Call `fn(*args)` on rank 0 alone. Every rank gets its result, or raises its error."""
        if self.world_size == 1:
            return fn(*args)
        host_group = self._host_group()
        message: list[Any] = [None, None]
        failure = None
        if self.rank == 0:
            try:
                message[0] = fn(*args)
            except Exception as error:
                failure = error
                kind = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
                message[1] = (RuntimeError if issubclass(kind, UnicodeError) else kind, str(error))
        dist.broadcast_object_list(message, src=0, group=host_group)
        if message[1] is not None:
            kind, text = message[1]
            raise failure or kind(f"On rank 0: {text}")
        result: T = message[0]
        return result

    def all_reduce(self, numbers: Sequence[float], *, largest: bool = False) -> list[float]:
        """Return the sum, or the largest, of each number over the ranks."""
        if self.world_size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        operation = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        dist.all_reduce(values, operation, group=self._host_group())
        return values.tolist()

    def gather_object(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list elsewhere."""
        if self.world_size == 1:
            return [value]
        values = [value] * self.world_size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self._host_group())
        return values or []

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._host_group())
        return values

    def all_gather(self, data: Any) -> list[Any]:
        """Return every rank's nested tensors. Those that have travelled are on the CPU."""
        if self.world_size == 1:
            return [data]
        packed = self.all_gather_object(apply(_pack, detach(data, cpu=True)))
        return [apply(_unpack, tree, lambda part: type(part) is _Bytes) for tree in packed]


ALONE = Strategy()


def choose_strategy(distributed: bool = True, *, is_patient: bool = False) -> Strategy:
    """Return the strategy for a job: over the ranks that `torchrun` started, if there are any."""
    return Strategy(rank(), world_size(), is_patient) if distributed and world_size() > 1 else ALONE


class _Bytes(NamedTuple):
    """A tensor for the wire. Pickle cannot carry every dtype, and sends all of a view's storage."""

    raw: Any
    dtype: torch.dtype
    shape: tuple[int, ...]


def _pack(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor) or plain(leaf) is not leaf:
        return leaf.clone() if isinstance(leaf, Tensor) else leaf
    flat = dense(leaf).resolve_conj().resolve_neg().reshape(-1)
    raw = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return _Bytes(raw, leaf.dtype, tuple(leaf.shape))


def _unpack(leaf: Any) -> Any:
    if not isinstance(leaf, _Bytes):
        return leaf
    tensor = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = leaf.raw
    return tensor
