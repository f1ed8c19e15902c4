"""How `fit` puts a model under DDP, so that any step works and costs one all-reduce a bucket.

DDP's own `find_unused_parameters` costs a second all-reduce in every step, which for a small model
is a third of the step. Here every weight is tied to the loss, so that DDP never waits for one, and
the flags of the weights that were really used ride along with the last bucket.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchferry._convert.move import send_async
from torchferry._strategy.group import init, world_size
from torchferry._strategy.strategy import Losses


class _Tie(torch.autograd.Function):
    """The loss itself, on which the weights depend with no gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *[None] * ctx.count


def _tied(loss: Tensor, *weights: Tensor) -> Tensor:
    tied: Tensor = _Tie.apply(loss, *weights)  # type: ignore[no-untyped-call]
    return tied


class _Objective(nn.Module):
    """All that is trained, as one module, so that DDP sees the call whatever `call=` does.

    It takes a function, which keeps DDP from walking, moving and rebuilding the batch.
    """

    def __init__(self, modules: Iterable[nn.Module], weights: Sequence[Tensor]) -> None:
        super().__init__()
        if not all(isinstance(weight, nn.Parameter) for weight in weights):
            raise TypeError("The optimizer holds a bare tensor. Make it an nn.Parameter for DDP.")
        self.parts, self.weights = nn.ModuleList(modules), nn.ParameterList(weights)

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class Replica:
    """This rank's copy of what `fit` trains, under DDP."""

    def __init__(self, modules: Iterable[nn.Module], weights: Sequence[Tensor]) -> None:
        init()
        self._objective = _Objective(modules, weights)
        self._all = list(self._objective.parameters())
        # A sparse gradient cannot share a bucket with flags, so DDP's own search is used for it.
        self._ties = not any(
            getattr(layer, "sparse", None) is True for layer in self._objective.modules()
        )
        self._unused: list[int] = []
        self._users = self._message = torch.empty(0)
        self._wrap()

    def _wrap(self) -> None:
        self._trainable = [weight.requires_grad for weight in self._all]
        self._weights = [weight for weight in self._all if weight.requires_grad]
        self.wrapper = DistributedDataParallel(
            self._objective, find_unused_parameters=not self._ties
        )
        if self._ties:
            self.wrapper.register_comm_hook(None, self._reduce)
            self._settle_buckets()

    def _settle_buckets(self) -> None:
        """DDP reorders its buckets once, by its first backward pass. On three or more ranks that
        changes how sums round, so every run, resumed or not, begins with the same pass."""

        def chain() -> Tensor:
            loss = torch.zeros((), device=self._weights[0].device)
            for weight in self._weights:
                loss = _tied(loss, weight)
            return loss

        self._objective.zero_grad()
        with torch.enable_grad():
            self.wrapper(chain).backward()
        self._objective.zero_grad()

    def begin_step(self) -> None:
        """DDP knows only the weights that were trainable when it was built."""
        if self._trainable != [weight.requires_grad for weight in self._all]:
            self._wrap()

    def forward(self, compute: Callable[[], Losses]) -> Losses:
        def tied() -> Losses:
            losses = compute()
            if self._ties:
                losses["loss"] = _tied(losses["loss"], *self._weights)
            return losses

        losses: Losses = self.wrapper(tied)
        return losses

    def reduce_gradients(self) -> None:
        """A pass that adds nothing, and so has DDP average what the weights hold."""
        zero = torch.zeros((), device=self._weights[0].device)
        self.wrapper(lambda: _tied(zero, *self._weights)).backward()

    def end_step(self) -> None:
        """A weight that no rank used has no gradient, as in one process. DDP gave it zeros."""
        if self._unused:
            users = self._users.tolist()
            for number in self._unused:
                if not users[number]:
                    self._weights[number].grad = None

    def _with_flags(self, gradients: Tensor) -> Tensor:
        """Room for the gradients, then the flags. It is kept, as fresh memory is slow to fill."""
        flags = [weight.grad is not None for weight in self._weights]
        self._unused = [number for number, is_used in enumerate(flags) if not is_used]
        size = len(gradients) + len(flags)
        if (len(self._message), self._message.dtype) != (size, gradients.dtype):
            self._message = gradients.new_empty(size)
        used = send_async(torch.tensor(flags, dtype=gradients.dtype), gradients.device)
        self._users = self._message[len(gradients) :].copy_(used)
        return self._message

    # DDP accepts only GradBucket as the annotation, which torch lacks if built without DDP.
    def _reduce(self, state: None, bucket) -> torch.futures.Future[Tensor]:  # type: ignore[no-untyped-def]
        gradients = bucket.buffer()
        message = self._with_flags(gradients) if bucket.is_last() else gradients
        torch.div(gradients, world_size(), out=message[: len(gradients)])

        def unpack(done: torch.futures.Future[list[Tensor]]) -> Tensor:
            done.value()  # Raises if a rank is gone.
            # DDP reads the result from the start of its storage, where the gradients are.
            shared: Tensor = message[: len(gradients)]
            return shared

        reduced: torch.futures.Future[Tensor]
        reduced = dist.all_reduce(message, async_op=True).get_future().then(unpack)
        return reduced
