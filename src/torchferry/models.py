"""Functions that find, freeze and initialize the parts of a model.

Wherever a function takes `modules`, that is one module or any iterable of them, nested or not.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from torchferry._base.torch_private import compiled_original

__all__ = [
    "NORM_TYPES",
    "Module",
    "first_parameter",
    "initialize",
    "is_trainable",
    "norm_parameters",
    "parameters",
    "set_trainable",
    "sgd",
    "unwrap",
    "visit",
]

_Modules: TypeAlias = "nn.Module | Iterable[_Modules]"

NORM_TYPES: tuple[type[nn.Module], ...] = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.LazyBatchNorm1d,
    nn.LazyBatchNorm2d,
    nn.LazyBatchNorm3d,
    nn.SyncBatchNorm,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
    nn.LazyInstanceNorm1d,
    nn.LazyInstanceNorm2d,
    nn.LazyInstanceNorm3d,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.RMSNorm,
)
"""torch's batch, instance, group, layer and RMS norms, for `isinstance`."""


class Module(nn.Module):
    """A module whose subclasses need no `super().__init__()`. Calling it anyway does no harm.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.factor = nn.Parameter(torch.ones(()))
    >>> list(Scale().state_dict())
    ['factor']
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__new__(cls)
        nn.Module.__init__(module)
        return module

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Running nn.Module's own __init__ again would drop the layers set so far. Another base's
        # has work to do, and stray arguments should get torch's error.
        if args or kwargs or super(Module, type(self)).__init__ is not nn.Module.__init__:
            super().__init__(*args, **kwargs)


def unwrap(model: nn.Module) -> nn.Module:
    """Return the module inside any nesting of DDP, DataParallel and `torch.compile`.

    >>> net = nn.Linear(2, 1)
    >>> unwrap(nn.DataParallel(net)) is net
    True
    """
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if isinstance(model, nn.Module) and (original := compiled_original(model)) is not None:
        return unwrap(original)
    return model


def parameters(modules: _Modules, *, trainable: bool | None = None) -> list[nn.Parameter]:
    """List the parameters in order, tied ones once. `trainable` keeps one kind only.

    >>> net = nn.Linear(2, 1)
    >>> len(parameters([net, net])), len(parameters(net, trainable=False))
    (2, 0)
    """
    found = dict.fromkeys(_each_parameter(modules))
    return [each for each in found if trainable is None or each.requires_grad == trainable]


def first_parameter(modules: _Modules) -> nn.Parameter | None:
    """Return the first parameter, or `None` if there is none."""
    return next(_each_parameter(modules), None)


def is_trainable(modules: _Modules) -> bool:
    """Tell whether any parameter requires a gradient."""
    return any(parameter.requires_grad for parameter in _each_parameter(modules))


def set_trainable(modules: _Modules, flag: bool) -> None:
    """Freeze or unfreeze every parameter. Train and eval modes stay as they are.

    Freezing drops the gradient too, since an optimizer moves any parameter that has one.
    Integer parameters cannot be trained, and stay frozen.

    >>> net = nn.Linear(2, 1)
    >>> set_trainable(net, False)
    >>> is_trainable(net)
    False
    """
    if not isinstance(flag, bool):
        raise TypeError(f"flag must be True or False, not {flag!r}.")
    for parameter in parameters(modules):
        parameter.requires_grad = flag and (parameter.is_floating_point() or parameter.is_complex())
        if not flag:
            parameter.grad = None


def norm_parameters(model: _Modules, *, bias: bool = True) -> list[nn.Parameter]:
    """List the parameters of the norm layers; with `bias=False`, leave out their biases.

    >>> len(norm_parameters(nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3))))
    2
    """
    found = (
        parameter
        for module in _parents_first(model)
        if isinstance(module, NORM_TYPES)
        for name, parameter in module.named_parameters()
        if bias or name != "bias"
    )
    return list(dict.fromkeys(found))


def visit(modules: _Modules, fn: Callable[[nn.Module], object]) -> None:
    """Call `fn` once on every module and submodule, each after all of its parents.

    >>> visit(nn.Sequential(nn.ReLU()), lambda module: print(type(module).__name__))
    Sequential
    ReLU
    """
    for module in _parents_first(modules):
        fn(module)


def initialize(model: _Modules, fn: Callable[[Tensor], object] = nn.init.kaiming_normal_) -> None:
    """Fill each layer's weights in place with `fn`, and zero that layer's biases.

    Norms, frozen parameters, 1-D weights and weights that are computed (weight norm, spectral norm)
    are left alone. An embedding's padding row stays zero.

    >>> net = nn.Linear(2, 1)
    >>> initialize(net, nn.init.ones_)
    >>> net.weight.tolist(), net.bias.tolist()
    ([[1.0, 1.0]], [0.0])
    """
    layers = [module for module in _parents_first(model) if not isinstance(module, NORM_TYPES)]
    weights: dict[Tensor, None] = {}
    zeros: list[Tensor] = []
    for layer in layers:
        own = {name: p for name, p in layer.named_parameters(recurse=False) if p.requires_grad}
        if any(nn.parameter.is_lazy(parameter) for parameter in own.values()):
            raise ValueError(
                f"{type(layer).__name__} has no weights yet. Run the model on one batch first."
            )
        matrices = [p for name, p in own.items() if _is_named(name, "weight") and p.ndim > 1]
        if not matrices:
            continue
        weights.update(dict.fromkeys(matrices))
        zeros += [p for name, p in own.items() if _is_named(name, "bias")]
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.padding_idx is not None:
            zeros.append(layer.weight.detach()[layer.padding_idx])
    with torch.no_grad():
        for weight in weights:
            fn(weight)
        for values in zeros:  # These come last because an output layer may share an embedding.
            values.zero_()


def sgd(momentum: float) -> Callable[..., torch.optim.SGD]:
    """Return a picklable factory of SGD optimizers with this momentum.

    >>> sgd(0.9)(nn.Linear(2, 1).parameters(), lr=0.1).defaults["momentum"]
    0.9
    """
    if not momentum >= 0:
        raise ValueError(f"momentum must be at least 0, not {momentum}.")
    return functools.partial(torch.optim.SGD, momentum=momentum)


def _is_named(name: str, role: str) -> bool:
    """Match `weight`, attention's `in_proj_weight` and a recurrent layer's `weight_ih_l0`."""
    return name.endswith(role) or name.startswith((f"{role}_ih", f"{role}_hh", f"{role}_hr"))


def _roots(modules: _Modules) -> Iterator[nn.Module]:
    if isinstance(modules, nn.Module):
        yield modules
    elif isinstance(modules, Iterable) and not isinstance(modules, str | Tensor):
        for item in modules:
            yield from _roots(item)
    else:
        raise TypeError(
            f"Expected a module or an iterable of modules, but found {type(modules).__name__}. "
            "For a dict of modules, pass its values()."
        )


def _each_parameter(modules: _Modules) -> Iterator[nn.Parameter]:
    for root in _roots(modules):
        yield from root.parameters()


def _parents_first(modules: _Modules) -> list[nn.Module]:
    """Order the modules as `Module.modules()` does, but a shared one after its last parent."""
    seen: set[int] = set()
    finished: list[nn.Module] = []

    def descend(siblings: Iterable[nn.Module]) -> None:
        for module in reversed(list(siblings)):
            if id(module) not in seen:
                seen.add(id(module))
                descend(module.children())
                finished.append(module)

    descend(_roots(modules))
    return finished[::-1]
