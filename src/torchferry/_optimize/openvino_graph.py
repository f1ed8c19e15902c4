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

from torchferry._base.extras import require
from torchferry._optimize.openvino_limits import add_range_checks, check_arithmetic, is_ordinary
from torchferry._optimize.steps import BFLOAT16, FLOAT16, INT8, Steps

_HINTS = {BFLOAT16: "bf16", FLOAT16: "f16"}
_CAPABILITIES = {BFLOAT16: "BF16", FLOAT16: "FP16", INT8: "INT8"}


@functools.cache
def load() -> Any:
    """Import OpenVINO so that it sends nothing: without its telemetry package it takes a stub."""
    name, absent = "openvino_telemetry", object()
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


def supports(precision: str) -> bool:
    return _CAPABILITIES[precision] in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoGraph:
    """Any number of threads may call it. Each takes an idle request, or makes one."""

    def __init__(self, program: torch.export.ExportedProgram, precision: Steps) -> None:
        check_arithmetic(program)
        model = _converted(program)
        # An input that the model ignores has been dropped.
        names = list(program.graph_signature.user_inputs)
        self._inputs = [names.index(min(port.names & set(names))) for port in model.inputs]
        self._results = len(model.outputs)
        add_range_checks(model, load().opset13)
        if INT8 in precision:
            from torchferry._optimize.int8 import quantize_products

            quantize_products(model, load().opset13)
        options = {
            "INFERENCE_PRECISION_HINT": next((_HINTS[p] for p in precision if p in _HINTS), "f32"),
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # Every process would pin itself to the same cores.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        self._compiled = _core().compile_model(model, "CPU", options)
        self._idle: deque[Any] = deque()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """The results, or `None` for values that OpenVINO would not treat as torch does."""
        arrays = [np.asarray(tensors[n].numpy(force=True), order="C") for n in self._inputs]
        if not all(map(is_ordinary, arrays)):
            return None
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        results = request.infer(arrays, share_inputs=True).to_tuple()
        self._idle.append(request)
        outputs, faults = results[: self._results], results[self._results :]
        # It also gives NaN or infinity where torch does not, as for a row that is wholly masked.
        if any(faults) or not all(map(is_ordinary, outputs)):
            return None
        return [torch.from_numpy(output) for output in outputs]


def _converted(program: torch.export.ExportedProgram) -> Any:
    """Not by `convert_model`, which reports each call if the user has imported OpenVINO first."""
    frontends = load().frontend
    # The front end does not keep the decoder alive.
    decoder = frontends.pytorch.fx_decoder.TorchFXPythonDecoder.from_exported_program(
        program, False
    )
    frontend = frontends.FrontEndManager().load_by_framework("pytorch")
    return frontend.convert(frontend.load(decoder))
