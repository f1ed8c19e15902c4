"""Notice a loss or a metric that broadcasts an `(n, 1)` output against an `(n,)` target."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


def may_broadcast(output: Any, target: Any) -> bool:
    """Whether one is the other with a last axis of size one."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return False
    if output.ndim == target.ndim:
        return False
    short, long = (output, target) if output.ndim < target.ndim else (target, output)
    return short.numel() > 1 and long.shape == (*short.shape, 1)


def call_watching(fn: Callable[..., Any], name: str, output: Tensor, target: Tensor) -> Any:
    """`fn(output, target)`, with a warning if it pairs every output with every target."""
    with _Watch(output, target) as watch:
        result = fn(output, target)
    if watch.has_broadcast:
        warnings.warn(
            f"{name} broadcasts an output of shape {tuple(output.shape)} against a target of shape "
            f"{tuple(target.shape)}, comparing each row with all others. Give them one shape.",
            stacklevel=2,
        )
    return result


class _Watch(TorchFunctionMode):
    """Follows what is computed from the output alone, and from the target alone."""

    def __init__(self, output: Tensor, target: Tensor) -> None:
        super().__init__()
        self._origins = {id(output): (output, output.shape), id(target): (target, target.shape)}
        self._size, self.has_broadcast = output.numel(), False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        known = [self._origins[id(arg)] for arg in args if id(arg) in self._origins]
        origins = {shape for _, shape in known}
        if isinstance(result, Tensor) and len(origins) == 1:
            self._origins[id(result)] = result, origins.pop()
        elif isinstance(result, Tensor) and origins:
            # Axes that the function itself added are meant, as in a pairwise ranking loss.
            are_as_given = all(tensor.shape == shape for tensor, shape in known)
            self.has_broadcast |= are_as_given and result.numel() > self._size
        return result
