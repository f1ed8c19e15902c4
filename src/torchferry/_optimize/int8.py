"""Products with weights in int8, with a scale for each row of activations and each output.

OpenVINO's int8 kernels take one fixed range. So each row is divided by its largest magnitude, which
brings it into [-1, 1], and the product is multiplied by that again.
"""

from typing import Any

import numpy as np

_FEWEST_WEIGHTS = 2**14  # In a smaller product the scaling costs more than int8 saves.


def quantize_products(model: Any, ops: Any) -> None:
    products = [node for node in model.get_ordered_ops() if _has_weights(node)]
    if not products:
        raise NotImplementedError("the model has no large linear layer")
    quantized: dict[tuple[str, int], tuple[Any, Any]] = {}  # Attention projects one input thrice.
    for product in products:
        source, weights = product.input_values()
        key = source.get_node().get_name(), source.get_index()
        if key not in quantized:
            quantized[key] = _quantized_rows(source, ops)
        rows, scales = quantized[key]
        values = weights.get_node().get_data()
        values = values if product.get_attributes()["transpose_b"] else values.T
        result = ops.multiply(
            ops.matmul(rows, _quantized_weights(values, ops), False, True), scales
        )
        product.output(0).replace(result.output(0))
    model.validate_nodes_and_infer_types()


def _has_weights(node: Any) -> bool:
    if node.get_type_name() != "MatMul" or node.get_attributes()["transpose_a"]:
        return False
    weights = node.input_value(1).get_node()
    if weights.get_type_name() != "Constant":
        return False
    values = weights.get_data()
    return bool(values.ndim == 2 and values.size >= _FEWEST_WEIGHTS)


def _quantized_rows(source: Any, ops: Any) -> tuple[Any, Any]:
    largest = ops.reduce_max(ops.absolute(source), np.array([-1]), True)
    scales = ops.maximum(largest, np.float32(1e-20))
    low, high = np.float32(-128 / 127), np.float32(1)
    return ops.fake_quantize(ops.divide(source, scales), low, high, low, high, 256), scales


def _quantized_weights(values: Any, ops: Any) -> Any:
    scales = np.maximum(np.abs(values).max(1, keepdims=True), 1e-20) / 127
    codes = np.ascontiguousarray(np.round(values / scales), np.int8)
    return ops.multiply(ops.convert(ops.constant(codes), np.float32), scales.astype(np.float32))
