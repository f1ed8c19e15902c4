"""What OpenVINO is known to compute as torch does: the operations, and the values they may get.

OpenVINO keeps integers in 32 bits and computes on them in float32, loses a NaN in a ReLU or a
pooling, and checks no index. So a graph may hold only the operations that are listed here, and a
call whose values leave their domain runs in torch.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from torchferry._base.torch_private import works_in_place
from torchferry._convert.arrays import Array

# Operations by their ATen names. The tests compare each of them with torch on extreme values.
VIEWS = {
    *("chunk", "contiguous", "detach", "dropout", "expand", "expand_as", "flatten", "getitem"),
    *("narrow", "permute", "reshape", "select", "slice", "split", "split_with_sizes", "squeeze"),
    *("t", "transpose", "unbind", "unflatten", "unsqueeze", "view", "view_as"),
}
COPIES = {
    *("cat", "clone", "embedding", "flip", "full_like", "gather", "index", "index_select"),
    *("masked_fill", "ones_like", "pad", "pixel_shuffle", "repeat", "roll", "stack", "where"),
    *("new_ones", "new_zeros", "zeros_like"),
}
CASTS = {"to", "type_as"}
GIVING_BOOLS = {"and", "bitwise_not", "eq", "ge", "gt", "le", "lt", "ne", "or"}
GIVING_INTEGERS = {"add", "argmax", "clamp", "cumsum", "mul", "rsub", "sub", "sum"}
GIVING_FLOATS = {
    *("abs", "add", "clamp", "clamp_min", "div", "maximum", "minimum", "mul", "neg", "rsub", "sub"),
    *("exp", "log", "pow", "rsqrt", "sqrt", "square"),
    *("amax", "cumsum", "linalg_vector_norm", "mean", "sum"),
    *("addmm", "bmm", "einsum", "linear", "matmul", "mm", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose2d", "gru", "lstm"),
    *("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"),
    *("elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "prelu", "relu"),
    *("log_softmax", "relu6", "sigmoid", "silu", "softmax", "tanh"),
    *("adaptive_avg_pool1d", "adaptive_avg_pool2d", "avg_pool2d", "max_pool1d", "max_pool2d"),
    *("upsample_bilinear2d", "upsample_nearest2d"),
}

_LARGEST_INTEGER = 2**23  # float32 holds the sum of two of these exactly.
_LARGEST_FLOAT = 1e12  # Its cube is finite.
_NEARLY_INFINITE = 1e37  # OpenVINO turns an infinite constant into the largest float.
_SMALLEST_FLOAT = 1e-20
_LARGEST_EXPONENT = 40


def check_program(program: torch.export.ExportedProgram) -> None:
    """Raise unless every operation on the values of the inputs is known to agree with torch."""
    for weight in _weights(program):
        if weight.isnan().any() if weight.is_floating_point() else not in_domain(weight.numpy()):
            raise NotImplementedError("a weight holds a NaN or a large integer")
    from_values = set(program.graph_signature.user_inputs)
    for node in program.graph.nodes:
        result = node.meta.get("val")
        # Sizes, assertions and the graph's output compute nothing from values.
        if node.op != "call_function" or result is None or _name(node).startswith("sym_"):
            continue
        if any(source.name in from_values for source in node.all_input_nodes):
            from_values.add(node.name)
            if not _agrees(node):
                raise NotImplementedError(
                    f"OpenVINO is not known to agree with torch on this use of {_name(node)}"
                )


def _weights(program: torch.export.ExportedProgram) -> list[Any]:
    return [*program.state_dict.values(), *program.constants.values()]


def _name(node: Any) -> str:
    """Return `add` for `aten.add.Tensor` and `aten.add_.Tensor`, and `or` for `aten.__or__`."""
    return getattr(node.target, "__name__", "").partition(".")[0].strip("_")


def _dtype(node: Any) -> torch.dtype | None:
    """Return the dtype of an operation's result, or of the first of its results."""
    result = node.meta["val"]
    first = result[0] if isinstance(result, list | tuple) else result
    return first.dtype if isinstance(first, Tensor) else None


def _agrees(node: fx.Node) -> bool:
    name = _name(node)
    dtype = _dtype(node)
    if name in VIEWS or name in COPIES:
        is_reinterpreted = node.target is torch.ops.aten.view.dtype
        return dtype != torch.float64 and not is_reinterpreted and not _changes_an_alias(node)
    if name in CASTS:
        source = _dtype(node.args[0])
        is_widened = dtype in (torch.int32, torch.int64) and source != torch.float32
        return is_widened or dtype in (torch.float32, torch.bool)
    if _changes_an_alias(node) or node.kwargs.get("rounding_mode"):
        return False
    if name == "pow":  # Any other power can give a NaN or overflow.
        return dtype == torch.float32 and node.args[1] in (2, 3)
    if name == "upsample_nearest2d":  # At other scales, it rounds to another pixel.
        scales: Any = node.args[2]
        return bool(scales) and all(scale == int(scale) for scale in scales)
    if dtype in (torch.int32, torch.int64):
        return name in GIVING_INTEGERS
    if dtype == torch.bool:
        return name in GIVING_BOOLS
    return dtype == torch.float32 and name in GIVING_FLOATS


