"""The denominator of a mean loss: counted beforehand for a cross-entropy, and else watched."""

import functools
import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchferry.models import unwrap

_DEFAULTS = {"ignore_index": -100, "weight": None, "reduction": "mean"}
_CROSS_ENTROPIES = (
    functional.cross_entropy,
    functional.nll_loss,
    nn.CrossEntropyLoss.forward,
    nn.NLLLoss.forward,
)
_PROMPTS = ("PROMPT_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING")
_SHORT = 1024  # Up to this many labels, a list beats NumPy.


def count_labels(target: Tensor, ignored: int, class_weights: Tensor | None) -> float | Tensor:
    """Return the denominator of a cross-entropy. It is a tensor if the target is on a device."""
    if class_weights is None and target.dtype is torch.int64 and target.is_cpu:
        # Both are quicker than torch, which shows in the step of a small model.
        if len(shape := target.shape) == 1 and shape[0] <= _SHORT:
            return shape[0] - target.tolist().count(ignored)
        return int(np.count_nonzero(target.numpy() != ignored))
    if target.is_floating_point():  # Probabilities: the mean is over all but the class axis.
        return target.numel() / (target.shape[1] if target.ndim > 1 else 1)
    used = target.long() != ignored
    if class_weights is not None:
        # A label that is out of range is for the loss itself to refuse.
        labels = target.long().clamp(0, len(class_weights) - 1)
        used = class_weights.detach().to(target.device, torch.float32)[labels] * used
    weight = used.sum()
    return weight.item() if weight.is_cpu else weight


class Labels:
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


def labels_of(loss: Any, model: object) -> Labels | None:
    """Return the denominator of the loss, if it is known to be a mean cross-entropy."""
    if isinstance(loss, str):
        return _labels_of_transformer(model)
    function = loss.func if isinstance(loss, functools.partial) else loss
    is_known = getattr(type(function), "forward", function) in _CROSS_ENTROPIES
    options = options_of(loss)
    return Labels(options) if is_known and options.reduction == "mean" else None


def options_of(loss: Any) -> Any:
    """Return what holds the options of one of torch's losses: its module, or else its keywords."""
    function, keywords = loss, {}
    if isinstance(loss, functools.partial):
        function, keywords = loss.func, loss.keywords
    return function if isinstance(function, nn.Module) else SimpleNamespace(**_DEFAULTS | keywords)


def _labels_of_transformer(model: object) -> Labels | None:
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
    options = SimpleNamespace(**_DEFAULTS)
    options.ignore_index = getattr(config, "semantic_loss_ignore_index", options.ignore_index)
    return Labels(options, is_shifted=is_causal and not has_prompt)


class LossWatch(TorchFunctionMode):
    """Follows each single number that is computed within the block back to the means that gave it.

    >>> values = torch.arange(5.0)
    >>> with LossWatch() as watch:
    ...     loss = 0.5 * values[values > 1].mean()
    >>> watch.denominators(loss)
    [3]
    """

    def __init__(self) -> None:
        super().__init__()
        # By `id`, which holding the tensor reserves. A sum that is yet to be divided has none.
        self._denominators: dict[int, tuple[Tensor, list[Any]]] = {}
        self._unclamped: dict[int, tuple[Tensor, Any]] = {}
        self._blanks: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._of_weights: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def denominators(self, loss: Tensor) -> list[float]:
        """Return the denominator of each mean in a loss, but for those over weights alone."""
        found = self._known(loss) or ()
        if not found and id(loss) in self._blanks and not loss.item():
            return [0]  # As in `if not mask.any(): return 0 * output.sum()`.
        return [abs(each.item() if isinstance(each, Tensor) else each) for each in found]

    def _known(self, value: object) -> list[Any] | None:
        return self._denominators.get(id(value), (value, None))[1]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or not (args and isinstance(result, Tensor)):
            return result
        name = getattr(func, "__name__", "").strip("_")
        is_times_zero = name in ("mul", "rmul") and type(args[-1]) in (int, float) and not args[-1]
        if is_times_zero or name in ("tensor", "zeros", "new_tensor", "new_zeros"):
            self._blanks[id(result)] = result
        args = args[0] if name == "stack" else args
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if tensors and all(
            isinstance(t, nn.Parameter) or id(t) in self._of_weights for t in tensors
        ):
            self._of_weights[id(result)] = result  # A penalty on them is the same in every batch.
        elif (found := self._find(name, args, kwargs or {}, result)) is not None:
            self._denominators[id(result)] = result, found
            if name in ("clamp", "clamp_min", "clip"):  # As in `total / count.clamp(min=1)`.
                self._unclamped[id(result)] = result, args[0]
        return result

    def _find(
        self, name: str, args: Sequence[Any], options: dict[str, Any], result: Tensor
    ) -> list[Any] | None:
        if result.numel() > 1 and name != "stack":
            return None
        first = args[0]
        second = args[1] if len(args) > 1 else None
        if name in ("div", "truediv", "itruediv") and (before := self._known(first)) is not None:
            divisor = self._unclamped.get(id(second), (second, second))[1]
            return [each * divisor for each in before or [1]]
        known = [found for arg in args if (found := self._known(arg)) is not None]
        if known or result.ndim:
            return [each for found in known for each in found] if known else None
        if name == "sum" or options.get("reduction") == "sum":
            return []
        if name == "mean":
            return [first.numel()]
        if options.get("reduction") != "mean" or not isinstance(second, Tensor):
            return None
        if name in ("cross_entropy", "nll_loss"):
            return [count_labels(second, options["ignore_index"], options["weight"])]
        return [first.numel()] if first.shape == second.shape else None
