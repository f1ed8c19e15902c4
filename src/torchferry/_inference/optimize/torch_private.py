"""The private parts of torch that optimizing needs. They load on first use, which is slow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributions import Distribution


def inductor(
    graph: fx.GraphModule, inputs: list[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    """Compile one graph. `torch.compile` freezes weights only if a global setting says so."""
    from torch._inductor import compile as compile_graph

    compiled: Callable[..., Any] = compile_graph(graph, inputs, options)
    return compiled


def compile_errors() -> tuple[type[Exception], ...]:
    """What a compiled function raises when it could not be compiled, and so has not run."""
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def version(tensor: Tensor) -> int:
    """A count that goes up when the tensor is changed in place."""
    return tensor._version


@contextmanager
def keeping_validation() -> Iterator[None]:
    """The first `torch.compile` of a process stops all distributions checking their arguments."""
    validating = Distribution._validate_args
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validating)


def pack_convolution(weight: Tensor, geometry: list[Any], shape: list[int]) -> Tensor:
    """Lay a weight out for oneDNN. `geometry` is the padding, stride, dilation and groups."""
    packed: Tensor = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, shape)
    return packed


def pack_linear(weight: Tensor, rows: int) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return packed


def packed_operators() -> tuple[Any, Any]:
    """The convolution and linear layer that take packed weights, which the compiler can fuse."""
    return (
        torch.ops.mkldnn._convolution_pointwise.default,
        torch.ops.mkldnn._linear_pointwise.default,
    )
