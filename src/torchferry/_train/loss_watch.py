"""`LossWatch`: what the operations of a loss show about its denominator and its broadcasts."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

IGNORED = -100
_SHORT = 1024  # Up to this many labels, a list beats NumPy.
_DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div")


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


def count_labels(target: Tensor, ignored: int, class_weights: Tensor | None) -> float | Tensor:
    """Return the denominator of a cross-entropy. It is a tensor if the target is on a device."""
    if target.is_floating_point():  # Probabilities: the mean is over all but the class axis.
        return target.numel() / (target.shape[1] if target.ndim > 1 else 1)
    if class_weights is None and target.is_cpu and target.dtype is torch.int64:
        # Both are quicker than torch, which shows in the step of a small model.
        if target.ndim == 1 and target.shape[0] <= _SHORT:
            return target.shape[0] - target.tolist().count(ignored)
        return int(np.count_nonzero(target.numpy() != ignored))
    used = target.long() != ignored
    if class_weights is not None:
        # A label that is out of range is for the loss itself to refuse.
        labels = target.long().clamp(0, len(class_weights) - 1)
        used = class_weights.detach().to(target.device, torch.float32)[labels] * used
    weight = used.sum()
    return weight.item() if weight.is_cpu else weight


def may_broadcast(output: Any, target: Any) -> bool:
    """Whether the shape of one is that of the other with a last axis of size one."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return False
    first = output.shape
    second = target.shape
    return first == (*second, 1) or second == (*first, 1)


class BroadcastGuard(TorchFunctionMode):
    """Raises if the function called `name` pairs every output with every target."""

    def __init__(self, name: str, output: Tensor, target: Tensor) -> None:
        super().__init__()
        # What is computed from the output alone, or the target alone, has its shape beside it.
        self._origins = {id(output): (output, output.shape), id(target): (target, target.shape)}
        self._size = output.numel()
        self._message = (
            f"{name} broadcasts an output of shape {tuple(output.shape)} against a target of shape "
            f"{tuple(target.shape)}, comparing each row with all others. Give them one shape, as "
            "target.view_as(output) does."
        )

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        known = [self._origins[id(arg)] for arg in args if id(arg) in self._origins]
        origins = {shape for _, shape in known}
        # Axes that the function itself added are meant, as in a pairwise ranking loss.
        are_paired = len(origins) > 1 and all(tensor.shape == shape for tensor, shape in known)
        if are_paired and getattr(func, "__name__", None) in _DISTANCES:
            raise ValueError(self._message)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and len(origins) == 1:
            self._origins[id(result)] = result, origins.pop()
        elif isinstance(result, Tensor) and are_paired and result.numel() > self._size:
            raise ValueError(self._message)
        return result
