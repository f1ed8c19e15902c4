"""Decorators that define an autograd Function as two plain functions, with no `ctx`.

>>> from torchferry import autograd
>>> class Cube(torch.autograd.Function):
...     @autograd.forward(0)
...     def forward(x):
...         return x**3
...     @autograd.backward
...     def backward(grad, x):
...         return grad * 3 * x**2
>>> x = torch.tensor(2.0, requires_grad=True)
>>> Cube.apply(x).backward()
>>> x.grad
tensor(12.)
"""

import copyreg
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from torchferry._base.options import check_integer

__all__ = ["as_module", "backward", "forward"]

_Fn = Callable[..., Any]


def forward(*saved: int, compile: bool = False) -> Callable[[_Fn], Any]:
    """Decorate a Function's forward. `saved` are the indices of the arguments that backward needs.

    They may be tensors or anything else. With `compile`, this function and its backward go through
    `torch.compile` when they are first used.
    """
    if saved and callable(saved[0]):
        raise TypeError("Write @forward() with brackets, and in them the indices to save.")
    for index in saved:
        check_integer("The index of a saved argument", index, least=0)

    def decorate(fn: _Fn) -> Any:
        parameters = list(inspect.signature(fn).parameters.values())
        if not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
            _check_saved(fn, saved, len(parameters))
        defaults = [p.default for p in parameters if p.kind is not p.VAR_POSITIONAL]
        compiled = _compile_lazily(fn)

        def with_context(ctx: Any, *args: Any) -> Any:
            output = (compiled if compile else fn)(*args)
            arguments = [*args, *defaults[len(args) :]]
            _check_saved(fn, saved, len(arguments))
            kept = [arguments[index] for index in saved]
            # Tensors go through torch, which frees them and notices changes made in place.
            ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in kept])
            ctx.constants = [None if isinstance(each, Tensor) else each for each in kept]
            ctx.compile = compile
            return output

        with_context.__doc__ = fn.__doc__
        return staticmethod(with_context)

    return decorate


def backward(fn: _Fn) -> Any:
    """Decorate a Function's backward, which gets each output's gradient, then the saved arguments.

    It returns a gradient, or `None`, for each argument of forward.
    """
    compiled = _compile_lazily(fn)

    def with_context(ctx: Any, *grads: Tensor) -> Any:
        if not hasattr(ctx, "constants"):
            raise TypeError(f"{fn.__qualname__} needs a forward decorated with @forward(...).")
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        kept = [constant if tensor is None else tensor for tensor, constant in pairs]
        # Grad mode is on here only for higher derivatives, which compiled code cannot give.
        run = compiled if ctx.compile and not torch.is_grad_enabled() else fn
        return run(*grads, *kept)

    with_context.__doc__ = fn.__doc__
    return staticmethod(with_context)


def as_module(function: type[torch.autograd.Function]) -> type[nn.Module]:
    """Return a module class whose forward applies `function`. It and its instances pickle."""
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        raise TypeError(f"Expected a subclass of torch.autograd.Function, not {function!r}.")
    return _module_class(function)


def _check_saved(fn: _Fn, saved: tuple[int, ...], count: int) -> None:
    if saved and max(saved) >= count:
        raise IndexError(
            f"Cannot save argument {max(saved)}: {fn.__qualname__} has {count}, counted from 0."
        )


def _compile_lazily(fn: _Fn) -> _Fn:
    """Defer `torch.compile`, which takes seconds to load, until the first call."""
    compiled = functools.cache(lambda: torch.compile(fn))

    def run(*args: Any) -> Any:
        return fn(*args) if torch.compiler.is_compiling() else compiled()(*args)

    return run


class _GeneratedClass(type):
    """The type of `as_module`'s classes, which pickle cannot look up by name."""


class _FunctionModule(nn.Module, metaclass=_GeneratedClass):
    function: ClassVar[Any]

    def forward(self, *args: Any) -> Any:
        return self.function.apply(*args)


@functools.cache
def _module_class(function: type[torch.autograd.Function]) -> type[nn.Module]:
    members = {"function": function, "__doc__": function.__doc__, "__module__": __name__}
    return cast("type[nn.Module]", _GeneratedClass(function.__name__, (_FunctionModule,), members))


def _reduce_class(cls: Any) -> str | tuple[Any, ...]:
    is_generated = cls.__bases__ == (_FunctionModule,)  # A user's subclass has a name to go by.
    return (as_module, (cls.function,)) if is_generated else cls.__qualname__


copyreg.pickle(_GeneratedClass, _reduce_class)
