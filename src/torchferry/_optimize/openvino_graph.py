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
from torchferry._convert.arrays import Array
from torchferry._optimize.steps import BFLOAT16, FLOAT16, INT8, Steps

_HINTS = {BFLOAT16: "bf16", FLOAT16: "f16"}
_CAPABILITIES = {BFLOAT16: "BF16", FLOAT16: "FP16", INT8: "INT8"}
_INT32 = np.iinfo(np.int32)
_GATHERS = ("Gather", "GatherElements")
_OTHER_INDEXING = ("GatherND", "Scatter", "OneHot", "Embedding")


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
        model = _converted(program)
        self._results = len(model.outputs)
        _add_bounds_checks(model)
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
        arrays = [np.asarray(tensor.numpy(force=True), order="C") for tensor in tensors]
        if not all(map(_is_ordinary, arrays)):
            return None
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        results = request.infer(arrays, share_inputs=True).to_tuple()
        self._idle.append(request)
        if any(results[self._results :]):
            return None
        return [torch.from_numpy(result) for result in results[: self._results]]


def _is_ordinary(values: Array) -> bool:
    """OpenVINO computes integers in 32 bits, and its ReLU and pooling lose a NaN."""
    if values.dtype.kind == "f":
        return bool(np.isfinite(values).all())
    return values.itemsize < 8 or bool(_INT32.min <= values.min() and values.max() <= _INT32.max)


def _converted(program: torch.export.ExportedProgram) -> Any:
    """Not by `convert_model`, which reports each call if the user has imported OpenVINO first."""
    frontends = load().frontend
    # The front end does not keep the decoder alive.
    decoder = frontends.pytorch.fx_decoder.TorchFXPythonDecoder.from_exported_program(
        program, False
    )
    frontend = frontends.FrontEndManager().load_by_framework("pytorch")
    return frontend.convert(frontend.load(decoder))


def _add_bounds_checks(model: Any) -> None:
    """Add a result for each index that comes from the data: whether it is out of range.

    OpenVINO would give zeros for it, where torch raises.
    """
    ops, from_data = load().opset13, set[str]()
    for node in model.get_ordered_ops():
        kind, sources = node.get_type_name(), node.input_values()
        is_from_data = [source.get_node().get_name() in from_data for source in sources]
        if kind == "Parameter" or (any(is_from_data) and kind != "ShapeOf"):
            from_data.add(node.get_name())
        if kind in _GATHERS and is_from_data[1]:
            axis = sources[2] if kind == "Gather" else np.int64(node.get_attributes()["axis"])
            size = ops.gather(ops.shape_of(sources[0]), axis, np.int64(0))
            index = ops.convert(ops.reshape(sources[1], np.array([-1]), False), np.int64)
            is_outside = ops.logical_or(
                ops.less(index, np.int64(0)), ops.greater_equal(index, size)
            )
            model.add_results([ops.result(ops.reduce_logical_or(is_outside, np.array([0])))])
        elif kind.startswith(_OTHER_INDEXING) and is_from_data[0 if kind == "OneHot" else 1]:
            raise NotImplementedError(f"OpenVINO does not check the indices of {kind}")
