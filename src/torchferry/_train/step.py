"""The step of `fit`: one guarded update of the weights, from one or more micro-batches."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from torchferry._base.messages import add_note
from torchferry._base.torch_private import clone_each
from torchferry._convert.move import detach
from torchferry._strategy.ddp import Losses
from torchferry._train.epochs import MicroBatch
from torchferry._train.loss_weight import Shares
from torchferry._train.nan_guard import NanGuard, put_back
from torchferry._train.splitter import Splitter
from torchferry._train.state import Run, State, StepResult
from torchferry._train.supervised import Supervised
from torchferry.tree import leaves


class _Retry(Exception):
    """Memory ran out, and the micro-batches have been made smaller."""


class Trainer:
    """The step of `fit`. Calling it weighs the micro-batches, and `train_step` does the rest."""

    def __init__(
        self,
        run: Run,
        supervised: Supervised,
        shares: Shares,
        splitter: Splitter | None,
        scaler: torch.GradScaler | None,
        clip_norm: float | None,
    ) -> None:
        self._run = run
        self._supervised = supervised
        self._shares = shares
        self._splitter = splitter
        self._scaler = scaler
        self._clip_norm = clip_norm
        self._optimizers = run.parts.optimizers
        self._is_lbfgs = isinstance(self._optimizers[0], LBFGS)
        self._has_own_zero_grad = any(
            type(optimizer).zero_grad is not Optimizer.zero_grad for optimizer in self._optimizers
        )
        # With loss scaling or LBFGS, what the host does next depends on the step's numbers.
        self._guard = NanGuard(run, may_be_late=scaler is None and not self._is_lbfgs)

    def train_step(self, micro_batches: list[MicroBatch]) -> StepResult:
        """Go forward and backward over each micro-batch, then check, clip and step."""
        replica = self._run.replica
        weights = self._run.parts.optimized()
        passes: list[Losses] = []
        predictions: list[tuple[Any, Any]] = []

        self._zero_grad(weights)
        replica.begin_step()
        for micro_batch in micro_batches:
            is_last = micro_batch is micro_batches[-1]
            try:
                losses = replica.forward(self._forward, micro_batch, predictions, is_last=is_last)
                loss = losses["loss"]
                if micro_batch.share != 1:
                    loss = loss * micro_batch.share
                if self._scaler is not None:
                    loss = self._scaler.scale(loss)
                loss.backward()
            except (RuntimeError, MemoryError) as error:
                self._retry_or_raise(error, micro_batch)
            passes.append(losses)
        replica.end_step()
        self._shares.correct(micro_batches, weights)

        result, norm = self._unscale_and_check(weights, micro_batches, passes)
        result.predictions = predictions if result.weight else ()
        if not result.is_skipped:
            if self._clip_norm is not None:
                nn.utils.clip_grads_with_norm_(weights, self._clip_norm, norm)
            if not self._is_lbfgs:  # That one is stepped from outside, and calls this.
                for optimizer in self._optimizers:
                    optimizer.step()
        return result

    def __call__(self, micro_batches: list[MicroBatch], state: State) -> StepResult:
        self._guard.position = state.steps_done, state.epoch
        self._supervised.augment(micro_batches)
        if self._splitter is not None:
            self._splitter.check_sync_batch_norm(self._run.strategy.world_size)
            # Ranks meet only in their first pass and after their last, so one filler is enough.
            micro_batches = [each for each in micro_batches if each.rows] or micro_batches[:1]
        self._shares.plan(micro_batches, state.epoch, may_defer=not self._is_lbfgs)
        if not self._shares.total:  # No label is in use, on any rank.
            self._run.settle()
            rows = sum(each.rows for each in micro_batches)
            return StepResult({"loss": 0.0}, 0.0, rows, is_skipped=True)
        if self._is_lbfgs:
            return self._line_search(micro_batches)
        return self._step_or_undo(micro_batches)

    def _step_or_undo(self, micro_batches: list[MicroBatch]) -> StepResult:
        """Run `train_step` until it fits in memory. A failed attempt leaves no trace."""
        while True:
            self._guard.copy_statistics()
            try:
                return self.train_step(micro_batches)
            except (_Retry, FloatingPointError) as error:
                self._guard.restore_statistics()
                if isinstance(error, FloatingPointError):
                    raise
            # Only now that the traceback is gone is the failed attempt's memory free.
            assert self._splitter is not None
            self._zero_grad(self._run.parts.optimized())
            weight = sum(each.weight for each in micro_batches)
            micro_batches[:] = self._splitter.load([each.ref for each in micro_batches if each.ref])
            self._supervised.augment(micro_batches)
            self._shares.plan_again(micro_batches, weight)

    def _line_search(self, micro_batches: list[MicroBatch]) -> StepResult:
        """Make a step of LBFGS, which calls `train_step` for gradients. Report the first call."""
        (optimizer,) = self._optimizers
        results: list[StepResult] = []
        self._run.read_ahead = lambda: None  # The model is yet to run again, and may draw numbers.

        def closure() -> float:
            result = self._step_or_undo(micro_batches)
            if not results:
                results.append(result)
            own = result.output["loss"] * (result.weight / (self._shares.total or 1))
            return self._run.strategy.all_reduce([own])[0]

        before = clone_each([weight.detach() for weight in self._run.parts.optimized()])
        try:
            optimizer.step(closure)
        except FloatingPointError:  # LBFGS moves the weights between its evaluations.
            put_back(before)
            raise
        return results[0]

    def _forward(self, micro_batch: MicroBatch, predictions: list[tuple[Any, Any]]) -> Losses:
        output, target, losses = self._shares.forward(micro_batch)
        if self._run.prediction_listeners and micro_batch.rows:
            predictions.append(detach((output, target)))
        return losses if micro_batch.share else _zero_losses(output, losses)

    def _retry_or_raise(self, error: Exception, micro_batch: MicroBatch) -> NoReturn:
        """Raise `_Retry` if smaller micro-batches can cure the error, and else the error."""
        ref = micro_batch.ref
        if self._splitter and ref and self._splitter.backoff.halve(ref, error):
            raise _Retry from None
        if "marked as ready twice" in str(error):
            add_note(
                error,
                "Reentrant activation checkpointing does not work with DDP. Pass "
                "use_reentrant=False to checkpoint(), or in gradient_checkpointing_kwargs.",
            )
        raise error

    def _unscale_and_check(
        self, weights: list[Tensor], micro_batches: list[MicroBatch], passes: list[Losses]
    ) -> tuple[StepResult, Any]:
        """Return the step's result and its gradients' norm, or raise if either is not finite."""
        scaler = self._scaler
        if scaler:
            for optimizer in self._optimizers:
                scaler.unscale_(optimizer)
        gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
        if not gradients:
            raise ValueError(
                "No weight of the optimizer got a gradient. Build the optimizer from this model's "
                "parameters, and leave some of them trainable."
            )
        scale: Any = 0.0
        if scaler:
            scale = scaler.scale(torch.ones((), device=gradients[0].device))
            scaler.update()
        norm: Any = 0.0
        needs_norm = self._clip_norm or self._run.needs_optimizer_stats
        if needs_norm or not self._guard.look_finite(gradients):
            gradients = [g.coalesce().values() if g.is_sparse else g for g in gradients]
            norm = nn.utils.get_total_norm(gradients)
        losses, weight = self._shares.losses(micro_batches, passes)
        rows = sum([each.rows for each in micro_batches])
        result = StepResult(losses, weight, rows, is_skipped=not self._shares.total)
        self._guard.check(result, gradients, norm, scale)
        return result, norm

    def _zero_grad(self, weights: Sequence[Tensor]) -> None:
        if self._has_own_zero_grad:
            for optimizer in self._optimizers:
                optimizer.zero_grad()
        else:  # torch's own spends more time on its profiler label than on this.
            for weight in weights:
                weight.grad = None


def _zero_losses(output: Any, losses: Losses) -> Losses:
    """Return losses of zero that reach the model, for a micro-batch that has no weight."""
    zeros = {name: torch.zeros_like(loss) for name, loss in losses.items()}
    reached = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    # A mean over no labels is NaN, and so would be its gradient, even times 0.
    terms = [losses["loss"]] if not reached or losses["loss"].isfinite() else reached
    return zeros | {"loss": sum((term.flatten()[:0].sum() for term in terms), zeros["loss"])}
