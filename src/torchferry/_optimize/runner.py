"""`Runner`: a module with steps applied, which falls back on the module itself."""

import copy
import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchferry import tree
from torchferry._base import torch_private
from torchferry._convert.devices import is_out_of_memory
from torchferry._model.copying import frozen_copy
from torchferry._model.optimized import Optimization
from torchferry._model.probe import is_measuring
from torchferry._optimize import agreement
from torchferry._optimize.converted import Converted, Exports, exporting
from torchferry._optimize.exported import Unsupported
from torchferry._optimize.graph import Traced
from torchferry._optimize.snapshot import Snapshot
from torchferry._optimize.steps import (
    CHANNELS_LAST,
    CUDA_GRAPHS,
    HALF_DTYPES,
    OPENVINO,
    TRACED,
    Steps,
    precision_of,
)

_CAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOST_REBUILDS = 2
_is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


class Runner(Optimization):
    """Graphs are built at the first call, so it can be pickled and copied.

    `limit` is the error beyond which a graph of low precision is taken to be wrong. During the
    search it `is_strict`, and raises where it would fall back.
    """

    def __init__(self, module: nn.Module, steps: Steps, limit: float = 0.0) -> None:
        self.module, self.steps, self._limit = module, steps, limit
        self.is_strict, self.exports = False, Exports()
        self._built: tuple[Callable[..., Any], Snapshot] | None = None
        self._thread, self._lock = threading.get_ident(), threading.Lock()
        self._rebuilds = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_strict:
            return self._run(self._build()[0], args, kwargs)
        if not self._suits(args, kwargs):
            return self._plainly(args, kwargs)
        versions = _versions(args, kwargs)
        try:
            fast, snapshot = self._build()
            if snapshot.holds():
                return self._run(fast, args, kwargs)
            self._rebuild_if_only_settings_changed()
            reason = None
        except Unsupported:
            reason = None
        except Exception as error:
            is_callers = is_out_of_memory(error) or type(error) is IndexError
            if is_callers or _versions(args, kwargs) != versions:
                raise
            reason = describe(error)
        output = self._plainly(args, kwargs)  # Bad input raises here, and costs no step.
        if reason is not None and self._has_graph():
            self._give_up(tuple(step for step in self.steps if step == CHANNELS_LAST), reason)
        return output

    def _rebuild_if_only_settings_changed(self) -> None:
        """As saving a Hugging Face model changes its configuration."""
        if OPENVINO not in self.steps or self._rebuilds >= _MOST_REBUILDS:
            return
        with exporting:
            snapshot = self._build()[1]
            has_hooks = any(torch_private.forward_hooks(torch_private.all_modules(self.module)))
            if not snapshot.holds() and snapshot.has_same_weights() and not has_hooks:
                self._built, self.exports, self._rebuilds = None, Exports(), self._rebuilds + 1

    def _has_graph(self) -> bool:
        return bool(self.steps) and self.steps != (CHANNELS_LAST,)

    def _suits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not self._has_graph() or torch.compiler.is_compiling() or is_measuring():
            return False
        # A CUDA graph has one set of buffers, in which two threads would mix their rows.
        if CUDA_GRAPHS in self.steps and threading.get_ident() != self._thread:
            return False
        if OPENVINO in self.steps and (torch.is_autocast_enabled("cpu") or _is_tracing()):
            return False
        return not torch.is_grad_enabled() or not any(
            isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree.leaves((args, kwargs))
        )

    def _run(self, fast: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.no_grad():
            return self._restore_layout(fast(*args, **kwargs))

    def _plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if OPENVINO in self.steps and not torch.compiler.is_dynamo_compiling():
            with exporting:  # Another thread's export puts fake weights into the module.
                return self.module(*args, **kwargs)
        if CHANNELS_LAST not in self.steps:
            return self._restore_layout(self.module(*args, **kwargs))
        versions = _versions(args, kwargs)
        try:
            return self._restore_layout(self.module(*args, **kwargs))
        except RuntimeError as error:
            if is_out_of_memory(error) or _versions(args, kwargs) != versions:
                raise
            reason = describe(error)
        # The layout may be at fault, as for a `view` in a branch that the example did not take.
        output = set_layout(frozen_copy(self.module), channels_last=False)(*args, **kwargs)
        set_layout(self.module, channels_last=False)
        self._give_up((), reason)
        return output

    def _give_up(self, steps: Steps, reason: str) -> None:
        self.steps = steps
        warnings.warn(
            "The optimized model could not make this call, and runs uncompiled from now on. "
            f"{reason}",
            RuntimeWarning,
            stacklevel=5,
        )

    def _restore_layout(self, output: Any) -> Any:
        """The steps make images channels-last, which would break a `view` in the caller's code."""
        return (
            tree.map(_contiguous, output) if self.steps and OPENVINO not in self.steps else output
        )

    def _build(self) -> tuple[Callable[..., Any], Snapshot]:
        with self._lock:
            if self._built is None:
                with torch.inference_mode(False):
                    is_guarded = OPENVINO not in self.steps and not precision_of(self.steps)
                    self._built = self._fast(), Snapshot(self.module, hooks_only=is_guarded)
            return self._built

    def _fast(self) -> Callable[..., Any]:
        precision = precision_of(self.steps)
        if OPENVINO in self.steps:
            roughly = functools.partial(agreement.check_roughly, limit=self._limit)
            agree = roughly if precision else agreement.check
            return Converted(self.module, precision, agree, self.exports)
        dtype = HALF_DTYPES[precision[0]] if precision else None
        module = self.module if dtype is None else _with_cast_weights(self.module, dtype)
        fast = Traced(module, self.steps) if any(step in TRACED for step in self.steps) else module
        if dtype is None:
            return fast
        device = torch_private.all_tensors(module)[0].device
        return functools.partial(_autocast, fast, device.type, dtype)

    @property
    def precision(self) -> Steps:
        return precision_of(self.steps)

    @property
    def reuses_memory(self) -> bool:
        return OPENVINO in self.steps

    @property
    def __signature__(self) -> inspect.Signature:
        """Libraries pick the keywords that they pass by their model's `forward`."""
        return getattr(self.module, "signature", None) or inspect.signature(self.module.forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.module, self.steps, self._limit)


def set_layout(module: nn.Module, *, channels_last: bool) -> nn.Module:
    plain = torch.contiguous_format
    nn.utils.convert_conv2d_weight_memory_format(
        module, torch.channels_last if channels_last else plain
    )
    nn.utils.convert_conv3d_weight_memory_format(
        module, torch.channels_last_3d if channels_last else plain
    )
    return module


def _with_cast_weights(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A twin whose products' weights are cast once. Autocast would cast them at every call."""
    twin = copy.deepcopy(module, {id(t): t for t in torch_private.all_tensors(module)})
    for layer in twin.modules():
        if type(layer) in _CAST_LAYERS:
            for name, weight in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, nn.Parameter(weight.to(dtype), requires_grad=False))
    return twin


def _autocast(
    fast: Callable[..., Any], device: str, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device, dtype):
        output = fast(*args, **kwargs)
    return tree.map(
        lambda x: x.float() if isinstance(x, Tensor) and x.dtype == dtype else x, output
    )


def describe(error: Exception) -> str:
    """A one-line summary of an error. The compiler's run to pages."""
    summary = " ".join(str(error).split("\n\n")[0].split())
    is_ours = isinstance(error, agreement.Disagreement | Unsupported | NotImplementedError)
    return summary[:300] if is_ours else f"{type(error).__name__}: {summary[:300]}"


def _versions(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """A call that has written into its input cannot be made again."""
    tensors = (leaf for leaf in (*args, *kwargs.values()) if isinstance(leaf, Tensor))
    return [torch_private.version(tensor) for tensor in tensors if not tensor.is_inference()]


def _contiguous(leaf: object) -> object:
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.dim() in (4, 5):
        return leaf.contiguous()
    return leaf
