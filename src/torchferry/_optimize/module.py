"""The module that `optimize_for_inference` returns."""

import threading
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchferry import tree
from torchferry._base import torch_private
from torchferry._optimize.graph import CUDA_GRAPHS, Traced

CHANNELS_LAST = "channels-last"


class Optimized(nn.Module):
    """A frozen wrapper, always in eval mode, that runs `module` with `steps` applied."""

    def __init__(self, module: nn.Module, steps: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.module, self.steps = module, steps
        self.training = False
        self._trace()

    def _trace(self) -> None:
        needed = any(step != CHANNELS_LAST for step in self.steps)
        self._traced = Traced(self.module, self.steps) if needed else None
        self._thread = threading.get_ident()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._may_trace() or _wants_gradients(args, kwargs):
            return self._restore_layout(self.module(*args, **kwargs))
        try:
            return self._run(*args, **kwargs)
        except torch_private.compile_errors() as error:
            reason = describe(error)
        # Bad input raises here, with the model's own error, and costs no step.
        output = self._restore_layout(self.module(*args, **kwargs))
        self.steps = tuple(step for step in self.steps if step == CHANNELS_LAST)
        self._traced = None
        warnings.warn(
            "The optimized model could not be compiled for this call, and runs uncompiled from "
            f"now on. {reason}",
            RuntimeWarning,
            stacklevel=2,
        )
        return output

    def _may_trace(self) -> bool:
        if self._traced is None or torch.compiler.is_compiling():
            return False
        # A CUDA graph has one set of buffers, in which two threads would mix their rows.
        return CUDA_GRAPHS not in self.steps or threading.get_ident() == self._thread

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        """Run every step, with nothing to fall back on."""
        with torch.no_grad():
            return self._restore_layout((self._traced or self.module)(*args, **kwargs))

    def _restore_layout(self, output: Any) -> Any:
        """The steps make images channels-last, which would break a `view` in the caller's code."""
        return tree.map(_contiguous, output) if self.steps else output

    def train(self, mode: bool = True) -> "Optimized":
        """Does nothing, so that training a larger model cannot move the statistics in this one."""
        return self

    def extra_repr(self) -> str:
        return f"steps={self.steps}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_traced": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._trace()


def describe(error: Exception) -> str:
    """A one-line summary of an error. The compiler's run to pages."""
    summary = " ".join(str(error).split("\n\n")[0].split())
    return f"{type(error).__name__}: {summary[:300]}"


def _wants_gradients(*inputs: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree.leaves(inputs)
    )


def _contiguous(leaf: object) -> object:
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.dim() in (4, 5):
        return leaf.contiguous()
    return leaf
