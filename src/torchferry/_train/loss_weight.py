"""Loss weights: the denominator of a batch's mean loss, by which batches and ranks are weighed."""

import functools
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchferry._base.options import check_callable
from torchferry._batch.placing import Placer
from torchferry._data.source import StreamSource
from torchferry._strategy import ALONE, Strategy
from torchferry._train.micro_batches import MicroBatch
from torchferry._train.supervised import Supervised, target_of
from torchferry.models import unwrap

Weigh = Callable[[Any], Any]

_IGNORED = -100
_SHORT = 1024  # Up to this many labels, a list beats NumPy.
_PROMPTS = ("PROMPT_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING")
_on_host = Placer(None)


class LossWeight:
    """Weighs a batch by the user's function, else by its labels if the loss is known, else by rows.

    `source` is the training data, if its batches reach the loss unchanged. Where its targets show
    that every batch weighs its rows, no batch is looked at, and ranks need not add up weights.
    """

    def __init__(
        self,
        supervised: Supervised,
        given: Weigh | None,
        source: StreamSource | None = None,
        strategy: Strategy = ALONE,
    ) -> None:
        check_callable(loss_weight=given)
        self._given = given
        self._loss = supervised.loss
        self._source = source
        self._strategy = strategy
        self._is_on_host = supervised.caller.device in (None, torch.device("cpu"))
        self._labels = _labels_of(supervised) if given is None else None
        self._may_warn = supervised.loss is not None and not _is_ctc(supervised.caller.model)
        self._epoch = -1
        self._weighs_rows = False  # In that epoch, on all ranks.

    def weigh_step(self, micro_batches: list[MicroBatch], epoch: int, may_defer: bool) -> float:
        """Set the `weight` and `share` of each micro-batch, and return the weight on all ranks.

        With `may_defer`, a weight that is on the device and is the step's only one stays there.
        """
        strategy = self._strategy
        if epoch != self._epoch:  # Each epoch, since a callback may write labels into the data.
            self._epoch = epoch
            self._weighs_rows = not strategy.all_reduce([not self._all_weigh_rows()])[0]
        if len(micro_batches) == 1 and strategy.world_size == 1:  # Its share is all.
            (only,) = micro_batches
            only.weight = only.rows if self._weighs_rows else self(only)
            if isinstance(only.weight, Tensor) and may_defer:
                return 1.0
            return float(only.weight)
        for each in micro_batches:
            each.weight = each.rows if self._weighs_rows else float(self(each))
        is_rows = self._weighs_rows or (self._given is None and self._labels is None)
        totals: list[Any] = [each.total_rows for each in micro_batches]
        if not (is_rows and totals) or None in totals:
            totals = strategy.all_reduce([sum(each.weight for each in micro_batches)])
        total: float = sum(totals)
        for each in micro_batches:
            each.share = each.weight * strategy.world_size / (total or 1)  # DDP takes a mean.
        return total

    def weigh_again(self, micro_batches: list[MicroBatch], weight: float, total: float) -> None:
        """Weigh micro-batches that were loaded again, so that together they keep `weight`."""
        # The other ranks count on this one's weight, whatever a random `prepare` has drawn now.
        weights = [float(self(each)) for each in micro_batches]
        ratio = weight / (sum(weights) or 1)
        total = weight if self._strategy.world_size == 1 else total
        for each, own in zip(micro_batches, weights, strict=True):
            each.weight = own * ratio
            each.share = each.weight * self._strategy.world_size / (total or 1)

    def _all_weigh_rows(self) -> bool:
        """Whether every batch of the source's column of targets weighs as much as it has rows."""
        targets = None if self._source is None else self._source.targets()
        if self._labels is not None:
            self._labels.on_host.cache_clear()  # A callback may have changed the class weights.
        if self._given is not None or targets is None:
            return False
        is_tensor = isinstance(targets, Tensor)
        if is_tensor and targets.layout is not torch.strided:
            return False
        if targets.is_floating_point() if is_tensor else targets.dtype.kind == "f":
            return self._labels is None
        # Only a vector is small enough to be read each epoch.
        return targets.ndim == 1 and (self._labels or _Labels(_options())).counts_each(targets)

    def __call__(self, batch: MicroBatch) -> float | Tensor:
        """Return the weight. It is a tensor only if the targets were on the device already."""
        if not batch.rows or not (self._given or self._labels or self._may_warn):
            return batch.rows
        on_host = batch.inputs if self._is_on_host else _on_host(batch.prepared)
        if self._given is not None:
            return _checked(self._given(on_host))
        target = target_of(on_host, self._loss)
        if not isinstance(target, Tensor) or target.layout is not torch.strided:
            return batch.rows
        if self._labels is not None:
            weight = self._labels.count(target, on_host)
            return batch.rows if weight is None else weight
        if _has_ignored_labels(target):
            self._may_warn = False
            warnings.warn(
                "The targets hold -100, which usually marks ignored labels, but batches are "
                "weighed by their rows, so means and accumulated updates depend on the batching. "
                "Give loss_weight=, a function of the batch that counts the labels in use.",
                stacklevel=2,
            )
        return batch.rows


