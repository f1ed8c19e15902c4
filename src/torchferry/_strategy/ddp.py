"""Data parallelism: every rank holds the whole model, and DDP averages the gradients."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchferry import rng
from torchferry._base.torch_private import no_buffer_sync, synced_buffers
from torchferry._convert.move import send_async
from torchferry._strategy import ALONE, Strategy, init

Losses = dict[str, Tensor]
"""The losses of a forward pass by name. The one to minimise is under "loss"."""


class Replica:
    """This rank's copy of a run's modules, which the user has wrapped in DDP if need be."""

    def __init__(self, strategy: Strategy = ALONE, modules: Mapping[str, nn.Module] = {}) -> None:
        self._strategy = strategy
        self._rng_state: dict[str, Any] | None = None
        self._wrappers = wrappers_in(modules.values()) if strategy.world_size > 1 else []
        wrapped = {id(weight) for wrapper in self._wrappers for weight in wrapper.parameters()}
        for name, module in modules.items() if strategy.world_size > 1 else ():
            if any(w.requires_grad and id(w) not in wrapped for w in module.parameters()):
                raise ValueError(
                    f"parts[{name!r}] is trainable but not wrapped, so each rank would train its "
                    "own copy. Use ferry.dist.wrap(model), here and in the step, or freeze it."
                )

    def begin_step(self) -> None:
        """Get ready for a step's first forward pass."""

    def forward(self, compute: Callable[..., Losses], *args: Any, is_last: bool) -> Losses:
        """Run one forward pass of a step. The backward pass of the last averages the gradients."""
        if is_last or not self._wrappers:
            return compute(*args)
        with ExitStack() as stack:
            for wrapper in self._wrappers:
                stack.enter_context(wrapper.no_sync())
            return compute(*args)

    def end_step(self) -> None:
        """Leave the gradients of all ranks on the weights, after a step's last backward pass."""

    def sync_buffers(self) -> None:
        """Give all ranks rank 0's running statistics."""
        _broadcast_buffers(self._wrappers)

    @contextmanager
    def evaluating(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Let the ranks run the wrapped modules, and these, unequally often."""
        others = wrappers_in(modules) if self._strategy.world_size > 1 else []
        wrappers = dict.fromkeys([*self._wrappers, *others])
        _broadcast_buffers(wrappers)
        # DDP would send its buffers in the next forward pass, which not every rank may make.
        with ExitStack() as stack:
            for wrapper in wrappers:
                stack.enter_context(no_buffer_sync(wrapper))
            yield

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Give each rank random numbers of its own, and make the generators alike again on exit."""
        if self._strategy.world_size == 1:
            yield
            return
        seed = common_seed(self._strategy)
        with rng.fork():
            if self._rng_state is None:
                rng.seed(seed + self._strategy.rank)
            else:
                rng.restore(self._rng_state)
            try:
                yield
            finally:
                self._rng_state = rng.state()


class WrappedReplica(Replica):
    """The replica that `fit` wraps itself, so that a step may leave weights unused.

    DDP's `find_unused_parameters` costs a second all-reduce, a tenth of a small model's step. Here
    every weight is tied to the loss, so that DDP never waits for one, and the flags of the weights
    that were really used travel with the last bucket. With `is_uneven` the ranks may make unequal
    numbers of passes in a step, and meet only after the last.
    """

    def __init__(
        self, strategy: Strategy, modules: list[nn.Module], weights: list[Tensor], is_uneven: bool
    ) -> None:
        super().__init__(strategy)
        if not all(isinstance(weight, nn.Parameter) for weight in weights):
            raise TypeError("The optimizer holds a bare tensor. Make it an nn.Parameter for DDP.")
        init()
        self._is_uneven = is_uneven
        self._module = _Objective([*modules, nn.ParameterList(weights)])
        self._all_weights = list(self._module.parameters())
        # A sparse gradient cannot share a bucket with flags, so DDP's own search is used for it.
        self._is_sparse = any(getattr(m, "sparse", None) is True for m in self._module.modules())
        self._unused: list[int] = []
        self._message = torch.empty(0)
        self._wrap()

    def _wrap(self) -> None:
        self._trainable = [weight.requires_grad for weight in self._all_weights]
        self._weights = [weight for weight in self._all_weights if weight.requires_grad]
        wrapper = DistributedDataParallel(self._module, find_unused_parameters=self._is_sparse)
        self._wrappers = [wrapper]
        if self._is_sparse:
            return
        wrapper.register_comm_hook(None, self._reduce)

        def chain() -> Tensor:
            loss = torch.zeros((), device=self._weights[0].device)
            for weight in self._weights:
                loss = _tie(loss, weight)
            return loss

        # DDP reorders its buckets once, by its first backward pass. On three or more ranks that
        # changes how sums round, so every run, resumed or not, begins with the same pass.
        self._module.zero_grad()
        with torch.enable_grad():
            wrapper(chain).backward()
        self._module.zero_grad()

    def begin_step(self) -> None:
        # DDP knows only the weights that were trainable when it was built.
        if self._trainable != [weight.requires_grad for weight in self._all_weights]:
            self._wrap()

    def forward(self, compute: Callable[..., Losses], *args: Any, is_last: bool) -> Losses:
        def tied() -> Losses:
            losses = compute(*args)
            if not self._is_sparse:
                losses["loss"] = _tie(losses["loss"], *self._weights)
            return losses

        if self._is_uneven:
            return compute(*args)
        return super().forward(self._wrappers[0], tied, is_last=is_last)

    def end_step(self) -> None:
        if self._is_uneven:  # A pass that adds nothing has DDP average what the weights hold.
            zero = torch.zeros((), device=self._weights[0].device)
            self._wrappers[0](lambda: _tie(zero, *self._weights)).backward()
        if self._unused:  # A weight that no rank used has no gradient, but DDP gave it zeros.
            users = self._message[-len(self._weights) :].tolist()
            for number in self._unused:
                if not users[number]:
                    self._weights[number].grad = None

    def _with_flags(self, gradients: Tensor) -> Tensor:
        """Return a buffer with room for the gradients, and then a flag for each weight in use."""
        flags = [weight.grad is not None for weight in self._weights]
        self._unused = [number for number, is_used in enumerate(flags) if not is_used]
        size = len(gradients) + len(flags)
        if (len(self._message), self._message.dtype) != (size, gradients.dtype):
            self._message = gradients.new_empty(size)  # It is kept: fresh memory is slow to fill.
        used = send_async(torch.tensor(flags, dtype=gradients.dtype), gradients.device)
        self._message[len(gradients) :].copy_(used)
        return self._message

    # DDP accepts only GradBucket as the annotation, which torch lacks if built without DDP.
    def _reduce(self, state: None, bucket) -> torch.futures.Future[Tensor]:  # type: ignore[no-untyped-def]
        """Average one bucket of gradients. This is DDP's communication hook."""
        gradients = bucket.buffer()
        message: Tensor = self._with_flags(gradients) if bucket.is_last() else gradients
        torch.div(gradients, self._strategy.world_size, out=message[: len(gradients)])

        def unpack(done: torch.futures.Future[list[Tensor]]) -> Tensor:
            done.value()  # Raises if a rank is gone.
            return message[: len(gradients)]  # DDP reads from the start of the storage.

        reduced: torch.futures.Future[Tensor]
        reduced = dist.all_reduce(message, async_op=True).get_future().then(unpack)
        return reduced


class _Objective(nn.ModuleList):
    """All that is trained, as one module, so that DDP sees the call whatever `call=` does."""

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()  # Given a function, DDP does not walk, move and rebuild the batch.


class _Tie(torch.autograd.Function):
    """The loss itself, made to depend on the weights with no gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *[None] * ctx.count


_tie: Callable[..., Tensor] = _Tie.apply


def common_seed(strategy: Strategy) -> int:
    """Return a seed that rank 0 draws. Every rank draws, so that their generators stay alike."""
    return strategy.on_rank_zero(int, torch.randint(2**62, (), device="cpu"))


def wrappers_in(modules: Iterable[nn.Module]) -> list[DistributedDataParallel]:
    """Return the DDP modules among these and their submodules."""
    inner = (module for root in modules for module in root.modules())
    return [module for module in inner if isinstance(module, DistributedDataParallel)]


def _broadcast_buffers(wrappers: Iterable[DistributedDataParallel]) -> None:
    for wrapper in wrappers:
        for buffer in synced_buffers(wrapper):
            dist.broadcast(buffer, group=wrapper.process_group, group_src=0)
