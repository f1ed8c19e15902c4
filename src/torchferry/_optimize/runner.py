"""`Runner`: a module with steps applied, which falls back on the module itself."""

import copy
import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchferry import tree
from torchferry._base import torch_private
from torchferry._base.pickling import public_call
from torchferry._convert.devices import is_out_of_memory
from torchferry._model.modes import frozen_copy
from torchferry._model.optimized import (
    ALL_STEPS,
    CHANNELS_LAST,
    COMPILE,
    CUDA_GRAPHS,
    HALF_DTYPES,
    OPENVINO,
    Optimization,
    Steps,
)
from torchferry._model.sizing import is_measuring
from torchferry._optimize import agreement
from torchferry._optimize.compiled import Compiled
from torchferry._optimize.converted import Converted, Exports, export_lock
from torchferry._optimize.openvino_graph import Unsupported
from torchferry._optimize.snapshot import Snapshot

_CAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MAX_REBUILDS = 2
_is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


class OwnForward(nn.Module):
    """Calls a network's own `forward`, whatever has been put in its place."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.network).forward(self.network, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return public_call("optimize_for_inference.restore_forward", self.network)


class _Built(NamedTuple):
    """The fast function, and the state of the module that it was made from."""

    function: Callable[..., Any]
    snapshot: Snapshot


class Runner(Optimization):
    """Builds its graphs at the first call, so it can be pickled and copied.

    `limit` is the error beyond which a graph of half precision is taken to be wrong. During the
    search it `is_strict`, and raises where it would fall back.
    """

    def __init__(self, module: nn.Module, steps: Steps, limit: float = 0.0) -> None:
        self.module = module
        self.steps = tuple(step for step in steps if step in ALL_STEPS)  # Stored ones may be gone.
        self.is_strict = False
        self.exports = Exports()
        self._limit = limit
        self._built: _Built | None = None
        self._weights_differ = False
        self._rebuilds = 0
        self._thread = threading.get_ident()
        self._lock = threading.Lock()

    def check_weights(self) -> None:
        if (built := self._built) is not None:
            self._weights_differ = not built.snapshot.has_same_values()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_strict:
            return self._run(self._build().function, args, kwargs)
        if not self._suits(args, kwargs):
            return self._run_in_torch(args, kwargs)
        versions = _input_versions(args, kwargs)
        failure = None
        try:
            built = self._build()
            if built.snapshot.holds():
                return self._run(built.function, args, kwargs)
            self._rebuild_if_only_settings_changed()
        except Unsupported:
            pass
        except Exception as error:
            is_callers = is_out_of_memory(error) or type(error) is IndexError
            if is_callers or _input_versions(args, kwargs) != versions:
                raise
            failure = describe(error)
        output = self._run_in_torch(args, kwargs)  # Bad input raises here, and costs no step.
        if failure is not None and self._has_graph():
            self._fall_back_to((CHANNELS_LAST,) if CHANNELS_LAST in self.steps else (), failure)
        return output

    def _has_graph(self) -> bool:
        return self.steps not in ((), (CHANNELS_LAST,))

    def _suits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the fast function may make this call."""
        if not self._has_graph() or torch.compiler.is_compiling() or is_measuring():
            return False
        # A CUDA graph has one set of buffers, in which two threads would mix their rows.
        if CUDA_GRAPHS in self.steps and threading.get_ident() != self._thread:
            return False
        if OPENVINO in self.steps and (torch.is_autocast_enabled("cpu") or _is_tracing()):
            return False
        needs_gradient = torch.is_grad_enabled() and any(
            isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree.leaves((args, kwargs))
        )
        return not needs_gradient and not self._weights_differ

    def _run(self, fast: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.no_grad():
            return self._restore_layout(fast(*args, **kwargs))

    def _run_in_torch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if OPENVINO in self.steps and not torch.compiler.is_dynamo_compiling():
            with export_lock:  # Another thread's export puts fake weights into the module.
                return self.module(*args, **kwargs)
        if CHANNELS_LAST not in self.steps:
            return self._restore_layout(self.module(*args, **kwargs))
        versions = _input_versions(args, kwargs)
        try:
            return self._restore_layout(self.module(*args, **kwargs))
        except RuntimeError as error:
            if is_out_of_memory(error) or _input_versions(args, kwargs) != versions:
                raise
            failure = describe(error)
        # The layout may be at fault, as for a `view` in a branch that the example did not take.
        output = set_layout(frozen_copy(self.module), channels_last=False)(*args, **kwargs)
        set_layout(self.module, channels_last=False)
        self._fall_back_to((), failure)
        return output

    def _fall_back_to(self, steps: Steps, reason: str) -> None:
        self.steps = steps
        warnings.warn(
            "The optimized model could not make this call, and runs uncompiled from now on. "
            f"{reason}",
            RuntimeWarning,
            stacklevel=5,
        )

    def _restore_layout(self, output: Any) -> Any:
        """Make images contiguous again. Channels-last would break a `view` in the caller's code."""
        if not self.steps or OPENVINO in self.steps:
            return output
        return tree.map(_contiguous, output)

    def _build(self) -> _Built:
        with self._lock:
            if self._built is None:
                with torch.inference_mode(False):
                    # Dynamo watches the attributes itself, unless it is given a cast copy.
                    watches_attributes = OPENVINO in self.steps or bool(self.precision)
                    function = self._apply_steps()
                    snapshot = Snapshot(self.module, attributes=watches_attributes)
                    self._built = _Built(function, snapshot)
            return self._built

    def _apply_steps(self) -> Callable[..., Any]:
        half = HALF_DTYPES[self.precision[0]] if self.precision else None
        if OPENVINO in self.steps:
            roughly = functools.partial(agreement.check_floats, limit=self._limit)
            return Converted(self.module, half, roughly if half else agreement.check, self.exports)
        module = _with_cast_weights(self.module, half) if half else self.module
        fast = Compiled(module, CUDA_GRAPHS in self.steps) if COMPILE in self.steps else module
        if half is None:
            return fast
        device = torch_private.all_tensors(module)[0].device
        return functools.partial(_autocast, fast, device.type, half)

    def _rebuild_if_only_settings_changed(self) -> None:
        """Drop OpenVINO's graphs after a change of settings, such as `save_pretrained` makes."""
        if OPENVINO not in self.steps or self._rebuilds >= _MAX_REBUILDS:
            return
        with export_lock:
            snapshot = self._build().snapshot
            has_hooks = any(torch_private.forward_hooks(torch_private.all_modules(self.module)))
            if not snapshot.holds() and snapshot.has_same_versions() and not has_hooks:
                self._built = None
                self.exports = Exports()
                self._rebuilds += 1

    @property
    def __signature__(self) -> inspect.Signature:
        """The model's own, by which libraries pick the keywords that they pass."""
        if isinstance(self.module, OwnForward):
            network = self.module.network
            return inspect.signature(type(network).forward.__get__(network))
        return inspect.signature(self.module.forward)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.module, self.steps, self._limit
        return public_call("optimize_for_inference.restore_runner", *arguments)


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
    """Return a copy whose products' weights are cast once, as autocast would at every call."""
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
    """Summarize an error in one line. The compiler's run to pages."""
    summary = " ".join(str(error).split("\n\n")[0].split())
    is_ours = isinstance(error, agreement.Disagreement | Unsupported | NotImplementedError)
    return summary[:300] if is_ours else f"{type(error).__name__}: {summary[:300]}"


def _input_versions(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """Return what shows that a call has written into its input, and so cannot be made again."""
    tensors = (leaf for leaf in (*args, *kwargs.values()) if isinstance(leaf, Tensor))
    return [torch_private.version(tensor) for tensor in tensors if not tensor.is_inference()]


def _contiguous(leaf: object) -> object:
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.dim() in (4, 5):
        return leaf.contiguous()
    return leaf
