"""Full-graph tracing of a model, and lowering of each graph to a faster function.

Dynamo does the tracing because its guards trace again whenever the model would take another path.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchferry._base import torch_private
from torchferry._optimize import rewrite
from torchferry._optimize.steps import COMPILE, CUDA_GRAPHS, FOLD, PACK

_serial = itertools.count()


class Traced:
    """A callable that runs `model` with `steps` applied, compiling each new graph on demand."""

    def __init__(self, model: nn.Module, steps: Sequence[str]) -> None:
        self._model, self._steps = model, steps
        self._graphs: list[Callable[..., Any]] = []
        # Dynamo keeps its backends and their results forever, so they must not own the weights.
        this = weakref.proxy(self)

        def backend(traced: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            index = len(this._graphs)
            this._graphs.append(_lower(this._model, this._steps, traced, inputs))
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


def _lower(
    model: nn.Module, steps: Sequence[str], traced: fx.GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    """Apply the steps to one graph. Dynamo passes the weights among its inputs."""
    owned = {id(tensor) for tensor in torch_private.all_tensors(model)}
    weights = {index: value for index, value in enumerate(inputs) if id(value) in owned}
    versions = [(index, weight, torch_private.version(weight)) for index, weight in weights.items()]
    free = [index for index in range(len(inputs)) if index not in weights]

    frozen = rewrite.freeze(traced, weights)
    if FOLD in steps:
        rewrite.fold_batch_norms(frozen)
    if PACK in steps:
        # The compiler fails on linear layers that it has not packed itself.
        rewrite.pack_weights(frozen, linear_too=COMPILE not in steps)
    if COMPILE in steps:
        from torchferry._optimize import bounds  # Importing it registers an operator.

        bounds.guard_embeddings(frozen)
    rewrite.finish(frozen)
    fast: Callable[..., Any] = frozen
    if COMPILE in steps:
        options = {"freezing": True, "triton.cudagraphs": CUDA_GRAPHS in steps}
        fast = torch_private.inductor(frozen, [inputs[index] for index in free], options)

    def run(*values: Any) -> Any:
        for index, weight, version in versions:
            if values[index] is not weight or torch_private.version(weight) != version:
                return traced(*values)  # The constants are out of date.
        outputs = fast(*(values[index] for index in free))
        if CUDA_GRAPHS in steps:  # The next replay overwrites the graph's own outputs.
            return [value.clone() if isinstance(value, Tensor) else value for value in outputs]
        return outputs

    return run
