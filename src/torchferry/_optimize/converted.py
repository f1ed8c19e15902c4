"""`Converted`: a module that runs in OpenVINO, with an exported graph for each kind of call."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchferry._base import torch_private
from torchferry._model.probe import fork_rng
from torchferry._optimize.openvino_graph import OpenVinoGraph, Unsupported
from torchferry._optimize.snapshot import Snapshot
from torchferry.tree import _spec

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_MAX_GRAPHS = 8

export_lock = threading.RLock()  # Export changes global settings, and the module, while it runs.

Exports = dict[Hashable, list["_Exported"]]
"""The exports of one module for each kind of call, which candidates of any precision share."""


class Converted:
    """Checks a graph against torch at its first call, and at the first with a size of 1.

    `agree(expected, found)` raises if they differ. `Unsupported` says that a call is for torch.
    """

    def __init__(
        self,
        module: nn.Module,
        half: torch.dtype | None,
        agree: Callable[[Any, Any], object],
        exports: Exports,
    ) -> None:
        if any(torch_private.forward_hooks(torch_private.all_modules(module))):
            raise NotImplementedError("the model has hooks, which OpenVINO would not run")
        self._module = module
        self._half = half
        self._agree = agree
        self._exports = exports
        self._graphs: dict[_Exported, OpenVinoGraph] = {}
        self._checked: dict[Hashable, list[_Exported]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(args, kwargs)
        key = call.kind, tuple([size == 1 for size in call.sizes])
        for exported in self._checked.get(key, ()):
            if exported.accepts(call.sizes):
                return exported.output(self._graphs[exported](call.tensors))
        with export_lock, torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Export has many, and none is for our caller.
            exported, output = self._first_run(call)
            self._checked.setdefault(key, []).append(exported)
        return output

    def _first_run(self, call: "_Call") -> tuple["_Exported", Any]:
        """Find or make the export that gives what torch gives for this call."""
        expected = self._run_in_torch(call)
        known = self._exports.setdefault(call.kind, [])
        for exported in known:
            if exported.accepts(call.sizes):
                try:
                    return exported, self._checked_run(exported, call, expected)
                except Unsupported:
                    raise
                except Exception:  # For a size of 1 the model may take another path.
                    if 1 not in call.sizes:
                        raise
        if sum(map(len, self._exports.values())) >= _MAX_GRAPHS:
            raise RuntimeError(f"It has needed {_MAX_GRAPHS} graphs already.")
        exported = _Exported(self._module, call, any_image_size=bool(known))
        known.append(exported)
        return exported, self._checked_run(exported, call, expected)

    def _checked_run(self, exported: "_Exported", call: "_Call", expected: Any) -> Any:
        if exported not in self._graphs:
            self._graphs[exported] = OpenVinoGraph(exported.program, self._half)
        output = exported.output(self._graphs[exported](call.tensors))
        self._agree(expected, output)
        return output

    def _run_in_torch(self, call: "_Call") -> Any:
        """Return the module's output, or raise if it has an effect that a graph would not have."""
        tensors = [tensor.clone() for tensor in call.tensors]
        versions = list(map(torch_private.version, tensors))
        before = Snapshot(self._module)
        with fork_rng():
            output = call.on(self._module, tensors)
        if list(map(torch_private.version, tensors)) != versions:
            raise NotImplementedError("the model writes into its input")
        if not before.holds():
            raise NotImplementedError("the model changes its own attributes")
        return output


class _Call:
    """A call's `tensors` and their `sizes`, and its `kind`: all that a graph has built in."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._leaves, self._spec = _spec.split((args, kwargs), _is_no_plain_container)
        self.tensors: list[Tensor] = [leaf for leaf in self._leaves if type(leaf) is Tensor]
        leaf_kinds = list(map(_kind_of, self._leaves))
        self.sizes = tuple([size for tensor in self.tensors for size in tensor.shape])
        # Exported guards do not always say that two inputs have the same rows.
        rows = [tensor.shape[:1] for tensor in self.tensors]
        self.kind: Hashable = self._spec, *leaf_kinds, *map(rows.index, rows)

    def on(self, module: nn.Module, tensors: Sequence[Tensor]) -> Any:
        """Make the same call on other tensors."""
        others = iter(tensors)
        leaves = [next(others) if type(leaf) is Tensor else leaf for leaf in self._leaves]
        args, kwargs = _spec.build(self._spec, leaves)
        return module(*args, **kwargs)


def _is_no_plain_container(value: object) -> bool:
    return type(value) not in (tuple, list, dict)


def _kind_of(leaf: Any) -> tuple[Any, Any]:
    if type(leaf) is Tensor and leaf.is_cpu and leaf.layout is torch.strided and leaf.numel():
        return leaf.dtype, leaf.dim()
    if isinstance(leaf, _CONSTANTS):
        return type(leaf), leaf
    raise Unsupported(f"An argument is a {type(leaf).__name__} that a graph cannot take.")


class _Exported:
    """`program` takes a call's tensors and gives those of its output.

    Every axis may vary if the model allows it, but for those of images unless `any_image_size`.
    """

    def __init__(self, module: nn.Module, call: _Call, any_image_size: bool) -> None:
        def varying_axes(tensor: Tensor) -> dict[int, Any]:
            count = tensor.dim() if any_image_size or tensor.dim() < 4 else 1
            return dict.fromkeys(range(count), torch.export.Dim.AUTO)

        outputs: list[Any] = []
        tensors = tuple(t.clone(memory_format=torch.contiguous_format) for t in call.tensors)
        with torch_private.keeping_validation():
            self.program = torch.export.export(
                _Flat(module, call.on, outputs.append),
                tensors,
                dynamic_shapes=(tuple(map(varying_axes, tensors)),),
            )
        leaves, self._spec = outputs[-1]
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        for leaf in (*self._leaves, *_hidden_in(self._spec)):
            if leaf is not Tensor and not isinstance(leaf, _CONSTANTS):
                raise Unsupported(
                    f"The output holds a {type(leaf).__name__}, which a graph cannot give."
                )
        self._varies, self._guards_hold = torch_private.shape_guards(self.program)
        self.accepts = functools.lru_cache(4096)(self._accepts)

    def _accepts(self, sizes: tuple[int, ...]) -> bool:
        """Whether the program holds for these sizes, if each 1 on an axis that varies were a 2."""
        # Export takes such an axis to be above 1. `Converted` tries out a size of 1.
        pairs = zip(sizes, self._varies, strict=True)
        return self._guards_hold([max(size, 2) if varies else size for size, varies in pairs])

    def output(self, tensors: Sequence[Tensor]) -> Any:
        """Put a graph's results into the structure that the model returns."""
        results = iter(tensors)
        return _spec.build(self._spec, [next(results) if x is Tensor else x for x in self._leaves])


def _hidden_in(spec: _spec.Spec) -> list[Any]:
    """Return the tensors and sizes that containers hold beside their items."""
    beside = _spec.split(spec.rest)[0]
    own = [leaf for leaf in beside if isinstance(leaf, Tensor | torch.SymInt | torch.SymFloat)]
    return own + [leaf for child in spec.children for leaf in _hidden_in(child)]


class _Flat(nn.Module):
    """Takes and gives bare tensors, as export knows only containers that are registered."""

    def __init__(self, module: nn.Module, run: Any, note_output: Any) -> None:
        super().__init__()
        self.module = module
        self._run = run
        self._note_output = note_output

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        leaves, spec = _spec.split(self._run(self.module, tensors))
        self._note_output((leaves, spec))
        return tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))
