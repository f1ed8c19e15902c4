"""`Update`, the step of `fit`: one guarded update of the weights, from one or more batches."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from torchferry._base.torch_private import clone_each
from torchferry._convert.devices import supported
from torchferry._data.epochs import Batch
from torchferry._model.hints import annotate
from torchferry._strategy import Strategy
from torchferry._train.loss_weight import Shares, Weigher
from torchferry._train.parts import Parts, all_finite
from torchferry._train.state import State, run_of
from torchferry._train.supervised import Supervised
from torchferry.tree import leaves

_SMALLEST_SCALE = 2.0**-14
_WEIGHT = ""  # Among the losses that are read from the device.


class Update:
    """Zeroes the gradients, goes backward, unscales, checks, clips and steps."""

    def __init__(
        self,
        supervised: Supervised,
        weigher: Weigher,
        parts: Parts,
        optimizer: Optimizer,
        strategy: Strategy,
        clip_norm: float | None,
        scaler: torch.GradScaler | None,
    ) -> None:
        self._supervised, self._optimizer, self._strategy = supervised, optimizer, strategy
        self._weigher, self._clip_norm, self._scaler = weigher, clip_norm, scaler
        # `zero_grad` spends more time on its profiler label than on its work.
        self._zeroes_plainly = type(optimizer).zero_grad is Optimizer.zero_grad
        layers = [layer for module in parts.modules for layer in module.modules()]
        self._norms = [layer for layer in layers if getattr(layer, "track_running_stats", False)]

    def __call__(self, batches: Sequence[Batch], state: State) -> dict[str, float]:
        run, is_lbfgs = run_of(state), isinstance(self._optimizer, LBFGS)
        shares = self._weigher.shares(batches, state.epoch, may_defer=not is_lbfgs)
        run.weight, run.is_skipped = sum(shares.weights), not shares.total
        if run.is_skipped:  # No label is in use, on any rank.
            return {"loss": 0.0}
        if not is_lbfgs:
            losses = self._gradients(batches, shares, state)
            if not run.is_skipped:
                self._optimizer.step()
            return losses
        seen = []

        def closure() -> float:
            seen.append(self._gradients(batches, shares, state))
            return self._strategy.all_reduce([seen[-1]["loss"] * (run.weight / shares.total)])[0]

        weights = self._optimizer.param_groups[0]["params"]
        before = [weight.detach().clone() for weight in weights]
        try:
            self._optimizer.step(closure)
        except FloatingPointError:  # LBFGS moves the weights between its evaluations.
            for weight, value in zip(weights, before, strict=True):
                weight.detach().copy_(value)
            raise
        return seen[0]

    def _gradients(
        self, batches: Sequence[Batch], shares: Shares, state: State
    ) -> dict[str, float]:
        """Leave finite, unscaled and clipped gradients on the weights, and return the losses."""
        weights = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        if self._zeroes_plainly:
            for weight in weights:
                weight.grad = None
        else:
            self._optimizer.zero_grad()
        statistics = self._statistics()
        self._strategy.begin_step()
        losses = self._backward(batches, shares)
        self._strategy.end_step()
        if self._scaler is not None:
            self._scaler.unscale_(self._optimizer)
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
            for buffer, before in statistics:
                buffer.copy_(before)
            what = "A gradient" if math.isfinite(values["loss"]) else f"The loss, {values['loss']},"
            raise FloatingPointError(
                f"{what} is not finite at step {state.steps_done + 1}, in epoch {state.epoch + 1}. "
                "The weights are as they were before it. Look for NaN in the data, or lower the "
                "learning rate."
            )
        if is_sound and self._clip_norm is not None:
            norm = nn.utils.get_total_norm([_entries(gradient) for gradient in gradients])
            nn.utils.clip_grads_with_norm_(weights, self._clip_norm, norm)
        return values

    def _statistics(self) -> list[tuple[Tensor, Tensor]]:
        """Batch norm's statistics and their copies: a NaN reaches them in the forward pass."""
        buffers = [b for layer in self._norms if layer.training for b in layer.buffers()]
        buffers = [buffer for buffer in buffers if not nn.parameter.is_lazy(buffer)]
        return clone_each(buffers) if buffers else []

    def _backward(self, batches: Sequence[Batch], shares: Shares) -> dict[str, Tensor]:
        """Go backward through each batch, by its weight, and return the mean losses."""
        scale = self._strategy.world_size  # DDP divides by the number of ranks.
        if len(batches) == 1:
            return self._backward_one(batches[0], shares.weights[0] * scale / shares.total)
        means: dict[str, Tensor] = {}
        own = sum(shares.weights)
        for batch, weight in zip(batches, shares.weights, strict=True):
            with nullcontext() if batch is batches[-1] else self._strategy.no_sync():
                losses = self._backward_one(batch, weight * scale / shares.total)
            for name, loss in losses.items():
                means[name] = means.get(name, 0) + loss.detach() * (weight / (own or 1))
        return means

    def _backward_one(self, batch: Batch, factor: float) -> dict[str, Tensor]:
        def compute() -> dict[str, Tensor]:
            output, _, losses = self._supervised(batch.inputs)
            return losses if factor else _zero_losses(output, losses)

        losses = self._strategy.forward(compute)
        loss = losses["loss"] if factor == 1 else losses["loss"] * factor
        try:
            (loss if self._scaler is None else self._scaler.scale(loss)).backward()
        except RuntimeError as error:
            annotate(error)
            raise
        return losses


def _zero_losses(output: Any, losses: dict[str, Tensor]) -> dict[str, Tensor]:
    """For a batch that only keeps this rank in step. A mean over no labels is NaN, even times 0."""
    zeros = {name: torch.zeros_like(loss) for name, loss in losses.items()}
    loss = losses["loss"]
    reached = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    terms = [loss] if not reached or loss.isfinite() else reached
    return zeros | {"loss": sum((term.flatten()[:0].sum() for term in terms), zeros["loss"])}


def _entries(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _read(
    losses: dict[str, Tensor], gradients: list[Tensor], scaler: torch.GradScaler | None
) -> tuple[dict[Any, float], float]:
    """The losses, the loss scale under `None`, and a number that is finite if the gradients are.

    On a GPU they all come in one copy, which is the step's only wait.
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
