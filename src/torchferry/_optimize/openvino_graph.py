"""`OpenVinoGraph`: an exported program, converted and compiled for the CPU."""

import functools
import importlib
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._base.options import require
from torchferry._optimize.openvino_ops import add_domain_checks, check_program, in_domain, is_finite

_HINTS = {None: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_CAPABILITIES = {torch.bfloat16: "BF16", torch.float16: "FP16"}


class Unsupported(Exception):
    """A graph cannot stand in for the model in this call."""


@functools.cache
def load() -> Any:
    """Import OpenVINO so that it sends nothing: without its telemetry package it takes a stub."""
    name = "openvino_telemetry"
    absent = object()
    before: Any = sys.modules.get(name, absent)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        openvino = require("openvino", "openvino")
        importlib.import_module("openvino.frontend.pytorch.fx_decoder")
        return openvino
    finally:
        del sys.modules[name]
        if before is not absent:
            sys.modules[name] = before


@functools.cache
def _core() -> Any:
    return load().Core()


def supports(half: torch.dtype) -> bool:
    return _CAPABILITIES[half] in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoGraph:
    """Any number of threads may call it. Each takes an idle request, or makes one."""

    def __init__(self, program: torch.export.ExportedProgram, half: torch.dtype | None) -> None:
        check_program(program)
        model = _convert(program)
        # An input that the model ignores has been dropped.
        names = list(program.graph_signature.user_inputs)
        self._inputs = [names.index(min(port.names & set(names))) for port in model.inputs]
        self._num_outputs = len(model.outputs)
        add_domain_checks(model, program, load().opset13)
        options = {
            "INFERENCE_PRECISION_HINT": _HINTS[half],
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # Every process would pin itself to the same cores.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        self._compiled = _core().compile_model(model, "CPU", options)
        self._idle: deque[Any] = deque()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the results, or raise for values that OpenVINO would not treat as torch does."""
        arrays = [np.asarray(tensors[n].numpy(force=True), order="C") for n in self._inputs]
        if not all(map(in_domain, arrays)):
            raise Unsupported("An input holds a NaN, an infinity or a very large number.")
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        results = request.infer(arrays, share_inputs=True).to_tuple()
        self._idle.append(request)
        outputs = results[: self._num_outputs]
        left_domain = any(results[self._num_outputs :])
        if left_domain or not all(map(is_finite, outputs)):
            raise Unsupported("The call meets a NaN, an infinity, or an integer out of range.")
        return [torch.from_numpy(output) for output in outputs]


def _convert(program: torch.export.ExportedProgram) -> Any:
    """Return the program as an OpenVINO model."""
    # `convert_model` would report each call, if the user has imported OpenVINO first.
    frontends = load().frontend
    # The front end does not keep the decoder alive.
    decoder = frontends.pytorch.fx_decoder.TorchFXPythonDecoder.from_exported_program(
        program, False
    )
    frontend = frontends.FrontEndManager().load_by_framework("pytorch")
    return frontend.convert(frontend.load(decoder))
