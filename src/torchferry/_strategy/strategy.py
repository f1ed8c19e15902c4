"""The `Strategy` protocol, and the strategy of one process."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

T = TypeVar("T")
Losses = dict[str, Tensor]


class Strategy(Protocol):
    """How the processes of one job work together. All must call each method, in the same order."""

    rank: int
    world_size: int

    def barrier(self) -> None:
        return

    def broadcast(self, fn: Callable[[], T]) -> T:
        """Run `fn` on rank 0 alone. Every rank gets its result, or raises its error."""

    def all_reduce(self, numbers: Sequence[float], *, largest: bool = False) -> list[float]:
        """The sum, or the largest, of each number over the ranks."""

    def gather_object(self, value: T) -> list[T]:
        """On rank 0, every rank's value. Elsewhere, nothing."""

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""

    def all_gather(self, data: Any) -> list[Any]:
        """The same for nested tensors. Those that have travelled are on the CPU."""

    def adopt(self, modules: Mapping[str, nn.Module]) -> None:
        """Take on the modules of a step that the user wrote, who must have wrapped them."""
        return

    def wrap(self, modules: Mapping[str, nn.Module], weights: Sequence[Tensor]) -> None:
        """Average the gradients of these modules, and of further weights, from now on."""
        return

    def begin_step(self) -> None:
        return

    def forward(self, compute: Callable[[], Losses]) -> Losses:
        """Run a forward pass of what has been wrapped."""

    def no_sync(self) -> AbstractContextManager[object]:
        """Keep the gradients of the passes within on this rank, for a later pass to average."""

    def reduce_gradients(self) -> None:
        """Average the gradients of passes that did not go through `forward`."""
        return

    def end_step(self) -> None:
        return

    def sync_buffers(self) -> None:
        """Give all ranks rank 0's running statistics."""
        return

    def evaluating(self, modules: Sequence[nn.Module]) -> AbstractContextManager[object]:
        """Let the ranks run the wrapped modules, and these, unequally often."""

    def own_randomness(self) -> AbstractContextManager[object]:
        """Give each rank random numbers of its own."""


class SingleProcess(Strategy):
    """One process, which has nobody to tell."""

    rank, world_size = 0, 1

    def broadcast(self, fn: Callable[[], T]) -> T:
        return fn()

    def all_reduce(self, numbers: Sequence[float], *, largest: bool = False) -> list[float]:
        return list(numbers)

    def gather_object(self, value: T) -> list[T]:
        return [value]

    def all_gather_object(self, value: T) -> list[T]:
        return [value]

    def all_gather(self, data: Any) -> list[Any]:
        return [data]

    def forward(self, compute: Callable[[], Losses]) -> Losses:
        return compute()

    def no_sync(self) -> AbstractContextManager[object]:
        return nullcontext()

    def evaluating(self, modules: Sequence[nn.Module]) -> AbstractContextManager[object]:
        return nullcontext()

    def own_randomness(self) -> AbstractContextManager[object]:
        return nullcontext()


ALONE = SingleProcess()
