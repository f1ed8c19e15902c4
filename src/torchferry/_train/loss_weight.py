"""Loss weights: the denominator of a batch's mean loss, by which batches and ranks are weighed."""

import functools
import math
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchferry._base.options import check_callable
from torchferry._batch.placing import Placer
from torchferry._data.epochs import Batch
from torchferry._data.source import StreamSource
from torchferry._strategy import ALONE, Strategy
from torchferry._train.supervised import Supervised, target_of
from torchferry.models import unwrap

Weigh = Callable[[Any], Any]
Weight = float | Tensor
"""It is a tensor only for targets that were on the device already, to spare a wait."""

_IGNORED = -100
_PROMPTS = ("PROMPT_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING")
_on_host = Placer(None)


class Shares(NamedTuple):
    """The weight of each of a step's batches on this rank, and that of all on all ranks.

    One batch alone needs no weight to be trained on, so one that is on the device stays `unread`
    until the step's only wait.
    """

    weights: list[float]
    total: float
    unread: Tensor | None = None


class Weigher:
    """Weighs the batches of one stream, without looking at them if all weigh their rows."""

    def __init__(
        self, weigh: "LossWeight", source: StreamSource | None, strategy: Strategy = ALONE
    ) -> None:
        self._weigh, self._source, self._strategy = weigh, source, strategy
        self._epoch, self._weighs_rows = -1, False

    def shares(self, batches: Sequence[Batch], epoch: int, may_defer: bool = False) -> Shares:
        if epoch != self._epoch:  # Each epoch, since a callback may write labels into the data.
            targets = self._source and self._source.targets()
            (doubts,) = self._strategy.all_reduce([not self._weigh.is_rows(targets)])
            self._epoch, self._weighs_rows = epoch, not doubts
        if self._weighs_rows and len(batches) == 1 and (total := batches[0].total) is not None:
            return Shares([batches[0].rows], total)
        totals = [batch.total for batch in batches]
        weights = self.weights(batches)
        is_alone = len(batches) == 1 and self._strategy.world_size == 1
        if may_defer and is_alone and isinstance(weights[0], Tensor):
            return Shares([1.0], 1.0, weights[0])
        numbers = [weight.item() if isinstance(weight, Tensor) else weight for weight in weights]
        if (self._weighs_rows or self._weigh.is_always_rows) and None not in totals:
            return Shares(numbers, sum(filter(None, totals)))
        return Shares(numbers, self._strategy.all_reduce([sum(numbers)])[0])

    def weights(self, batches: Sequence[Batch]) -> list[Weight]:
        if self._weighs_rows:
            return [batch.rows for batch in batches]
        return [self._weigh(batch.prepared, batch.inputs, batch.rows) for batch in batches]


class LossWeight:
    """The user's function if there is one, else the true one where it is known, else the rows."""

    def __init__(self, supervised: Supervised, given: Weigh | None = None) -> None:
        check_callable(loss_weight=given)
        self._given, self._loss = given, supervised.loss
        self._is_on_host = supervised.caller.device in (None, torch.device("cpu"))
        self._known = _denominator_of(supervised) if given is None else None
        self._has_warned = supervised.loss is None
        self.is_always_rows = given is None and self._known is None

    def is_rows(self, targets: Any) -> bool:
        """Whether every batch of this column of targets weighs as much as it has rows."""
        if self._given is not None or targets is None:
            return False
        is_tensor = isinstance(targets, Tensor)
        if is_tensor and targets.layout is not torch.strided:
            return False
        if targets.is_floating_point() if is_tensor else targets.dtype.kind == "f":
            return self._known is None
        # Only a vector is small enough to be read each epoch.
        return targets.ndim == 1 and (self._known or _Labels()).counts_each(targets)

    def __call__(self, prepared: Any, inputs: Any, rows: int) -> Weight:
        """`prepared` is the batch on the host, and `inputs` is the same on the device."""
        if not rows:
            return 0.0
        if self._given is not None:
            return _checked(self._given(inputs if self._is_on_host else _on_host(prepared)))
        if self._known is None and self._has_warned:
            return rows
        batch = inputs if self._is_on_host else _on_host(prepared)
        target = target_of(batch, self._loss)
        if not isinstance(target, Tensor) or target.layout is not torch.strided:
            return rows
        if self._known is not None:
            weight = self._known(target, batch)
            return rows if weight is None else weight
        if _has_ignored_labels(target):
            self._has_warned = True
            warnings.warn(
                "The targets hold -100, which usually marks ignored labels, but batches are "
                "weighed by their rows, so means and accumulated updates depend on the batching. "
                "Give loss_weight=, a function of the batch that counts the labels in use.",
                stacklevel=2,
            )
        return rows


