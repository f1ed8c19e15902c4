"""Bounds checks on embedding indices, since one out of range aborts compiled code."""

import torch
from torch import Tensor, fx
from torch.nn.functional import embedding

from torchferry._base import torch_private


def guard_embeddings(module: fx.GraphModule) -> None:
    """Pass the indices of each embedding on the CPU through the check."""
    for node in list(module.graph.nodes):
        is_lookup = node.target is embedding and len(node.args) > 1
        if is_lookup and torch_private.example_of(node).is_cpu:
            with module.graph.inserting_before(node):
                rows = module.graph.call_method("size", (node.args[1], 0))
                check = torch.ops.torchferry.check_indices.default
                node.update_arg(0, module.graph.call_function(check, (node.args[0], rows)))


# As an operator of its own it is not fused into a parallel loop, which no exception can leave.
@torch.library.custom_op("torchferry::check_indices", mutates_args=())
def _check_indices(indices: Tensor, rows: int) -> Tensor:
    for index in map(int, indices.aminmax() if indices.numel() else ()):
        if not 0 <= index < rows:
            raise IndexError(f"Index {index} is out of range for an embedding of {rows} rows.")
    return indices.clone(memory_format=torch.contiguous_format)


@_check_indices.register_fake
def _(indices: Tensor, rows: int) -> Tensor:
    return indices.new_empty(indices.shape)
