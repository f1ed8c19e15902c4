"""`Converted`: a module that runs in OpenVINO, with a graph for each kind of call."""

import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from torchferry._base import torch_private
from torchferry._model.probe import fork_rng
from torchferry._optimize.exported import Call, Exported, Unsupported
from torchferry._optimize.openvino_graph import OpenVinoGraph
from torchferry._optimize.snapshot import Snapshot
from torchferry._optimize.steps import Steps

Exports = dict[Hashable, list[Exported]]
"""The graphs of one module for each kind of call, which candidates of any precision share."""

_MOST_GRAPHS = 8
exporting = threading.RLock()  # Export changes global settings, and the module, while it runs.


class Converted:
    """A graph is checked against torch at its first call, and at the first with a size of 1.

    `agree(expected, found)` raises if they differ. `Unsupported` says that this call is for torch.
    """

    def __init__(
        self,
        module: nn.Module,
        precision: Steps,
        agree: Callable[[Any, Any], object],
        exports: Exports,
    ) -> None:
        self._module, self._precision = module, precision
        self._agree, self._exports = agree, exports
        self._graphs: dict[Exported, OpenVinoGraph] = {}
        self._checked: dict[Hashable, list[Exported]] = {}
        if any(torch_private.forward_hooks(torch_private.all_modules(module))):
            raise NotImplementedError("the model has hooks, which OpenVINO would not run")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        for exported in self._checked.get(self._key(call), ()):
            if exported.accepts(call.shapes):
                return self._run(exported, call)
        with exporting, torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Export has many, and none is for our caller.
            exported, output = self._first_run(call)
            self._checked.setdefault(self._key(call), []).append(exported)
        return output

    def _key(self, call: Call) -> Hashable:
        """Equal for calls that one check speaks for."""
        ones = tuple([size == 1 for shape in call.shapes for size in shape])
        if any(exported.picks_nearest for exported in self._exports.get(call.kind, ())):
            return call.kind, ones, *(shape[1:] for shape in call.shapes)
        return call.kind, ones

    def _run(self, exported: Exported, call: Call) -> Any:
        if (results := self._graphs[exported](call.tensors)) is None:
            raise Unsupported("The call meets a NaN, an infinity, or an integer out of range.")
        return exported.output(results)

    def _first_run(self, call: Call) -> tuple[Exported, Any]:
        expected, known = self._reference(call), self._exports.setdefault(call.kind, [])
        for exported in known:
            if exported.accepts(call.shapes):
                try:
                    return exported, self._checked_run(exported, call, expected)
                except Unsupported:
                    raise
                except Exception:  # For a size of 1 the model may take another path.
                    if not any(1 in shape for shape in call.shapes):
                        raise
        if sum(map(len, self._exports.values())) >= _MOST_GRAPHS:
            raise RuntimeError(f"It has needed {_MOST_GRAPHS} graphs already.")
        known.append(exported := Exported(self._module, call, any_size=bool(known)))
        return exported, self._checked_run(exported, call, expected)

    def _checked_run(self, exported: Exported, call: Call, expected: Any) -> Any:
        if exported not in self._graphs:
            self._graphs[exported] = OpenVinoGraph(exported.program, self._precision)
        self._agree(expected, output := self._run(exported, call))
        return output

    def _reference(self, call: Call) -> Any:
        """What torch gives. A graph has no other effect, so neither may the model."""
        tensors, before = [tensor.clone() for tensor in call.tensors], Snapshot(self._module)
        versions = list(map(torch_private.version, tensors))
        with fork_rng():
            output = call.on(self._module, tensors)
        if list(map(torch_private.version, tensors)) != versions:
            raise NotImplementedError("the model writes into its input")
        if not before.holds():
            raise NotImplementedError("the model changes its own attributes")
        return output
