"""`Exported`: a module's graph for one kind of call, from `torch.export`."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchferry._base import torch_private
from torchferry.tree import _spec

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


class Unsupported(Exception):
    """A graph cannot stand in for the model in this call."""


class Call:
    """The arguments of a call, as its tensors and all the rest, which a graph has built in."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._leaves, self._spec = _spec.split((args, kwargs), _is_no_plain_container)
        self.tensors: list[Tensor] = [leaf for leaf in self._leaves if type(leaf) is Tensor]
        self.shapes = tuple([tensor.shape for tensor in self.tensors])
        # Exported guards do not always say that two inputs have the same rows.
        rows = [shape[:1] for shape in self.shapes]
        self.kind: Hashable = self._spec, *map(_kind_of, self._leaves), *map(rows.index, rows)

    def on(self, module: nn.Module, tensors: Sequence[Tensor]) -> Any:
        """Make the same call on other tensors."""
        others = iter(tensors)
        leaves = [next(others) if type(leaf) is Tensor else leaf for leaf in self._leaves]
        args, kwargs = _spec.build(self._spec, leaves)
        return module(*args, **kwargs)


def _is_no_plain_container(value: object) -> bool:
    return type(value) not in (tuple, list, dict)


def _kind_of(leaf: Any) -> tuple[Any, Any]:
    if type(leaf) is Tensor and leaf.is_cpu and leaf.layout is torch.strided and leaf.numel():
        return leaf.dtype, leaf.dim()
    if isinstance(leaf, _CONSTANTS):
        return type(leaf), leaf
    raise Unsupported(f"An argument is a {type(leaf).__name__} that a graph cannot take.")


class Exported:
    """`program` takes a call's tensors and gives those of its output.

    Every axis may vary if the model allows it, but for those of images unless `any_size`.
    """

    def __init__(self, module: nn.Module, call: Call, any_size: bool) -> None:
        def axes(tensor: Tensor) -> dict[int, Any]:
            varying = tensor.dim() if any_size or tensor.dim() < 4 else 1
            return dict.fromkeys(range(varying), torch.export.Dim.AUTO)

        found: list[Any] = []
        tensors = tuple(t.clone(memory_format=torch.contiguous_format) for t in call.tensors)
        with torch_private.keeping_validation():
            self.program = torch.export.export(
                _Flat(module, call, found.append),
                tensors,
                dynamic_shapes=(tuple(map(axes, tensors)),),
            )
        leaves, self._spec = found[-1]
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        for leaf in (*self._leaves, *_hidden_in(self._spec)):
            if leaf is not Tensor and not isinstance(leaf, _CONSTANTS):
                raise Unsupported(
                    f"The output holds a {type(leaf).__name__}, which a graph cannot give."
                )
        self._varies, self._guards_hold = torch_private.shape_guards(self.program)
        # Which pixel is the nearest is rounded in another way at some sizes.
        self.picks_nearest = any("nearest" in str(node.target) for node in self.program.graph.nodes)
        self.accepts = functools.lru_cache(4096)(self._accepts)

    def _accepts(self, shapes: tuple[torch.Size, ...]) -> bool:
        """Export takes an axis that varies to be above 1. The caller tries out a size of 1."""
        sizes = (size for shape in shapes for size in shape)
        return self._guards_hold([max(n, 1 + v) for n, v in zip(sizes, self._varies, strict=True)])

    def output(self, tensors: Sequence[Tensor]) -> Any:
        """The model's own structure around the graph's results."""
        results = iter(tensors)
        return _spec.build(self._spec, [next(results) if x is Tensor else x for x in self._leaves])


def _hidden_in(spec: _spec.Spec) -> list[Any]:
    """The tensors and sizes beside the containers' items, which a graph would not renew."""
    beside = _spec.split(spec.rest)[0]
    own = [leaf for leaf in beside if isinstance(leaf, Tensor | torch.SymInt | torch.SymFloat)]
    return own + [leaf for child in spec.children for leaf in _hidden_in(child)]


class _Flat(nn.Module):
    """Export knows only the containers that are registered with torch, so it is shown none."""

    def __init__(self, module: nn.Module, call: Call, note_output: Any) -> None:
        super().__init__()
        self.module, self._run, self._note_output = module, call.on, note_output

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        leaves, spec = _spec.split(self._run(self.module, tensors))
        self._note_output((leaves, spec))
        return tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))