def _changes_an_alias(node: Any) -> bool:
    """Whether this operation works in place on a tensor that may share its memory with another."""
    if not works_in_place(node):
        return False
    return any(_name(other) in VIEWS | CASTS for other in (node.args[0], *node.args[0].users))


def in_domain(values: Array) -> bool:
    """Whether a graph may take these values. It takes no NaN."""
    if values.dtype == bool or not values.size:
        return True
    limit = _LARGEST_FLOAT if values.dtype.kind == "f" else _LARGEST_INTEGER
    return bool(-limit <= values.min().item() and values.max().item() <= limit)


def is_finite(output: Array) -> bool:
    """Whether a graph's output holds no NaN, and nothing that may stand for an infinity."""
    return bool((np.abs(output) < _NEARLY_INFINITE).all())


def add_domain_checks(model: Any, program: torch.export.ExportedProgram, ops: Any) -> None:
    """Add a result for each operation that has a domain: whether its operands have left it."""
    arguments = [value for node in program.graph.nodes for value in node.args]
    has_infinity = any(value in (math.inf, -math.inf) for value in arguments) or any(
        weight.isinf().any() for weight in _weights(program)
    )
    from_values = set[str]()
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        varies = [source.get_node().get_name() in from_values for source in node.input_values()]
        if kind == "Parameter" or (any(varies) and kind != "ShapeOf"):
            from_values.add(node.get_name())
            if (is_outside := _outside_domain(node, varies, has_infinity, ops)) is not None:
                flat = ops.reshape(is_outside, np.array([-1]), False)
                model.add_results([ops.result(ops.reduce_logical_or(flat, np.array([0])))])


def _outside_domain(node: Any, varies: list[bool], has_infinity: bool, ops: Any) -> Any:
    """Return a graph that marks where `node` would make a NaN, lose digits or take a bad index."""
    kind = node.get_type_name()
    operands = node.input_values()

    def floats(index: int) -> Any:
        return ops.convert(operands[index], np.float32)

    def above(values: Any, limit: float) -> Any:
        return ops.greater(values, np.float32(limit))

    def below(values: Any, limit: float) -> Any:
        return ops.less(values, np.float32(limit))

    def infinite(values: Any) -> Any:
        return below(values, -_NEARLY_INFINITE) if has_infinity else ops.is_inf(values)

    if kind in ("Gather", "GatherElements") and varies[1]:
        axis = operands[2] if kind == "Gather" else np.int64(node.get_attributes()["axis"])
        size = ops.gather(ops.shape_of(operands[0]), axis, np.int64(0))
        index = ops.convert(operands[1], np.int64)
        return ops.logical_or(ops.less(index, np.int64(0)), ops.greater_equal(index, size))
    if kind.startswith(("GatherND", "Scatter")) and varies[1]:
        raise NotImplementedError(f"OpenVINO does not check the indices of {kind}")
    if kind == "Sqrt":
        return below(floats(0), 0)
    if kind == "Log":
        return below(floats(0), _SMALLEST_FLOAT)
    if kind == "Divide" and varies[1]:
        return below(ops.abs(floats(1)), _SMALLEST_FLOAT)
    if kind == "Exp":
        return above(floats(0), _LARGEST_EXPONENT)
    if kind in ("Softmax", "LogSoftmax"):  # A row that is wholly masked with infinities.
        return infinite(ops.reduce_max(floats(0), np.array([node.get_attributes()["axis"]])))
    if kind == "ScaledDotProductAttention" and len(operands) > 3:  # The same, by its mask.
        if not len(operands[3].get_partial_shape()):
            return None  # A scalar stands for no mask.
        best = ops.reduce_max(floats(3), np.array([-1]))
        return infinite(best) if operands[3].get_element_type().is_real() else below(best, 0.5)
    if node.get_output_element_type(0).is_integral_number():
        if kind in ("Add", "Subtract", "Multiply"):
            combine = ops.multiply if kind == "Multiply" else ops.add
            return above(combine(ops.abs(floats(0)), ops.abs(floats(1))), _LARGEST_INTEGER)
        if kind in ("CumSum", "ReduceSum"):
            return above(ops.reduce_sum(ops.abs(floats(0)), operands[1]), _LARGEST_INTEGER)
    return None
