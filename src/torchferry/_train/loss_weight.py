"""How batches and ranks are weighed, so that together they give the loss of all their rows."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchferry import rng
from torchferry._base.options import check_callable
from torchferry._batch.collate import concat
from torchferry._batch.digest import digest
from torchferry._batch.placing import Placer, copied
from torchferry._data.blocks import LoaderBatch
from torchferry._data.source import StreamSource
from torchferry._model.discovery import find_modules
from torchferry._model.modes import EvalMode
from torchferry._model.probe import agree, probe_context, rounding_of
from torchferry._strategy import Strategy
from torchferry._strategy.ddp import Losses, wrappers_in
from torchferry._train.denominators import LossWatch, labels_of, options_of
from torchferry._train.epochs import MicroBatch
from torchferry._train.supervised import Supervised, is_torch_loss, target_of

Weigh = Callable[[Any], Any]

# How the losses of parts give that of the whole: as a mean by the denominators that a `LossWatch`
# sees, as a mean by rows, or as their sum. The first that fits is used.
JOINS = ("watched", "rows", "sum")
TRIAL_ROWS = 6
_on_host = Placer(None)


class Scored(NamedTuple):
    """What a forward pass gave, with the weight of each of its losses."""

    output: Any
    target: Any
    losses: Losses
    weights: dict[str, float]


class LossWeight:
    """Weighs a batch by the user's function, else as its loss is known or is seen to weigh it."""

    def __init__(self, supervised: Supervised, given: Weigh | None) -> None:
        check_callable(loss_weight=given)
        self.supervised = supervised
        self._given = given
        self._is_on_host = supervised.caller.device in (None, torch.device("cpu"))
        loss = supervised.loss
        self._labels = labels_of(loss, supervised.caller.model) if given is None else None
        is_torch = given is None and self._labels is None and is_torch_loss(loss)
        self._reduction = getattr(options_of(loss), "reduction", "mean") if is_torch else None
        self.is_known = bool(given or self._labels or is_torch or loss is None)
        self.joins: dict[str, list[str]] = {}  # By the name of a loss, those not ruled out.
        if self._reduction == "sum":
            self.joins["loss"] = ["sum"]
        self.is_divisible = True  # Until the loss of some rows is seen not to follow from parts.
        self._passes = 0
        self._first: tuple[list[float], int] | None = None  # The loss's denominators, and rows.
        self._first_row: Any = None
        self.modules = [*supervised.caller.modules, *find_modules(loss)]

    def __call__(self, batch: MicroBatch) -> float | Tensor:
        """Return the weight that shows before the forward pass: a tensor if it is on a device."""
        if not batch.rows or not (self._given or self._labels or self._reduction == "mean"):
            return batch.rows
        on_host = batch.inputs if self._is_on_host else _on_host(batch.prepared)
        if self._given is not None:
            return _checked(self._given(on_host))
        target = target_of(on_host, self.supervised.loss)
        if not isinstance(target, Tensor) or target.layout is not torch.strided:
            return batch.rows
        return target.numel() if self._labels is None else self._labels.count(target, on_host)

    def is_always_rows(self, source: StreamSource | None, may_join: bool) -> bool:
        """Whether every batch of the source can count by its rows, without a look at it."""
        if not (self._given or self._labels or (may_join and self._reduction == "mean")):
            return True
        targets = None if source is None else source.targets()
        if self._labels is not None:
            self._labels.on_host.cache_clear()  # A callback may have changed the class weights.
        if self._given is not None or targets is None:
            return False
        return self._labels is None or self._labels.counts_each(targets)

    def is_sum(self, name: str = "loss") -> bool:
        return self.joins.get(name, [])[:1] == ["sum"]

    def score(self, batch: MicroBatch) -> Scored:
        """Run the forward pass. An unknown loss is watched, and now and then tried on parts."""
        if self.is_known:
            weight = float(self(batch))
            output, target, losses = self.supervised(batch.inputs)
            return Scored(output, target, losses, dict.fromkeys(losses, weight))
        watch = LossWatch()
        output, target, losses = self.supervised(batch.inputs, watch)
        self._passes += 1
        seen = {name: watch.denominators(loss) for name, loss in losses.items()}
        # A loss of zero over one item may be one over none, as in `total / max(count, 1)`.
        is_in_doubt = seen.get("loss") == [1] and not losses["loss"].item()
        if self._passes.bit_count() == 1 or is_in_doubt:
            with self._without_trace(), suppress(Exception):  # It may not run on fewer rows.
                tried = (output, target) if callable(self.supervised.loss) else batch.inputs
                self._try_on_parts(tried)
                self._try_beside_another(tried)
        weights = {name: self._weight(name, losses[name], seen[name], batch.rows) for name in seen}
        return Scored(output, target, losses, weights)

    def _weight(self, name: str, loss: Tensor, denominators: list[float], rows: int) -> float:
        joins = self.joins.setdefault(name, list(JOINS))
        if joins[0] == "watched" and not denominators:
            if name == "loss" and self._first and not loss.item():
                return 0  # It has had a mean, and now has nothing to take one over.
            joins = self.joins[name] = joins[1:] or ["rows"]
        if name == "loss" and rows and any(denominators):
            self._check_ratios(denominators, rows)
        return denominators[0] if joins[0] == "watched" and rows else rows

    def _check_ratios(self, denominators: list[float], rows: int) -> None:
        """One weight serves a loss only if each of its denominators stays in proportion to it."""
        earlier, earlier_rows = self._first = self._first or (denominators, rows)
        if len(earlier) != len(denominators):
            return
        is_watched = self.joins["loss"][0] == "watched"
        weight, earlier_weight = (
            (denominators[0], earlier[0]) if is_watched else (rows, earlier_rows)
        )
        for now, before in zip(denominators, earlier, strict=True):
            is_constant = not is_watched and now == before  # As in a mean over columns.
            is_in_proportion = math.isclose(now * earlier_weight, before * weight, rel_tol=1e-4)
            self.is_divisible &= is_constant or is_in_proportion

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        """Keep the random state, and what the modules carry from call to call in attributes."""
        with probe_context(), EvalMode(self.modules), torch.no_grad(), ExitStack() as undo:
            for layer in (layer for module in self.modules for layer in module.modules()):
                undo.callback(vars(layer).update, dict(vars(layer)))
            yield

    def _try_beside_another(self, batch: Any) -> None:
        """Copies of one row show little, so a batch of one is also tried with the first such."""
        if len(LoaderBatch(batch, has_label=False)) != 1:
            return
        if self._first_row is None:
            self._first_row = copied(batch)
        else:
            self._try_on_parts(concat([self._first_row, batch]))

    def _try_on_parts(self, batch: Any) -> None:
        """Rule out the joins by which two unequal parts of a few rows do not give their loss."""
        supervised = self.supervised
        is_function = callable(supervised.loss)
        source = LoaderBatch(batch, has_label=False)
        # A DDP wrapper needs the same calls on every rank.
        if not source.can_split() or (not is_function and wrappers_in(self.modules)):
            return
        rows = np.sort(np.resize(np.arange(len(source)), TRIAL_ROWS))
        before = digest(rng.state())
        parts = [source.take(part) for part in (rows, rows[:2], rows[2:])]
        with LossWatch() as watch:
            whole, first, second = (
                supervised.losses(*part) if is_function else supervised(part)[2] for part in parts
            )
        if digest(rng.state()) != before:  # A loss that samples shows nothing.
            return
        tolerance = rounding_of(self.modules, supervised.caller.autocast)
        tolerance /= 5 if is_function else 1  # The model's outputs are then the very same.
        for name, loss in whole.items():
            pair = first[name], second[name]
            joins = self.joins.get(name, list(JOINS))
            total, *seen = (sum(watch.denominators(each)[:1]) for each in (loss, *pair))
            weights = {"rows": [2.0, TRIAL_ROWS - 2], "sum": None}
            if math.isclose(total, sum(seen), rel_tol=tolerance, abs_tol=1e-4):
                weights["watched"] = seen
            fit = [
                j for j in joins if j in weights and is_joined(loss, pair, weights[j], tolerance)
            ]
            is_settled = "sum" not in joins or joins == ["sum"]  # Batches were weighed by it.
            if not fit or (is_settled and joins[0] not in fit):
                self.is_divisible &= name != "loss"
                fit = joins if is_settled else ["rows"]
            self.joins[name] = fit

    def check_is_divisible(self, cure: str) -> None:
        if not self.is_divisible:
            raise ValueError(
                "The loss of a batch is neither the mean nor the sum of the losses of its parts, "
                "so the result would depend on how the rows are divided. It may compare rows, as a "
                "contrastive or a Dice loss does, or add up means over different things. If it is "
                f"a mean, give its denominator as loss_weight=. {cure}"
            )


def is_joined(whole: Tensor, parts: Any, weights: list[float] | None, tolerance: float) -> bool:
    """Whether a loss is the weighted mean of its parts, or with no `weights` their sum."""
    values = [part.item() for part in parts]
    shares = [1.0, 1.0] if weights is None else [each / (sum(weights) or 1) for each in weights]
    joined = sum(value * share for value, share in zip(values, shares, strict=True) if share)
    if not math.isfinite(joined + whole.item()):
        return True
    return agree(np.array([whole.item(), *values]), np.array([joined, *values]), tolerance)


def _checked(weight: Any) -> float | Tensor:
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_cpu:
        return weight.detach().reshape(())
    try:
        number = float(weight)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"loss_weight gave {weight!r:.60}, but must give one number of 0 or more.")
    return number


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
