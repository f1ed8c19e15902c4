"""The forward and backward passes of one step, which leave its gradients on the weights."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from torchferry._base.torch_private import is_batch_norm
from torchferry._convert.move import detach, move_module
from torchferry._data.epochs import Batch
from torchferry._model.hints import annotate
from torchferry._model.modes import EvalMode
from torchferry._strategy import Strategy
from torchferry._strategy.ddp import wrappers_in
from torchferry._strategy.strategy import Losses
from torchferry._train.loss_weight import Shares, Weigher
from torchferry._train.micro_batches import EpochsInPieces
from torchferry._train.supervised import Supervised
from torchferry.tree import leaves

Augment = Callable[[Any], Any]


class Backward:
    """Goes through each batch of a step, by its weight.

    While `outputs` is a list, it gains the output and the target of each batch.
    """

    def __init__(
        self,
        supervised: Supervised,
        weigher: Weigher,
        strategy: Strategy,
        scaler: torch.GradScaler | None,
        augment: Augment | None,
    ) -> None:
        self.weigher, self.strategy, self.scaler = weigher, strategy, scaler
        self._supervised, self._augment = supervised, augment
        if isinstance(augment, nn.Module) and supervised.caller.device is not None:
            move_module(augment, supervised.caller.device)
        self.outputs: list[tuple[Any, Any]] | None = None

    def inputs(self, batches: list[Batch]) -> list[Batch]:
        """What the model will run on. It is weighed afterwards, as `augment` may change labels."""
        if self._augment is None:
            return batches
        changed = [_augmented(self._augment, batch.inputs) for batch in batches]
        return [b._replace(prepared=x, inputs=x) for b, x in zip(batches, changed, strict=True)]

    def __call__(self, batches: list[Batch], shares: Shares, undo: Callable[[], None]) -> Losses:
        """The mean losses. `undo` takes back what the passes so far have done to the model."""
        scale, forward = self.strategy.world_size, self.strategy.forward  # DDP takes a mean.
        if len(batches) == 1:
            return self._one(batches[0], shares.weights[0] * scale / shares.total, forward)
        means: Losses = {}
        for batch, weight in zip(batches, shares.weights, strict=True):
            with nullcontext() if batch is batches[-1] else self.strategy.no_sync():
                losses = self._one(batch, weight * scale / shares.total, forward)
            _add(means, losses, weight / (sum(shares.weights) or 1))
        return means

    def _one(
        self, batch: Batch, factor: float, forward: Callable[[Callable[[], Losses]], Losses]
    ) -> Losses:
        def compute() -> Losses:
            output, target, losses = self._supervised(batch.inputs)
            if self.outputs is not None and batch.rows:
                self.outputs.append(detach((output, target)))
            return losses if factor else _zero_losses(output, losses)

        losses = forward(compute)
        loss = losses["loss"] if factor == 1 else losses["loss"] * factor
        try:
            (loss if self.scaler is None else self.scaler.scale(loss)).backward()
        except RuntimeError as error:
            annotate(error)
            raise
        return losses


class BackwardInPieces(Backward):
    """Goes through the pieces, and starts again with smaller ones if memory runs out.

    The ranks meet only after the last piece, so each can have its own number of them.
    """

    def __init__(
        self,
        supervised: Supervised,
        weigher: Weigher,
        strategy: Strategy,
        scaler: torch.GradScaler | None,
        augment: Augment | None,
        epochs: EpochsInPieces,
    ) -> None:
        super().__init__(supervised, weigher, strategy, scaler, augment)
        if wrappers_in(supervised.caller.modules):
            raise TypeError(
                "micro_batch_size cannot work through a DDP wrapper of your own, which needs the "
                "same calls on every rank. Pass the unwrapped model: fit wraps it."
            )
        self._epochs, self._has_warned = epochs, False
        layers = (layer for module in supervised.caller.modules for layer in module.modules())
        self._norms = [layer for layer in layers if is_batch_norm(layer)]

    def inputs(self, batches: list[Batch]) -> list[Batch]:
        self._check_norms([layer for layer in self._norms if layer.training])
        return super().inputs([piece for batch in batches for piece in batch.pieces])

    def __call__(self, batches: list[Batch], shares: Shares, undo: Callable[[], None]) -> Losses:
        while (means := self._attempt(batches, shares)) is None:
            undo()  # Running out during backward leaves a part of that piece's gradients.
            if self.outputs:
                self.outputs.clear()
            batches[:] = super().inputs(self._epochs.reloaded(batches))
            # The other ranks count on this one's share, whatever a random `prepare` has drawn now.
            weights = [float(weight) for weight in self.weigher.weights(batches)]
            ratio = sum(shares.weights) / (sum(weights) or 1)
            shares.weights[:] = [weight * ratio for weight in weights]
        self.strategy.reduce_gradients()
        return means or {"loss": torch.zeros((), device=self._supervised.caller.device)}

    def _attempt(self, pieces: list[Batch], shares: Shares) -> Losses | None:
        means: Losses = {}
        for piece, weight in zip(pieces, shares.weights, strict=True):
            if not piece.rows:
                continue
            try:
                factor = weight * self.strategy.world_size / shares.total
                losses = self._one(piece, factor, lambda compute: compute())
            except (RuntimeError, MemoryError) as error:
                if not self._epochs.halve(piece, error):
                    raise
                return None
            _add(means, losses, weight / (sum(shares.weights) or 1))
        return means

    def _check_norms(self, training: Sequence[nn.Module]) -> None:
        if self.strategy.world_size > 1 and any(type(n) is nn.SyncBatchNorm for n in training):
            raise ValueError(
                "SyncBatchNorm needs every rank to make the same calls, and micro_batch_size gives "
                "each its own number of pieces. Use accumulate=, or put those layers in eval mode."
            )
        if training and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "With micro_batch_size, batch norm in train mode sees one piece at a time, so the "
                "update is not that of the whole batch. Put those layers in eval mode to avoid it.",
                RuntimeWarning,
                stacklevel=2,
            )


def probe_of(supervised: Supervised, augment: Augment | None) -> Callable[[Any], Any]:
    """A forward pass that changes nothing, for the cutter to measure."""

    def probe(inputs: Any) -> Any:
        with EvalMode(supervised.caller.modules), torch.no_grad():
            return supervised(inputs if augment is None else _augmented(augment, inputs))[2]

    return probe


def _augmented(augment: Augment, inputs: Any) -> Any:
    result = augment(inputs)
    if result is None:
        raise TypeError("augment returned None. It must return the batch, with its target.")
    return result


def _add(means: Losses, losses: Losses, fraction: float) -> None:
    for name, loss in losses.items():
        means[name] = means.get(name, 0) + loss.detach() * fraction


def _zero_losses(output: Any, losses: Losses) -> Losses:
    """For a batch that only keeps this rank in step. A mean over no labels is NaN, even times 0."""
    zeros = {name: torch.zeros_like(loss) for name, loss in losses.items()}
    loss = losses["loss"]
    reached = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    terms = [loss] if not reached or loss.isfinite() else reached
    return zeros | {"loss": sum((term.flatten()[:0].sum() for term in terms), zeros["loss"])}
