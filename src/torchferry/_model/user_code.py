"""Which code is the user's, and what a function's bytecode does and names.

Bytecode is read, and not source, since a file may have been edited after it was imported.
"""

import bisect
import dis
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_LIBRARY_FOLDERS = (f"{Path(os.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
# These depend on the line breaks, on the number of constants, or on the imports around the code.
_LAYOUT = frozenset({"NOP", "EXTENDED_ARG", "PUSH_NULL"})
_CLASS_NOTES = frozenset({"__doc__", "__firstlineno__"})
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_LOADS_GLOBAL = frozenset({"LOAD_GLOBAL", "LOAD_NAME"})
_LOADS_ATTRIBUTE = frozenset({"LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"})
_READS_ANY = frozenset({"vars", "__dict__", "asdict", "astuple", "attrgetter", "methodcaller"})
# What follows `getattr` in `getattr(x.y, "name", default)`.
_CONSTANT_GETATTR = re.compile(
    r"\w+ (LOAD_ATTR )*LOAD_CONST ((LOAD_CONST|LOAD_FAST|BUILD_LIST|BUILD_MAP) )?(PRE)?CALL"
)

ANY_ATTRIBUTE = "*"
"""Among the attributes of code that computes a name, as in `getattr(self, mode)`."""


class Code(NamedTuple):
    """A function's code, with that of the functions inside it."""

    steps: list[tuple[str, Any]]
    globals: list[str]
    attributes: set[tuple[str, str]]  # Each after the global that it is taken from, or "".
    imports: list[tuple[str, tuple[str, ...] | None, int]]  # Module, names taken, and level.


@functools.lru_cache(maxsize=1024)
def read_code(code: CodeType) -> Code:
    """Read a code object, without its file, lines and docstrings."""
    steps = _steps(code)
    found = Code([("signature", _signature(code))], [], set(), [])
    root = ""
    takes_names = bool({"getattr", "hasattr"}.intersection(code.co_names))
    for index, (operation, argument) in enumerate(steps):
        named = set()
        if isinstance(argument, CodeType):
            inner = read_code(argument)
            found.globals.extend(inner.globals)
            found.attributes.update(inner.attributes)
            found.imports.extend(inner.imports)
            argument = inner.steps
        elif operation in _LOADS_GLOBAL:
            found.globals.append(argument)
            following = " ".join(step[0] for step in steps[index + 1 : index + 12])
            if argument == "getattr" and not _CONSTANT_GETATTR.match(following):
                named = {ANY_ATTRIBUTE}
        elif operation in _LOADS_ATTRIBUTE:
            found.attributes.add((root, argument))
        elif operation == "IMPORT_NAME":
            found.imports.append((argument, steps[index - 1][1], steps[index - 2][1]))
        elif operation == "MATCH_CLASS":
            named = {ANY_ATTRIBUTE} if argument else set(steps[index - 1][1])
        elif operation == "LOAD_CONST" and isinstance(argument, str):
            named = template_attributes(argument) | ({argument} if takes_names else set())
        found.attributes.update(("", name) for name in named)
        found.steps.append((operation, argument))
        if operation != "LOAD_ATTR":
            root = argument if operation in _LOADS_GLOBAL else ""
    if _READS_ANY.intersection(code.co_names):
        found.attributes.add(("", ANY_ATTRIBUTE))
    return found


def attributes_of(function: FunctionType) -> set[str]:
    """Return the attributes that a function reads, but for those of libraries, as in `os.path`."""
    named = set()
    for root, attribute in read_code(function.__code__).attributes:
        owner = function.__globals__.get(root)
        if not issubclass(type(owner), ModuleType) or not is_library(vars(owner)):
            named.add(attribute)
    return named


def template_attributes(text: str) -> set[str]:
    """Return the attributes that a template such as "Hello {user.name}" reads."""
    return {name for field in re.findall(r"\{ *\w+\.([\w.]+)", text) for name in field.split(".")}


def _signature(code: CodeType) -> tuple[object, ...]:
    stars = code.co_flags & (0x04 | 0x08)  # *args and **kwargs
    return code.co_varnames, code.co_argcount, code.co_kwonlyargcount, stars


def _steps(code: CodeType) -> list[tuple[str, Any]]:
    """Return each operation with its argument. A jump's is the index of its target."""
    bytecode = dis.Bytecode(code)
    kept: list[tuple[dis.Instruction, str, Any]] = []
    for op in bytecode:
        if op.opname == "STORE_NAME" and op.argval in _CLASS_NOTES:
            kept.pop()
        elif op.opname.count("_FAST") == 2:  # Python 3.13 joins two that share a line.
            for name, value in zip(re.findall(r"[A-Z]+_FAST", op.opname), op.argval, strict=True):
                kept.append((op, name, value))
        elif op.opname not in _LAYOUT:
            kept.append((op, op.opname.replace("LOAD_METHOD", "LOAD_ATTR"), op.argval))
    index_of = functools.partial(bisect.bisect_left, [op.offset for op, _, _ in kept])
    steps = [(name, index_of(value) if op.opcode in _JUMPS else value) for op, name, value in kept]
    for entry in getattr(bytecode, "exception_entries", ()):
        steps.append(("try", (index_of(entry.start), index_of(entry.end), index_of(entry.target))))
    return steps


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the values in a function's closure, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            values[name] = cell.cell_contents
    return values


def defaults_of(function: FunctionType) -> dict[str, Any]:
    """Return a function's default arguments, by name."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    values = function.__defaults__ or ()
    positional = zip(names[len(names) - len(values) :], values, strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def imports_of(function: FunctionType) -> list[ModuleType]:
    """Import the user's own modules that a function imports when it runs, and return them."""
    modules = []
    for name, taken, level in read_code(function.__code__).imports:
        # An import that fails here fails the call too, if the call comes to it.
        with suppress(Exception, SystemExit):
            if level or not _is_installed(name.partition(".")[0]):
                modules.append(__import__(name, function.__globals__, None, taken or (), level))
    return modules


def _is_installed(package: str) -> bool:
    if package in sys.modules:
        return is_library(vars(sys.modules[package]))
    spec = importlib.util.find_spec(package)
    return spec is None or is_library(vars(importlib.util.module_from_spec(spec)))


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module of Python, of torchferry or in site-packages."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if package == "__main__":
        return False
    if not os.path.isabs(namespace.get("__file__") or ""):  # Part of an extension, or a folder.
        namespace = getattr(sys.modules.get(package), "__dict__", namespace)
    path = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    if path is None:
        return package in sys.stdlib_module_names
    return path.startswith(_LIBRARY_FOLDERS) or bool(re.search(r"/(site|dist)-packages/", path))


def patches_of(cls: type) -> dict[str, FunctionType]:
    """Return the user's functions that have been put into a library's class."""
    return {
        name: member
        for name, member in vars(cls).items()
        if type(member) is FunctionType
        and not member.__code__.co_filename.startswith("<string>")  # As a dataclass makes them.
        and not is_library(member.__globals__)
    }


def globals_of(cls: type) -> Mapping[str, Any]:
    """Return the globals of the module that defined a class, which may not be in `sys.modules`."""
    for member in vars(cls).values():
        if type(member) is FunctionType and member.__globals__.get("__name__") == cls.__module__:
            return member.__globals__
    return getattr(sys.modules.get(cls.__module__), "__dict__", {"__name__": cls.__module__})


def module_name(namespace: Mapping[str, Any]) -> str:
    """Return a name for a user's module that is the same when it is run and when it is imported."""
    path = Path(namespace.get("__file__") or "__init__")
    if path.stem != "__init__":
        return path.stem
    return str(namespace.get("__name__", "__main__")).rpartition(".")[2]
