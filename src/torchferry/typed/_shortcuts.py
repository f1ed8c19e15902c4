"""Fast paths for common methods. `__torch_function__` alone outweighs a tiny operation."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchferry._base.torch_private import run_plainly
from torchferry.typed._rules import CLASSES, ORDINARY_CLASSES, TYPING_ARGUMENTS, shared_meta

_SIMPLE_OPERANDS = {int, float, slice, tuple, Tensor}


def _of_one_tensor(operator: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or type(self) not in ORDINARY_CLASSES:
            return operator(self, *args, **kwargs)
        result = run_plainly(operator, (), (self, *args), kwargs)
        if type(result) is Tensor:
            result.__class__ = type(self)
            result.meta = self.meta.copy()  # type: ignore[attr-defined]
        return result

    return method


def _of_two_operands(operator: Callable[..., Any]) -> Callable[..., Any]:
    both_propagate = operator not in TYPING_ARGUMENTS

    def method(self: Any, other: Any) -> Any:
        kind = type(other)
        is_simple = kind in _SIMPLE_OPERANDS or kind is type(self)
        if is_dynamo_compiling() or not is_simple or type(self) not in ORDINARY_CLASSES:
            return operator(self, other)
        result = run_plainly(operator, (), (self, other), {})
        if type(result) is Tensor:
            shared = (
                shared_meta(self.meta, other.meta)
                if both_propagate and kind in CLASSES
                else self.meta
            )
            result.__class__ = type(self)
            result.meta = shared.copy()  # type: ignore[attr-defined]
        return result

    return method


SHORTCUTS = {
    name: shortcut(getattr(Tensor, name))
    for shortcut, names in [
        (_of_one_tensor, "view reshape flatten permute transpose squeeze unsqueeze"),
        (_of_one_tensor, "sum mean argmax clone float long"),
        (_of_two_operands, "__getitem__ __add__ __sub__ __mul__ __truediv__"),
    ]
    for name in names.split()
}
