"""A search's choice, kept in a folder. It holds no weights and no code, so it cannot be stale."""

import importlib.metadata
import json
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from torchferry._base.files import PathLike, atomic_write
from torchferry._batch.digest import digest
from torchferry._optimize.search import Options
from torchferry._optimize.snapshot import hash_weights
from torchferry._optimize.steps import ALL, Steps
from torchferry._optimize.subject import Subject
from torchferry._optimize.wrapper import Optimized

_VERSION = 1


class Cache:
    """One file for each model, set of options and machine."""

    def __init__(self, folder: PathLike, subject: Subject, options: Options) -> None:
        module = subject.module
        classes = dict.fromkeys(type(layer) for layer in module.modules())
        tolerance = (
            _code_of(options.tolerance) if callable(options.tolerance) else options.tolerance
        )
        about = [
            _VERSION,
            type(subject).__name__,
            [repr(layer.extra_repr()) for layer in module.modules()],
            [(cls.__qualname__, _code_of(cls.forward)) for cls in classes],
            options._replace(tolerance=tolerance),
            [_version_of(name) for name in ("torchferry", "torch", "openvino")],
            _hardware(subject.device),
        ]
        weights = dict(module.named_parameters()) | dict(module.named_buffers())
        name = digest([repr(about), list(weights), hash_weights(weights.values()).hex()])
        Path(folder).mkdir(parents=True, exist_ok=True)  # Before the search, which takes long.
        self._path = Path(folder, f"{name}.json")

    def read(self) -> tuple[Steps, str] | None:
        """Return the steps and the report, or `None` for a missing, damaged or outdated file."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self._path.read_bytes())
            if set(stored["steps"]) <= set(ALL):
                return tuple(stored["steps"]), f"{stored['report']}\nThis is from {self._path}."
        return None

    def write(self, model: Optimized) -> None:
        stored = {"version": _VERSION, "steps": model.steps, "report": model.report}
        with atomic_write(self._path) as temporary:
            temporary.write_text(json.dumps(stored, indent=1), encoding="utf-8")


def _code_of(function: Any) -> Any:
    """Return the parts of a function's code that are the same in every process."""
    if (code := getattr(function, "__code__", None)) is None:
        return type(function).__qualname__
    constants = [value for value in code.co_consts if isinstance(value, int | float | str)]
    return code.co_code, code.co_names, constants


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _hardware(device: torch.device | None) -> list[Any]:
    found: list[Any] = [platform.machine(), torch.get_num_threads(), device and device.type]
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        found += [line for line in lines if line.startswith(("model", "flags", "Features"))]
    except OSError:
        found.append(platform.processor())
    if device is not None and device.type in ("cuda", "xpu"):
        found.append(torch.get_device_module(device).get_device_name(device))
    return found
