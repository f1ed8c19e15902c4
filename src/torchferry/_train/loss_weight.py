"""Loss weights: the denominator of a batch's mean loss, by which batches and ranks are weighed."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchferry import rng
from torchferry._base.options import check_callable
from torchferry._batch.collate import concat
from torchferry._batch.digest import digest
from torchferry._batch.placing import Placer, copied
from torchferry._data.blocks import LoaderBatch
from torchferry._data.source import StreamSource
from torchferry._model.compare import agree, rounding_of
from torchferry._model.discovery import find_modules
from torchferry._model.modes import EvalMode
from torchferry._model.probe import probe_context
from torchferry._strategy.ddp import Losses, wrappers_in
from torchferry._train.loss_watch import IGNORED, LossWatch, count_labels
from torchferry._train.micro_batches import MicroBatch
from torchferry._train.supervised import Supervised, is_torch_loss, target_of
from torchferry.models import unwrap

Weigh = Callable[[Any], Any]

# How the losses of parts give that of the whole: as a mean by the denominators that a `LossWatch`
# sees, as a mean by rows, or as their sum. The first that fits is used.
JOINS = ("watched", "rows", "sum")
TRIAL_ROWS = 6
_PROMPTS = ("PROMPT_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING")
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
        self._labels = _labels_of(supervised) if given is None else None
        loss = supervised.loss
        options = loss.keywords if isinstance(loss, functools.partial) else {}
        is_torch = given is None and self._labels is None and is_torch_loss(loss)
        self._reduction = is_torch and getattr(loss, "reduction", options.get("reduction", "mean"))
        self.is_known = bool(given or self._labels or is_torch or loss is None)
        self.joins: dict[str, list[str]] = {}  # By the name of a loss, those not ruled out.
        if self._reduction == "sum":
            self.joins["loss"] = ["sum"]
        self.is_divisible = True  # Until the loss of some rows is seen not to follow from parts.
        self._passes = 0
        self._first: tuple[list[float], int] | None = None  # The loss's denominators, and rows.
        self._first_row: Any = None  # Of a first batch that has no other, to try beside the next.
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
                is_function = callable(self.supervised.loss)
                self._try_on_parts((output, target) if is_function else batch.inputs)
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

    def _try_on_parts(self, batch: Any) -> None:
        """Rule out the joins by which two unequal parts of a few rows do not give their loss."""
        supervised = self.supervised
        is_function = callable(supervised.loss)
        if len(LoaderBatch(batch, has_label=False)) == 1 and self._passes <= 2:
            self._first_row = copied(batch) if self._passes == 1 else self._first_row
            batch = concat([self._first_row, batch])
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


class _Labels:
    """The denominator of a cross-entropy: the labels that are not ignored, or their class weights.

    `options` has the loss's `ignore_index` and `weight`, which a callback may replace.
    """

    def __init__(self, options: Any, is_shifted: bool = False) -> None:
        self._options = options
        self._is_shifted = is_shifted
        # Fetching the class weights for each batch would wait for the device.
        self.on_host = functools.lru_cache(1)(lambda w: w.detach().to("cpu", torch.float32))

    def counts_each(self, targets: Any) -> bool:
        """Whether each of these targets counts once. Only a vector is small enough to be read."""
        is_plain = self._options.weight is None and not self._is_shifted and targets.ndim == 1
        return is_plain and not (targets == self._options.ignore_index).any()

    def count(self, target: Tensor, batch: Any) -> float | Tensor:
        if self._is_shifted:  # Each position predicts the next, unless the caller has shifted them.
            shifted = batch.get("shift_labels") if isinstance(batch, Mapping) else None
            target = target[..., 1:] if shifted is None else shifted
        classes = self._options.weight
        if classes is not None and target.is_cpu:
            classes = self.on_host(classes)
        return count_labels(target, self._options.ignore_index, classes)


def _options(**given: Any) -> SimpleNamespace:
    """Return the options of a cross-entropy, with torch's defaults."""
    defaults = {"ignore_index": IGNORED, "weight": None, "reduction": "mean"}
    return SimpleNamespace(**defaults | given)


def _labels_of(supervised: Supervised) -> _Labels | None:
    """Return the denominator of the loss, if it is known to be a cross-entropy."""
    loss = supervised.loss
    if isinstance(loss, str):
        return _labels_of_transformer(supervised.caller.model)
    options = _options()
    if isinstance(loss, functools.partial):
        options = _options(**loss.keywords)
        loss = loss.func
    if getattr(type(loss), "forward", None) in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward):
        return _Labels(loss) if getattr(loss, "reduction", None) == "mean" else None
    is_known = loss in (functional.cross_entropy, functional.nll_loss)
    return _Labels(options) if is_known and options.reduction == "mean" else None


def _labels_of_transformer(model: object) -> _Labels | None:
    """Return the denominator of a Hugging Face model's own loss, also under an adapter of peft."""
    transformers = sys.modules.get("transformers.modeling_utils")
    if transformers is None or not isinstance(model, nn.Module):
        return None
    inner: Any = unwrap(model)
    has_prompt = False
    if type(inner).__module__.startswith("peft."):
        # A learnt prompt stands before the row, whose first label is then predicted too.
        adapter = getattr(inner, "active_peft_config", None)
        has_prompt = getattr(adapter, "peft_type", None) in _PROMPTS
        inner = next(m for m in inner.modules() if isinstance(m, transformers.PreTrainedModel))
    if not isinstance(inner, transformers.PreTrainedModel):
        return None
    config = inner.config
    if hasattr(config, "ctc_loss_reduction"):  # Its labels are padded with -100, but not counted.
        return None
    # The decoders that were cut from a model such as BART expect labels that are shifted already.
    has_encoder = getattr(config, "is_encoder_decoder", False) or hasattr(config, "encoder_layers")
    is_causal = inner.can_generate() and not (has_encoder or hasattr(config, "decoder_layers"))
    ignored = getattr(config, "semantic_loss_ignore_index", IGNORED)
    return _Labels(_options(ignore_index=ignored), is_shifted=is_causal and not has_prompt)
