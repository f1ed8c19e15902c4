"""Call a model on a batch."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn

from torchferry._base.messages import add_note
from torchferry._base.options import check_callable
from torchferry._base.torch_private import all_modules, all_tensors, first_weight
from torchferry._batch.encoding import SameEncoding
from torchferry._batch.fields import Prepare, Preparer
from torchferry._batch.placing import Placer
from torchferry._convert.dtypes import as_dtype
from torchferry._convert.move import move_module
from torchferry._model.discovery import find_modules
from torchferry._model.modes import refusing_train_mode
from torchferry._model.probe import runs_eagerly

Call = Callable[[Any, Any], Any]

_WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# For torch's errors that one of our options cures.
_ADVICE = {
    "Expected more than 1 value per channel when training": (
        "Batch norm cannot train on a batch of one row. If that is the last batch, pass "
        "drop_last=True to fit, Batches or the DataLoader."
    ),
    "must have the same dtype, but got": (
        "torchferry casts floating inputs to the dtype of the weights and leaves integers alone, "
        'as they may be ids. If they are features, convert them first: .astype("float32").'
    ),
    "positional arguments but": (
        "A tuple is spread over the model's arguments. If its last items are labels or ids, pass "
        "has_label=True to predict. To hand it over whole, use call=."
    ),
    "Input type (unsigned char)": (
        "torchferry leaves integer pixels as they are. Scale them to floats in prepare=."
    ),
}
_SPREAD_ADVICE = (
    "The items of a tuple were given to the model as separate arguments. If they are rows, as "
    "tuple(zip(*batch)) gives, make lists of them: prepare=lambda batch: tuple(map(list, batch))."
)


def spread(model: Callable[..., Any], inputs: Any) -> Any:
    """A tuple is spread as positional arguments, a mapping as keywords, and the rest is one."""
    if type(inputs) is torch.Tensor:
        return model(inputs)
    if isinstance(inputs, tuple) and not isinstance(inputs, nn.utils.rnn.PackedSequence):
        try:
            return model(*inputs)
        except (TypeError, ValueError, AssertionError) as error:
            if len({getattr(item, "ndim", None) for item in inputs} - {None}) == 1:
                add_note(error, _SPREAD_ADVICE)
            raise
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(inputs)


def parse_autocast(autocast: Any) -> torch.dtype | None:
    """The dtype of mixed precision. `True` means bfloat16, which needs no loss scaling."""
    if autocast is None or isinstance(autocast, bool):
        return torch.bfloat16 if autocast else None
    dtype = as_dtype(autocast)
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f'autocast must be "bfloat16", "float16", True or None, not {autocast!r}.')
    return dtype


def parse_prepare(prepare: Prepare | None) -> Prepare | None:
    """The function to run on the host, which keeps the marks of a `prepare_batch`."""
    check_callable(prepare=prepare)
    return prepare.marked if isinstance(prepare, Preparer) else prepare


def check_model(model: Any, call: Call | None) -> Any:
    """Check a model and its `call`. An exported program is given as its module."""
    check_callable(call=call)
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise TypeError(f"model is the class {model.__name__}. Pass an instance of it.")
    if call is None and not callable(model):
        raise TypeError(
            f"model must be a module or a function, not a {type(model).__name__}. "
            "The model comes first, and then the data."
        )
    return model


def modules_of(model: Any, call: Call | None) -> list[nn.Module]:
    """The modules that a model and its `call` run."""
    return [model] if isinstance(model, nn.Module) and call is None else find_modules(model, call)


class Caller:
    """A model, with the modules that it runs and the device and dtype of their weights."""

    def __init__(
        self,
        model: Any,
        call: Call | None = None,
        device: torch.device | None = None,
        autocast: torch.dtype | None = None,
        modules: list[nn.Module] | None = None,
    ) -> None:
        self.model = model
        self.autocast = autocast
        self._call = call or spread
        self.modules = modules_of(model, call) if modules is None else modules
        for module in self.modules:
            if device is not None and any(t.device != device for t in all_tensors(module)):
                if any("hf_device_map" in vars(layer) for layer in all_modules(module)):
                    device = None  # It was spread over devices, as it may fit on no one of them.
                else:
                    move_module(module, device)
        home, self.floats = _home(self.modules)
        self.device = device or home
        self.is_dtype_in_doubt = len(self.modules) > 1 and _have_several_dtypes(self.modules)
        # A function may run modules that were not found, so its first call in eval mode is watched.
        self.needs_watching = call is not None or not isinstance(model, nn.Module)
        self._refusals: list[str] = []  # Which a probe would otherwise swallow.
        self._placers: list[Placer] = []

    def placer(self, dtype: Any = None, same_encoding: SameEncoding | None = None) -> Placer:
        """What converts a batch for this model."""
        self._placers.append(Placer(self.device, self.floats, dtype, same_encoding=same_encoding))
        return self._placers[-1]

    def settle_dtype(self, probe: Callable[[], object]) -> None:
        """Give floats the dtype of the first module that `probe` reaches."""

        def stop(layer: nn.Module, inputs: object) -> None:
            if threading.get_ident() == thread:
                raise _Reached(layer)

        self.is_dtype_in_doubt = False
        thread = threading.get_ident()
        layers = [layer for root in self.modules for layer in all_modules(root)]
        with ExitStack() as stack:
            for layer in layers:
                has_own = first_weight(layer, _WEIGHT_DTYPES, 0) is not None
                if has_own and not isinstance(layer, torch.jit.ScriptModule):
                    stack.enter_context(layer.register_forward_pre_hook(stop))
            try:
                probe()
            except _Reached as reached:
                root = next(root for root in self.modules if reached.args[0] in all_modules(root))
                self.floats = _home([root])[1]
        for placer in self._placers:
            placer.floats = self.floats

    def __call__(self, inputs: Any) -> Any:
        if self._refusals:
            raise ValueError(self._refusals[0])
        # Compiled code would trace the hook, so it is watched only in probes, which run eagerly.
        if not self.needs_watching or torch.is_grad_enabled() or not runs_eagerly():
            return self._run(inputs)
        with refusing_train_mode(self.modules, self._refusals):
            output = self._run(inputs)
        self.needs_watching = False
        return output

    def _run(self, inputs: Any) -> Any:
        try:
            if self.autocast is None:
                return self._call(self.model, inputs)
            with self.precision():
                return self._call(self.model, inputs)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            for text, advice in _ADVICE.items():
                if text in str(error) and advice not in getattr(error, "__notes__", ()):
                    add_note(error, advice)
            raise

    def precision(self) -> AbstractContextManager[Any]:
        """Return the autocast context. It is per thread, so it is entered for each batch."""
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(self.device.type if self.device else "cpu", self.autocast)


class _Reached(BaseException):
    """Ends a probe at its first layer with weights."""


def _have_several_dtypes(roots: Sequence[nn.Module]) -> bool:
    return len({_home([root])[1] for root in roots} - {None}) > 1


def _home(roots: Sequence[nn.Module]) -> tuple[torch.device | None, torch.dtype | None]:
    """Where the first floating weight is, and its dtype. Buffers stand in if there is none."""
    for root in roots:
        if (weight := first_weight(root, _WEIGHT_DTYPES)) is not None:
            return weight.device, weight.dtype
    tensors = [tensor for root in roots for tensor in all_tensors(root)]
    floating = [tensor.dtype for tensor in tensors if tensor.dtype in _WEIGHT_DTYPES]
    return tensors[0].device if tensors else None, floating[0] if floating else None
