"""Graph rewrites: weight freezing, batch norm folding and weight packing."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import batch_norm, linear
from torch.nn.utils import fuse_conv_bn_weights

from torchferry._base import torch_private

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
# Stands for a size that varies. It only guides the choice of a layout, and any size then runs.
_TYPICAL_SIZE = 64


def freeze(traced: fx.GraphModule, weights: Mapping[int, Tensor]) -> fx.GraphModule:
    """A copy of the graph that holds the inputs at these positions as constants."""
    frozen = fx.GraphModule(traced, copy.deepcopy(traced.graph))
    inputs = [node for node in frozen.graph.nodes if node.op == "placeholder"]
    start = next(node for node in frozen.graph.nodes if node.op != "placeholder")
    for index, weight in weights.items():
        inputs[index].replace_all_uses_with(_add_constant(frozen, f"weight_{index}", weight, start))
        frozen.graph.erase_node(inputs[index])
    return frozen


def fold_batch_norms(frozen: fx.GraphModule) -> None:
    """Fold each norm that alone reads a convolution's output.

    Every call gets new weights, so a convolution that is called twice can feed two norms.
    """
    for norm in list(frozen.graph.nodes):
        if not _is_fixed_norm(norm):
            continue
        conv, mean, variance, scale, shift, _, _, eps = norm.args
        if not _is_convolution(conv) or len(conv.users) > 1:
            continue
        parts = (*conv.args[1:3], mean, variance, scale, shift)
        if not all(part is None or _is_constant(part) for part in parts):
            continue
        values: list[Any] = [part and getattr(frozen, part.target) for part in parts]
        weight = values[0]
        if torch_private.example_of(conv).dim() != weight.dim():
            continue  # With no batch axis, the norm's channels are not the convolution's.
        precise = torch.promote_types(weight.dtype, torch.float32)
        values = [None if value is None else value.to(precise) for value in values]
        values.insert(4, eps)
        fused = fuse_conv_bn_weights(*values)
        for index, parameter in enumerate(fused, start=1):
            value = parameter.detach().to(weight.dtype)
            conv.update_arg(
                index, _add_constant(frozen, f"{conv.name}_folded_{index}", value, conv)
            )
        norm.replace_all_uses_with(conv)
        frozen.graph.erase_node(norm)


def pack_weights(frozen: fx.GraphModule, *, linear_too: bool) -> None:
    """Give float32 layers on the CPU their weights in oneDNN's layout, instead of at every call.

    The compiler does this too, but only for a graph of one batch size.
    """
    packed_convolution, packed_linear = torch_private.packed_operators()
    for node in list(frozen.graph.nodes):
        if not _is_packable(node) or (node.target is linear and not linear_too):
            continue
        source, weight, bias, *options = node.args
        value = getattr(frozen, weight.target)
        shape = _typical_shape(source)
        if node.target is linear:
            packed = torch_private.pack_linear(value, math.prod(shape[:-1]))
            node.target = packed_linear
        else:
            stride, padding, dilation, groups = options
            options = [padding, stride, dilation, groups]
            packed = torch_private.pack_convolution(value, options, shape)
            node.target = packed_convolution
        weight = _add_constant(frozen, f"{node.name}_packed", packed, node)
        node.args = (source, weight, bias, *options, "none", [], "")  # No activation is fused.


def finish(frozen: fx.GraphModule) -> None:
    """Free the weights that were replaced, and write the graph's code afresh."""
    for node in list(frozen.graph.nodes):
        if node.op == "get_attr" and not node.users:
            frozen.graph.erase_node(node)
    used = {node.target for node in frozen.graph.nodes}
    for name in dict(frozen.named_buffers(recurse=False)).keys() - used:
        delattr(frozen, name)
    frozen.recompile()


def _typical_shape(node: fx.Node) -> list[int]:
    sizes = torch_private.example_of(node).shape
    return [size if isinstance(size, int) else _TYPICAL_SIZE for size in sizes]


def _is_packable(node: fx.Node) -> bool:
    if node.target is linear and len(node.args) == 3:
        axes: tuple[int, ...] = (2, 3, 4)
    elif node.target is torch.conv2d and len(node.args) == 7:
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in node.args[3:6]):
            return False  # Such as padding="same".
        axes = (4,)
    else:
        return False
    output = torch_private.example_of(node)
    is_plain = output.is_cpu and output.dtype == torch.float32 and output.dim() in axes
    return is_plain and _is_constant(node.args[1])


def _is_convolution(node: fx.Node) -> bool:
    return node.target in _CONVOLUTIONS and len(node.args) >= 3


def _is_fixed_norm(node: fx.Node) -> bool:
    """Whether this is a batch norm that uses stored statistics, called as the modules call it."""
    if node.target is not batch_norm or len(node.args) != 8:
        return False
    training, _, eps = node.args[5:]
    return training is False and isinstance(eps, float)


def _is_constant(node: Any) -> bool:
    """Any other kind of user might write into the tensor."""
    return node.op == "get_attr" and all(
        _is_convolution(user) or _is_fixed_norm(user) or user.target is linear
        for user in node.users
    )


def _add_constant(module: fx.GraphModule, name: str, value: Tensor, before: fx.Node) -> fx.Node:
    module.register_buffer(name, value)
    with module.graph.inserting_before(before):
        return module.graph.get_attr(name)