def _has_ignored_labels(target: Tensor) -> bool:
    """Whether the targets hold -100, and no other negative number."""
    if not target.is_cpu or target.dtype not in (torch.int64, torch.int32):
        return False
    return _IGNORED in target and bool((target[target < 0] == _IGNORED).all())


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
        """Whether each of these targets counts once."""
        is_plain = self._options.weight is None and not self._is_shifted
        return is_plain and not (targets == self._options.ignore_index).any()

    def count(self, target: Tensor, batch: Any) -> float | Tensor | None:
        """Return the denominator, or `None` if it is the rows."""
        ignored = self._options.ignore_index
        classes = self._options.weight
        if target.is_floating_point():  # Probabilities: the mean is over all but the class axis.
            return target.numel() / target.shape[1] if target.ndim > 2 else None
        if self._is_shifted:  # Each position predicts the next, unless the caller has shifted them.
            shifted = batch.get("shift_labels") if isinstance(batch, Mapping) else None
            target = target[..., 1:] if shifted is None else shifted
        if classes is None and target.is_cpu and target.dtype is torch.int64:
            # Both are quicker than torch, which shows in the step of a small model.
            if target.ndim == 1 and target.shape[0] <= _SHORT:
                return target.shape[0] - target.tolist().count(ignored)
            return int(np.count_nonzero(target.numpy() != ignored))
        used = target.long() != ignored
        if classes is not None:
            # A label that is out of range is for the loss itself to refuse.
            labels = target.long().clamp(0, len(classes) - 1)
            used = self.on_host(classes).to(target.device)[labels] * used
        weight: Tensor = used.sum()
        return weight.item() if weight.is_cpu else weight


def _options(**given: Any) -> SimpleNamespace:
    """Return the options of a cross-entropy, with torch's defaults."""
    defaults = {"ignore_index": _IGNORED, "weight": None, "reduction": "mean"}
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
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and loss.reduction == "mean":
        if type(loss).forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward):
            return _Labels(loss)
        if loss.weight is not None or loss.ignore_index != _IGNORED:
            warnings.warn(
                f"{type(loss).__name__} has class weights or an ignored label, but a forward of "
                "its own, so batches are weighed by their rows. Give loss_weight=.",
                stacklevel=4,
            )
    is_known = loss in (functional.cross_entropy, functional.nll_loss)
    return _Labels(options) if is_known and options.reduction == "mean" else None


def _labels_of_transformer(model: object) -> _Labels | None:
    """Return the denominator of a Hugging Face model's own loss, also under an adapter of peft."""
    transformers = sys.modules.get("transformers.modeling_utils")
    if transformers is None or not isinstance(model, nn.Module) or _is_ctc(model):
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
    # The decoders that were cut from a model such as BART expect labels that are shifted already.
    has_encoder = getattr(config, "is_encoder_decoder", False) or hasattr(config, "encoder_layers")
    is_causal = inner.can_generate() and not (has_encoder or hasattr(config, "decoder_layers"))
    ignored = getattr(config, "semantic_loss_ignore_index", _IGNORED)
    return _Labels(_options(ignore_index=ignored), is_shifted=is_causal and not has_prompt)


def _is_ctc(model: object) -> bool:
    """Whether the model's loss is CTC: a mean over rows, though its labels are padded with -100."""
    inner = unwrap(model) if isinstance(model, nn.Module) else None
    return hasattr(getattr(inner, "config", None), "ctc_loss_reduction")
