"""The data-parallel strategy: every rank holds the whole model, and DDP averages the gradients."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchferry import rng
from torchferry._base.torch_private import no_buffer_sync, synced_buffers
from torchferry._convert.arrays import dense, plain
from torchferry._convert.move import detach
from torchferry._strategy import group
from torchferry._strategy.gradients import Replica
from torchferry._strategy.strategy import Losses, Strategy
from torchferry.tree._walk import apply

T = TypeVar("T")


class DataParallel(Strategy):
    """The ranks that `torchrun` started. All but gradients and buffers goes through gloo."""

    def __init__(self) -> None:
        self.rank, self.world_size = group.rank(), group.world_size()
        self._adopted: list[DistributedDataParallel] = []
        self._replica: Replica | None = None
        self._rng_state: dict[str, Any] | None = None

    def barrier(self) -> None:
        group.barrier()

    def broadcast(self, fn: Callable[[], T]) -> T:
        host_group = group.host_group()
        message: list[Any] = [None, None]
        failure = None
        if self.rank == 0:
            try:
                message[0] = fn()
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
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        operation = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        dist.all_reduce(values, operation, group=group.host_group())
        return values.tolist()

    def gather_object(self, value: T) -> list[T]:
        values: list[Any] | None = [None] * self.world_size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=group.host_group())
        return values or []

    def all_gather_object(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=group.host_group())
        return values

    def all_gather(self, data: Any) -> list[Any]:
        packed = self.all_gather_object(apply(_pack, detach(data, cpu=True)))
        return [apply(_unpack, tree, lambda part: type(part) is _Bytes) for tree in packed]

    def adopt(self, modules: Mapping[str, nn.Module]) -> None:
        self._adopted = wrappers_in(modules.values())
        wrapped = {id(weight) for wrapper in self._adopted for weight in wrapper.parameters()}
        for name, module in modules.items():
            if any(w.requires_grad and id(w) not in wrapped for w in module.parameters()):
                raise ValueError(
                    f"parts[{name!r}] is trainable but not wrapped, so each rank would train its "
                    "own copy. Use ferry.dist.wrap(model), here and in the step, or freeze it."
                )

    def wrap(self, modules: Mapping[str, nn.Module], weights: Sequence[Tensor]) -> None:
        if wrappers_in(modules.values()):
            self.adopt(modules)
        else:
            self._replica = Replica(modules.values(), weights)

    @property
    def _wrappers(self) -> list[DistributedDataParallel]:
        return self._adopted if self._replica is None else [self._replica.wrapper]

    def begin_step(self) -> None:
        if self._replica is not None:
            self._replica.begin_step()

    def forward(self, compute: Callable[[], Losses]) -> Losses:
        return compute() if self._replica is None else self._replica.forward(compute)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in self._wrappers:
                stack.enter_context(wrapper.no_sync())
            yield

    def reduce_gradients(self) -> None:
        assert self._replica is not None
        self._replica.reduce_gradients()

    def end_step(self) -> None:
        if self._replica is not None:
            self._replica.end_step()

    def sync_buffers(self) -> None:
        _broadcast_buffers(self._wrappers)

    @contextmanager
    def evaluating(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        wrappers = dict.fromkeys([*self._wrappers, *wrappers_in(modules)])
        _broadcast_buffers(wrappers)
        # DDP would send its buffers in the next forward pass, which not every rank may make.
        with ExitStack() as stack:
            for wrapper in wrappers:
                stack.enter_context(no_buffer_sync(wrapper))
            yield

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Afterwards, generators that were alike on all ranks are alike again."""
        seed = common_seed(self)
        with rng.fork():
            if self._rng_state is None:
                rng.seed(seed + self.rank)
            else:
                rng.restore(self._rng_state)
            try:
                yield
            finally:
                self._rng_state = rng.state()


def common_seed(strategy: Strategy) -> int:
    """Rank 0's draw. Every rank draws, so that generators that were alike stay alike."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    return strategy.broadcast(lambda: seed)


def wrappers_in(modules: Iterable[nn.Module]) -> list[DistributedDataParallel]:
    """The DDP modules among these, also under `torch.compile`."""
    inner = (module for root in modules for module in root.modules())
    return [module for module in inner if is_wrapper(module)]


def is_wrapper(module: object) -> TypeGuard[DistributedDataParallel]:
    return isinstance(module, DistributedDataParallel)


def _broadcast_buffers(wrappers: Iterable[DistributedDataParallel]) -> None:
    for wrapper in wrappers:
        for buffer in synced_buffers(wrapper):
            dist.broadcast(buffer, group=wrapper.process_group, group_src=0)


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
