"""Checks of options and of optional libraries, so that a call fails before its work begins."""

import importlib
import numbers
from types import ModuleType


def check_integer(name: str, value: object, *, least: int = 1) -> int:
    """Return `value` as an int, if it is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def optional_integer(name: str, value: object, *, least: int = 1) -> int | None:
    """Like `check_integer`, but `None` passes."""
    return None if value is None else check_integer(name, value, least=least)


def check_callable(**options: object) -> None:
    """Check that each option is a function or `None`."""
    for name, value in options.items():
        if value is not None and not callable(value):
            raise TypeError(f"{name} must be callable, not {type(value).__name__}.")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or raise an ImportError that names the extra that holds it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which could not be imported. "
            f"Install torchferry with its '{extra}' extra: torchferry[{extra}]."
        ) from error
