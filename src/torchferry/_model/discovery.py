"""Discovery of the modules that a callable runs."""

import dis
import functools
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

from torchferry._model.user_code import closure_of

T = TypeVar("T")

_MAX_DEPTH = 8
_LIBRARIES = frozenset({"torch", "numpy", "torchferry", "transformers", *sys.stdlib_module_names})
_MAX_LIST_LENGTH = 256  # Anything longer is data, not an ensemble.


def find_modules(*callables: object) -> list[nn.Module]:
    """The modules among these callables, or named in their closures, globals and attributes."""
    return find_instances(nn.Module, *callables)


def find_instances(kind: type[T], *callables: object) -> list[T]:
    """Like `find_modules`, for objects of another class."""
    found: dict[int, T] = {}
    seen: dict[tuple[int, frozenset[str]], object] = {}

    def visit(value: object, names: frozenset[str], depth: int) -> None:
        if isinstance(value, kind):
            found[id(value)] = value
        elif depth < _MAX_DEPTH and (id(value), names) not in seen:
            seen[id(value), names] = value
            parts, names = _referents(value, names)
            for part in parts:
                visit(part, names, depth + 1)

    for value in callables:
        if value is not None:
            visit(value, frozenset(), 0)
    return list(found.values())


def _referents(value: object, names: frozenset[str]) -> tuple[list[Any], frozenset[str]]:
    """The objects that `value` refers to. `names` are the attributes that its user reads."""
    parts: list[Any] = []
    if isinstance(value, Tensor | type | str | bytes | int | float) or _is_library_code(value):
        return parts, names
    if isinstance(value, FunctionType):
        global_names, names = _names(value.__code__)
        parts += closure_of(value).values()
        parts += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        parts += [value.__globals__[name] for name in global_names if name in value.__globals__]
    elif isinstance(value, MethodType):
        if not isinstance(value.__self__, nn.Module) and isinstance(value.__func__, FunctionType):
            parts.append(value.__func__)
            names = _names(value.__func__.__code__)[1]
        parts.insert(0, value.__self__)
    elif isinstance(value, functools.partial):
        parts += [value.func, *value.args, *value.keywords.values()]
        if isinstance(value.func, FunctionType):
            names = _names(value.func.__code__)[1]
    elif isinstance(value, list | tuple | dict):
        if len(value) <= _MAX_LIST_LENGTH:
            parts += value.values() if isinstance(value, dict) else value
    else:
        state = getattr(value, "__dict__", None)
        if isinstance(state, dict):
            parts += [state[name] for name in sorted(names & state.keys())]
        if not isinstance(value, ModuleType):
            for name in ("__call__", *sorted(names)):
                method = getattr(type(value), name, None)
                method = method.fget if isinstance(method, property) else method
                if isinstance(method, FunctionType):
                    parts.append(MethodType(method, value))
    return parts, names


def _is_library_code(value: object) -> bool:
    """Whether this is library code, which holds no user's module except in a closure."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    if isinstance(value, FunctionType) and not value.__closure__:
        return str(value.__module__).partition(".")[0] in _LIBRARIES
    return False


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that code loads, and all the names that it uses, inner functions included."""
    loads = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            loads += _names(inner)[0]
            names |= _names(inner)[1]
    return tuple(dict.fromkeys(loads)), frozenset(names)
