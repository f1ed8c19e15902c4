"""`Update`, the step of `fit`: one guarded update of the weights, from one or more batches."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from torchferry._base.torch_private import clone_each
from torchferry._convert.devices import supported
from torchferry._data.epochs import Batch
from torchferry._train.backward import Backward
from torchferry._train.loss_weight import Shares
from torchferry._train.parts import Parts, all_finite
from torchferry._train.state import Run, State, run_of

_SMALLEST_SCALE = 2.0**-14
_WEIGHT = ""  # Among the losses that are read from the device.


class Update:
    """Zeroes the gradients, goes backward, unscales, checks, clips and steps."""

    def __init__(self, backward: Backward, parts: Parts, clip_norm: float | None) -> None:
        self._backward, self._parts, self._clip_norm = backward, parts, clip_norm
        self._strategy, self._scaler = backward.strategy, backward.scaler
        self._optimizers = parts.optimizers
        self._is_lbfgs = isinstance(self._optimizers[0], LBFGS)
        # `zero_grad` spends more time on its profiler label than on its work.
        self._zeroes_plainly = all(
            type(optimizer).zero_grad is Optimizer.zero_grad for optimizer in self._optimizers
        )
        layers = [layer for module in parts.modules for layer in module.modules()]
        self._norms = [layer for layer in layers if getattr(layer, "track_running_stats", False)]

    def __call__(self, batches: list[Batch], state: State) -> dict[str, float]:
        run, backward = run_of(state), self._backward
        batches = backward.inputs(batches)
        shares = backward.weigher.shares(batches, state.epoch, may_defer=not self._is_lbfgs)
        backward.outputs, run.grad_norm = [] if run.output_listeners else None, None
        run.weight, run.is_skipped = sum(shares.weights), not shares.total
        if run.is_skipped:  # No label is in use, on any rank.
            return {"loss": 0.0}
        if self._is_lbfgs:
            losses = self._line_search(batches, shares, state)
        else:
            losses = self._gradients(batches, shares, state)
            if not run.is_skipped:
                for optimizer in self._optimizers:
                    optimizer.step()
        if backward.outputs:
            self._tell_listeners(run)
        return losses

    def _tell_listeners(self, run: Run) -> None:
        outputs, self._backward.outputs = self._backward.outputs or [], None
        for output, target in outputs if run.weight else ():
            for listener in run.output_listeners:
                listener(output, target)

    def _line_search(self, batches: list[Batch], shares: Shares, state: State) -> dict[str, float]:
        """A step of LBFGS. It reports what its first evaluation gave."""
        run, backward, (optimizer,) = run_of(state), self._backward, self._optimizers
        seen, outputs = [], backward.outputs

        def closure() -> float:
            seen.append(self._gradients(batches, shares, state))
            backward.outputs = None
            return self._strategy.all_reduce([seen[-1]["loss"] * (run.weight / shares.total)])[0]

        weights = optimizer.param_groups[0]["params"]
        before = [weight.detach().clone() for weight in weights]
        try:
            optimizer.step(closure)
        except FloatingPointError:  # LBFGS moves the weights between its evaluations.
            for weight, value in zip(weights, before, strict=True):
                weight.detach().copy_(value)
            raise
        backward.outputs = outputs
        return seen[0]

    def _gradients(self, batches: list[Batch], shares: Shares, state: State) -> dict[str, float]:
        """Leave finite, unscaled and clipped gradients on the weights, and return the losses."""
        weights, statistics = self._parts.optimized(), self._statistics()

        def undo() -> None:
            self._zero_gradients(weights)
            _restore(statistics)

        self._zero_gradients(weights)
        self._strategy.begin_step()
        losses = self._backward(batches, shares, undo)
        self._strategy.end_step()
        if self._scaler is not None:
            for optimizer in self._optimizers:
                self._scaler.unscale_(optimizer)
        gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
        if not gradients:
            raise ValueError(
                "No weight of the optimizer got a gradient. Build the optimizer from this model's "
                "parameters, and leave some of them trainable."
            )
        if shares.unread is not None:
            losses = {**losses, _WEIGHT: shares.unread}
        values, checksum = _read(losses, gradients, self._scaler)
        run = run_of(state)
        run.weight = values.pop(_WEIGHT, run.weight)
        if shares.unread is not None and not run.weight:
            run.is_skipped = True
            if self._scaler is not None:
                self._scaler.update()
            return {"loss": 0.0}
        is_sound = math.isfinite(checksum) or all_finite([_entries(g) for g in gradients])
        scale = values.pop(None, 0.0)
        if self._scaler is not None:
            self._scaler.update()
        is_skipped = run.is_skipped = not is_sound and scale > _SMALLEST_SCALE
        if not math.isfinite(values["loss"]) or not (is_sound or is_skipped):
            _restore(statistics)
            what = "A gradient" if math.isfinite(values["loss"]) else f"The loss, {values['loss']},"
            raise FloatingPointError(
                f"{what} is not finite at step {state.steps_done + 1}, in epoch {state.epoch + 1}. "
                "The weights are as they were before it. Look for NaN in the data, or lower the "
                "learning rate."
            )
        if is_sound and (self._clip_norm is not None or run.wants_grad_norm):
            norm = nn.utils.get_total_norm([_entries(gradient) for gradient in gradients])
            if run.wants_grad_norm:
                run.grad_norm = norm.item() if losses["loss"].is_cpu else checksum
            if self._clip_norm is not None:
                nn.utils.clip_grads_with_norm_(weights, self._clip_norm, norm)
        return values

    def _zero_gradients(self, weights: Sequence[Tensor]) -> None:
        if self._zeroes_plainly:
            for weight in weights:
                weight.grad = None
        else:
            for optimizer in self._optimizers:
                optimizer.zero_grad()

    def _statistics(self) -> list[tuple[Tensor, Tensor]]:
        """Batch norm's statistics and their copies: a NaN reaches them in the forward pass."""
        buffers = [b for layer in self._norms if layer.training for b in layer.buffers()]
        buffers = [buffer for buffer in buffers if not nn.parameter.is_lazy(buffer)]
        return clone_each(buffers) if buffers else []


def _restore(statistics: Sequence[tuple[Tensor, Tensor]]) -> None:
    for buffer, before in statistics:
        buffer.copy_(before)


def _entries(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _read(
    losses: dict[str, Tensor], gradients: list[Tensor], scaler: torch.GradScaler | None
) -> tuple[dict[Any, float], float]:
    """The losses, the loss scale under `None`, and a number that is finite if the gradients are.

    On a GPU that is their norm, and all come in one copy, which is the step's only wait.
    """
    loss = losses["loss"]
    wanted: dict[Any, Tensor] = {**losses}
    if scaler is not None:
        wanted[None] = scaler.scale(torch.ones((), device=loss.device))
    if loss.is_cpu:
        checksum = abs(sum([gradient.sum().item() for gradient in gradients]))
        return {name: value.item() for name, value in wanted.items()}, checksum
    # Not the largest entry: the maximum of MPS passes over NaN.
    norm = nn.utils.get_total_norm([_entries(gradient) for gradient in gradients])
    exact = supported(torch.float64, loss.device)
    parts = [value.detach().to(loss.device, exact) for value in (*wanted.values(), norm)]
    *values, checksum = torch.stack(parts).tolist()
    return dict(zip(wanted, values, strict=True)), checksum
