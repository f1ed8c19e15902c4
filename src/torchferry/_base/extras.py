"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or raise an ImportError that names the extra that holds it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which could not be imported. "
            f"Install torchferry with its '{extra}' extra: torchferry[{extra}]."
        ) from error
