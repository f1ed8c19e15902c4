"""`Strategy`: the collectives of a job, in one process or many."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchferry._convert.arrays import dense, plain
from torchferry._convert.move import detach
from torchferry._strategy import group
from torchferry.tree._walk import apply

T = TypeVar("T")


class Strategy:
    """The processes of one job. All must call each method, in the same order.

    Every message goes through gloo, so that none waits for a GPU.
    """

    rank = 0
    world_size = 1
    is_patient = False  # Whether a rank waits for the others however long they work.

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        if self.world_size > 1:
            dist.barrier(group.host_group(self.is_patient))

    def on_rank_zero(self, fn: Callable[..., T], *args: Any) -> T:
        """Call `fn(*args)` on rank 0 alone. Every rank gets its result, or raises its error."""
        if self.world_size == 1:
            return fn(*args)
        host_group = group.host_group(self.is_patient)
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
        dist.all_reduce(values, operation, group=group.host_group(self.is_patient))
        return values.tolist()

    def gather_object(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list elsewhere."""
        if self.world_size == 1:
            return [value]
        values = [value] * self.world_size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=group.host_group(self.is_patient))
        return values or []

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=group.host_group(self.is_patient))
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
    if not distributed or group.world_size() == 1:
        return ALONE
    strategy = Strategy()
    strategy.rank = group.rank()
    strategy.world_size = group.world_size()
    strategy.is_patient = is_patient
    return strategy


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
