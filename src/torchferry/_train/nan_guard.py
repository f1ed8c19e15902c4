"""`NanGuard`: no update with a loss or a gradient that is not finite stays in the weights."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchferry._base.torch_private import clone_each, flag_non_finite
from torchferry._convert.devices import supported
from torchferry._train.optimizer import groups_of
from torchferry._train.parts import all_finite
from torchferry._train.state import Run, StepResult

_MIN_LOSS_SCALE = 2.0**-14
# Of the weights that may be copied in each step. A larger model's step is long beside one wait.
_MAX_COPIED_BYTES = 128 * 2**20


class NanGuard:
    """Reads a step's numbers from the device, and raises if they are not finite.

    To wait for them leaves an accelerator idle. So if no callback looks at the step, the host first
    loads the next batches. For a small model it goes further: it copies what the update changes,
    makes the update, and reads the numbers during the next step.
    """

    def __init__(self, run: Run, may_be_late: bool) -> None:
        self._run = run
        layers = [layer for module in run.parts.modules for layer in module.modules()]
        self._norms = [layer for layer in layers if getattr(layer, "track_running_stats", False)]
        # Only torch's optimizers are known to keep all that they change in their `state`.
        homes = [type(optimizer).__module__ for optimizer in run.parts.optimizers]
        self._may_be_late = may_be_late and all(home.startswith("torch.optim.") for home in homes)
        self._found_inf = torch.zeros(1, dtype=torch.float32, device="cpu")
        self._one = self._found_inf + 1
        self._statistics: list[tuple[Tensor, Tensor]] = []
        self.position = (0, 0)  # The steps and the epochs that are done, for an error.

    def copy_statistics(self) -> None:
        """Set batch norm's statistics aside, which the forward pass changes."""
        if self._norms:
            buffers = [b for layer in self._norms if layer.training for b in layer.buffers()]
            self._statistics = clone_each([b for b in buffers if not nn.parameter.is_lazy(b)])

    def restore_statistics(self) -> None:
        put_back(self._statistics)

    def look_finite(self, gradients: list[Tensor]) -> bool:
        """Whether the gradients are on the CPU and finite. It takes a fifth as long as a norm."""
        if not gradients[0].is_cpu:
            return False
        try:
            flag_non_finite(gradients, self._found_inf, self._one)
        except RuntimeError:  # It takes no sparse or complex tensors.
            return False
        if self._found_inf.item():
            self._found_inf.zero_()
            return False
        return True

    def check(self, result: StepResult, gradients: list[Tensor], norm: Any, scale: Any) -> None:
        """Make floats of the result's tensors and judge them: now, or else in `Run.settle`."""
        values = [*result.output.values(), result.weight, norm, scale]
        position = self.position
        if gradients[0].is_cpu:
            read = [value.item() if isinstance(value, Tensor) else value for value in values]
            return self._judge(result, gradients, position, read)
        run = self._run
        run.settle()
        exact = supported(torch.float64, norm.device)
        tensors = [v.detach().to(norm.device, exact) for v in values if isinstance(v, Tensor)]
        stacked = torch.stack(tensors)

        def judge(downloaded: Tensor) -> None:
            read = iter(downloaded.tolist())
            numbers = [next(read) if isinstance(value, Tensor) else value for value in values]
            self._judge(result, gradients, position, numbers)

        streams = run.epochs.pipeline.streams
        trained = [weight for weight in run.parts.optimized() if weight.grad is not None]
        is_small = sum(weight.nbytes for weight in trained) <= _MAX_COPIED_BYTES
        # A weight that is on the device may be zero, and then there must be no update.
        is_unseen = run.may_be_late and not isinstance(result.weight, Tensor)
        if not (is_unseen and self._may_be_late and is_small and streams):
            run.read_ahead()
            return judge(stacked)
        receive = streams.download(stacked)
        undo = _saved_for_undo(trained, run.parts.optimizers)
        undo.callback(put_back, self._statistics)

        def judge_or_undo() -> None:
            try:
                judge(receive())
            except FloatingPointError:
                self._statistics = []  # They are of the step after.
                undo.close()
                raise

        run.late.append(judge_or_undo)

    def _judge(
        self, result: StepResult, gradients: list[Tensor], at: tuple[int, int], numbers: list[Any]
    ) -> None:
        """Put the numbers in the result. Mark a step that makes no update, or raise."""
        *losses, result.weight, norm, scale = numbers
        result.output.update(zip(result.output, losses, strict=True))
        if not result.weight and self._run.strategy.world_size == 1:  # No label is in use.
            result.output["loss"] = 0.0
            result.is_skipped = True
        elif not math.isfinite(result.output["loss"]):
            raise _not_finite(f"The loss, {result.output['loss']},", *at)
        elif math.isfinite(norm) or all_finite(gradients):  # The norm alone may overflow.
            result.grad_norm = norm if self._run.needs_optimizer_stats else None
        elif scale > _MIN_LOSS_SCALE:
            result.is_skipped = True
        else:
            raise _not_finite("A gradient", *at)


def _not_finite(what: str, steps_done: int, epochs_done: int) -> FloatingPointError:
    return FloatingPointError(
        f"{what} is not finite at step {steps_done + 1}, in epoch {epochs_done + 1}. The weights "
        "are as they were before it. Look for NaN in the data, or lower the learning rate."
    )


@torch.no_grad()
def _saved_for_undo(weights: list[Tensor], optimizers: list[Optimizer]) -> ExitStack:
    """Return what puts back the weights, and the optimizers' settings and state, when closed."""
    undo = ExitStack()
    tensors = list(weights)
    for optimizer in optimizers:
        states = {weight: dict(state) for weight, state in optimizer.state.items()}
        undo.callback(optimizer.state.update, states)
        undo.callback(optimizer.state.clear)
        tensors += [t for state in states.values() for t in state.values() if isinstance(t, Tensor)]
    for group in groups_of(optimizers):
        undo.callback(group.update, dict(group))
    undo.callback(put_back, clone_each(tensors))
    return undo


def put_back(copies: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, before in copies:
        tensor.detach().copy_(before)
