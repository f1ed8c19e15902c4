"""`Shares`: what each micro-batch counts for in an update."""

from typing import Any

from torch import Tensor

from torchferry._data.source import StreamSource
from torchferry._strategy import Strategy
from torchferry._strategy.ddp import Losses
from torchferry._train.loss_weight import JOINS, LossWeight
from torchferry._train.micro_batches import MicroBatch


class Shares:
    """Weighs the micro-batches of a step, so that all ranks make the update of one whole batch.

    `source` is the training data, if its batches reach the loss unchanged. Where its targets show
    that every batch weighs its rows, no batch is looked at, and ranks need not add up weights.
    `may_join` says that a step may have several micro-batches, on this rank or on all.
    """

    def __init__(
        self, weigh: LossWeight, source: StreamSource | None, strategy: Strategy, may_join: bool
    ) -> None:
        self._weigh = weigh
        self._source = source
        self._strategy = strategy
        self._may_join = may_join
        self._is_watched = may_join and not weigh.is_known
        self._epoch = -1
        self._weighs_rows = False  # In that epoch, on all ranks.
        self._unit: float | None = None  # Of a watched loss: the weight of a row in the first pass.
        self._planned = self.total = 0.0  # The step's weight on all ranks, before and after it.

    def plan(self, micro_batches: list[MicroBatch], epoch: int, may_defer: bool) -> None:
        """Set the `weight` and `share` of each micro-batch, and `total`.

        With `may_defer`, a weight that is on the device and is the step's only one stays there.
        """
        strategy = self._strategy
        weigh = self._weigh
        if epoch != self._epoch:  # Each epoch, since a callback may write labels into the data.
            self._epoch = epoch
            is_rows = weigh.is_always_rows(self._source, self._may_join)
            self._weighs_rows = not strategy.all_reduce([not is_rows])[0]
        if not self._may_join:  # Its share is all.
            (only,) = micro_batches
            only.weight = only.rows if self._weighs_rows else weigh(only)
            is_deferred = may_defer and isinstance(only.weight, Tensor)
            self.total = 1.0 if is_deferred else float(only.weight)
            return
        for each in micro_batches:
            each.weight = each.rows if self._weighs_rows else float(weigh(each))
        totals: list[Any] = [each.total_rows for each in micro_batches]
        if not self._weighs_rows or None in totals:
            totals = strategy.all_reduce([sum(each.weight for each in micro_batches)])
        self._planned = self.total = sum(totals)
        self._unit = None
        for each in micro_batches:
            each.share = self._share(each.weight)

    def plan_again(self, micro_batches: list[MicroBatch], weight: float) -> None:
        """Weigh micro-batches that were loaded again, so that together they keep `weight`."""
        # The other ranks count on this one's weight, whatever a random `prepare` has drawn now.
        weights = [float(self._weigh(each)) for each in micro_batches]
        for each, own in zip(micro_batches, weights, strict=True):
            each.weight = own * (weight / (sum(weights) or 1))
            each.share = self._share(each.weight)

    def _share(self, weight: float) -> float:
        ranks = self._strategy.world_size  # DDP takes a mean.
        if self._weigh.is_sum():
            return ranks if weight else 0
        return weight * ranks / (self._planned or 1)

    def forward(self, batch: MicroBatch) -> tuple[Any, Any, Losses]:
        """Run the forward pass, and weigh the micro-batch anew if only that shows its weight."""
        weigh = self._weigh
        if not self._is_watched:
            return weigh.supervised(batch.inputs)
        output, target, losses, weights = weigh.score(batch)
        batch.weight = weights["loss"]
        if self._unit is None:  # Counted in rows, the shares stay near 1, as float16 needs.
            unit = batch.weight / (batch.rows or 1)
            own = JOINS.index(weigh.joins["loss"][0])
            unit, join = self._strategy.all_reduce([unit, own], largest=True)
            self._unit = 1.0 if join or not unit else unit
            if join != own:  # Another rank's rows have shown more.
                weigh.joins["loss"] = list(JOINS[int(join) :])
                batch.weight = batch.rows
        batch.share = self._share(batch.weight / self._unit)
        return output, target, losses

    def correct(self, micro_batches: list[MicroBatch], weights: list[Tensor]) -> None:
        """After the last backward pass, scale the gradients to the weights that were seen."""
        if not self._is_watched:
            return
        assert self._unit is not None
        own = sum(each.weight for each in micro_batches)
        seen, passes = self._strategy.all_reduce([own, len(micro_batches)])
        if passes > 1:
            self._weigh.check_is_divisible(
                "To average the losses of the parts all the same, give "
                "loss_weight=lambda batch: len(batch[1])."
            )
        self.total = self._planned if seen else 0.0
        for each in micro_batches:  # In the epoch's mean the step counts by its rows, as if whole.
            each.weight *= self._planned / (seen or 1)
        factor = self._planned * self._unit / (seen or 1)
        if factor != 1 and not self._weigh.is_sum():
            for weight in weights:
                if weight.grad is not None:
                    weight.grad *= factor

    def losses(self, micro_batches: list[MicroBatch], passes: list[Losses]) -> tuple[Any, Any]:
        """Return this rank's losses and its weight. Their mean over the ranks is the step's."""
        if not self._may_join:
            return passes[0], micro_batches[0].weight
        weight = sum(each.weight for each in micro_batches)
        joined: dict[str, Any] = {"loss": 0.0}
        for micro_batch, losses in zip(micro_batches, passes, strict=True):
            for name, loss in losses.items():
                part = self.total if self._weigh.is_sum(name) else micro_batch.weight
                joined[name] = joined.get(name, 0) + loss.detach() * (part / (weight or 1))
        return joined, weight
