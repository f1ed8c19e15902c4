"""`Compiled`: a module under `torch.compile`, with its weights frozen into each graph."""

import copy
import itertools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchferry._base import torch_private

_serial = itertools.count()


class Compiled:
    """Compiles a graph for each path that the model takes, when a call first takes it."""

    def __init__(self, model: nn.Module, cuda_graphs: bool) -> None:
        self._model = model
        self._graphs: list[Callable[..., Any]] = []
        # Dynamo keeps its backends and their results forever, so they must not own the weights.
        this = weakref.proxy(self)

        def backend(traced: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            index = len(this._graphs)
            this._graphs.append(_compile(this._model, traced, inputs, cuda_graphs))
            return lambda *values: this._graphs[index](*values)

        # Dynamo caches graphs and the shapes it has seen by a function's code and name. With
        # its own, a model does not use up the recompile limit of the others.
        code = _call.__code__.replace(co_name=f"optimized_{next(_serial)}")
        with torch_private.keeping_validation():
            function = FunctionType(code, dict(globals()))
            self._compiled = torch.compile(function, fullgraph=True, backend=backend)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(self._model, args, kwargs)


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def _compile(
    model: nn.Module, traced: fx.GraphModule, inputs: list[Any], cuda_graphs: bool
) -> Callable[..., Any]:
    """Compile one graph, which Dynamo calls with the weights among its inputs."""
    owned = {id(tensor) for tensor in torch_private.all_tensors(model)}
    weights = {index: value for index, value in enumerate(inputs) if id(value) in owned}
    free = [index for index in range(len(inputs)) if index not in weights]
    options = {
        "freezing": True,
        "triton.cudagraphs": cuda_graphs,
        "post_grad_custom_post_pass": _leave_indexing_to_torch,
    }
    frozen = _freeze(traced, weights)
    compiled = torch_private.inductor(frozen, [inputs[index] for index in free], options)

    def run(*values: Any) -> Any:
        if any(values[index] is not weight for index, weight in weights.items()):
            return traced(*values)  # A weight has been replaced since.
        outputs = compiled(*(values[index] for index in free))
        if cuda_graphs:  # The next replay overwrites the graph's own outputs.
            return [value.clone() if isinstance(value, Tensor) else value for value in outputs]
        return outputs

    return run


def _freeze(traced: fx.GraphModule, weights: dict[int, Tensor]) -> fx.GraphModule:
    """Return a copy of the graph that holds the inputs at these positions as constants."""
    frozen = fx.GraphModule(traced, copy.deepcopy(traced.graph))
    inputs = [node for node in frozen.graph.nodes if node.op == "placeholder"]
    start = next(node for node in frozen.graph.nodes if node.op != "placeholder")
    for index, weight in weights.items():
        frozen.register_buffer(f"weight_{index}", weight)
        with frozen.graph.inserting_before(start):
            inputs[index].replace_all_uses_with(frozen.graph.get_attr(f"weight_{index}"))
        frozen.graph.erase_node(inputs[index])
    frozen.recompile()
    return frozen


def _leave_indexing_to_torch(graph: fx.Graph) -> None:
    """Have torch's own kernels run what takes indices on the CPU, since they raise on a bad one."""
    # Compiled code checks indices inside a parallel loop, where an exception aborts the process.
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name.startswith(("embedding", "gather", "index", "scatter", "take")):
            result = node.meta.get("val")
            if isinstance(result, Tensor) and result.is_cpu:
                torch_private.run_uncompiled(node)
