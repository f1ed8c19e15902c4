"""Where OpenVINO would silently differ from torch: graphs to refuse, and values to watch for."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._convert.arrays import Array

_INT32 = np.iinfo(np.int32)
_EXACT_IN_FLOAT32 = 2**23
_GATHERS = ("Gather", "GatherElements")
_OTHER_INDEXING = ("GatherND", "Scatter", "OneHot", "Embedding")
_SUMS = {"add", "sub", "rsub", "mul", "neg"}
_QUOTIENTS = {
    "div",
    "floor_divide",
    "floordiv",
    "remainder",
    "mod",
    "fmod",
    "pow",
    "lshift",
    "rshift",
}


def check_arithmetic(program: torch.export.ExportedProgram) -> None:
    """OpenVINO computes in float32, whatever the dtype, so nothing wraps and digits are lost."""
    from_data = set(program.graph_signature.user_inputs)
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt | int):  # A size.
            continue
        if any(source.name in from_data for source in node.all_input_nodes):
            from_data.add(node.name)
        if (
            node.name not in from_data
            or not isinstance(value, Tensor)
            or node.op != "call_function"
        ):
            continue
        name = getattr(node.target, "__name__", "").partition(".")[0].strip("_")
        if value.dtype == torch.float64:
            raise NotImplementedError("the model computes in float64, and OpenVINO does not")
        is_integer = not (value.is_floating_point() or value.dtype == torch.bool)
        if is_integer and (name in _QUOTIENTS or (name in _SUMS and value.itemsize < 4)):
            raise NotImplementedError(f"OpenVINO's {name} of {value.dtype} values is not exact")


def is_ordinary(values: Array) -> bool:
    """OpenVINO keeps integers in 32 bits, and its ReLU and pooling lose a NaN."""
    if values.dtype.kind == "f":
        return bool(np.isfinite(values).all())
    if values.itemsize < 8 or not values.size:
        return True
    return bool(_INT32.min <= values.min() and values.max() <= _INT32.max)


def add_range_checks(model: Any, ops: Any) -> None:
    """Add a result for each index and integer sum from the data: whether it is out of range.

    For such an index OpenVINO would give zeros, where torch raises.
    """

    def flat(source: Any, dtype: type) -> Any:
        return ops.convert(ops.reshape(source, np.array([-1]), False), dtype)

    def watch(is_outside: Any) -> None:
        model.add_results([ops.result(ops.reduce_logical_or(is_outside, np.array([0])))])

    def is_integer(node: Any) -> bool:
        return bool(node.get_output_element_type(0).is_integral_number())

    from_data = set[str]()
    for node in model.get_ordered_ops():
        kind, sources = node.get_type_name(), node.input_values()
        is_from_data = [source.get_node().get_name() in from_data for source in sources]
        if kind == "Parameter" or (any(is_from_data) and kind != "ShapeOf"):
            from_data.add(node.get_name())
        if kind in _GATHERS and is_from_data[1]:
            axis = sources[2] if kind == "Gather" else np.int64(node.get_attributes()["axis"])
            size = ops.gather(ops.shape_of(sources[0]), axis, np.int64(0))
            index = flat(sources[1], np.int64)
            watch(ops.logical_or(ops.less(index, np.int64(0)), ops.greater_equal(index, size)))
        elif kind.startswith(_OTHER_INDEXING) and is_from_data[0 if kind == "OneHot" else 1]:
            raise NotImplementedError(f"OpenVINO does not check the indices of {kind}")
        elif kind in ("Add", "Subtract", "Multiply") and any(is_from_data) and is_integer(node):
            sizes = [ops.abs(ops.convert(source, np.float32)) for source in sources]
            bound = flat((ops.multiply if kind == "Multiply" else ops.add)(*sizes), np.float32)
            watch(ops.greater(bound, np.float32(_EXACT_IN_FLOAT32)))