def _has_ignored_labels(target: Tensor) -> bool:
    """Among other negative numbers, -100 is only a value."""
    if not target.is_cpu or target.dtype not in (torch.int64, torch.int32):
        return False
    return _IGNORED in target and bool((target[target < 0] == _IGNORED).all())


def _checked(weight: Any) -> Weight:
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
    """The denominator of a cross-entropy: the labels that are not ignored, or their weights."""

    def __init__(
        self, ignored: int = _IGNORED, classes: Tensor | None = None, is_shifted: bool = False
    ) -> None:
        self._is_shifted = is_shifted
        self._set(ignored, classes)

    def _set(self, ignored: int, classes: Tensor | None) -> None:
        self._ignored, self._given = ignored, classes
        self._classes = None if classes is None else classes.detach().to("cpu", torch.float32)

    def counts_each(self, targets: Any) -> bool:
        is_plain = self._classes is None and not self._is_shifted
        return is_plain and not (targets == self._ignored).any()

    def __call__(self, target: Tensor, batch: Any) -> Weight | None:
        if target.is_floating_point():  # Probabilities: the mean is over all but the class axis.
            return target.numel() / target.shape[1] if target.ndim > 2 else None
        if self._is_shifted:  # Each position predicts the next, unless the caller has shifted them.
            shifted = batch.get("shift_labels") if isinstance(batch, Mapping) else None
            target = target[..., 1:] if shifted is None else shifted
        if self._classes is None and target.is_cpu and target.dtype is torch.int64:
            return int(np.count_nonzero(target.numpy() != self._ignored))  # Quicker than torch.
        used = target.long() != self._ignored
        if self._classes is not None:
            # A label that is out of range is for the loss itself to refuse.
            labels = target.long().clamp(0, len(self._classes) - 1)
            used = self._classes.to(target.device)[labels] * used
        weight = used.sum()
        return weight.item() if weight.is_cpu else weight


class _LabelsOfModule(_Labels):
    """Follows a loss module, whose class weights a callback may replace."""

    def __init__(self, loss: nn.CrossEntropyLoss | nn.NLLLoss) -> None:
        super().__init__(loss.ignore_index, loss.weight)
        self._loss = loss

    def counts_each(self, targets: Any) -> bool:
        self._set(self._loss.ignore_index, self._loss.weight)
        return super().counts_each(targets)

    def __call__(self, target: Tensor, batch: Any) -> Weight | None:
        if self._loss.weight is not self._given or self._loss.ignore_index != self._ignored:
            self._set(self._loss.ignore_index, self._loss.weight)
        return super().__call__(target, batch)


def _denominator_of(supervised: Supervised) -> _Labels | None:
    loss = supervised.loss
    if isinstance(loss, str):
        return _of_transformer(supervised.caller.model)
    options: Mapping[str, Any] = {}
    if isinstance(loss, functools.partial):
        options, loss = loss.keywords, loss.func
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and loss.reduction == "mean":
        if type(loss).forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward):
            return _LabelsOfModule(loss)
        if loss.weight is not None or loss.ignore_index != _IGNORED:
            warnings.warn(
                f"{type(loss).__name__} has class weights or an ignored label, but a forward of "
                "its own, so batches are weighed by their rows. Give loss_weight=.",
                stacklevel=4,
            )
    if loss not in (functional.cross_entropy, functional.nll_loss):
        return None
    if options.get("reduction", "mean") != "mean":
        return None
    return _Labels(options.get("ignore_index", _IGNORED), options.get("weight"))


def _of_transformer(model: object) -> _Labels | None:
    """A Hugging Face model's own loss, also under an adapter of peft."""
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
    if hasattr(config, "ctc_loss_reduction"):
        return _Rows()
    # The decoders that were cut from a model such as BART expect labels that are shifted already.
    has_encoder = getattr(config, "is_encoder_decoder", False) or hasattr(config, "encoder_layers")
    is_causal = inner.can_generate() and not (has_encoder or hasattr(config, "decoder_layers"))
    ignored = getattr(config, "semantic_loss_ignore_index", _IGNORED)
    return _Labels(ignored, is_shifted=is_causal and not has_prompt)


class _Rows(_Labels):
    """CTC is a mean over rows, though its labels are padded with -100."""

    def __call__(self, target: Tensor, batch: Any) -> None:
        return None
