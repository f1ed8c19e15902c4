"""MODEL, from Python code or from Hugging Face, with the options to run it by."""

import copy
import importlib
import importlib.util
import os
import sys
from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from torchferry._cli.tasks import load_task
from torchferry._predict.options import Options
from torchferry._predict.predictor import Predictor
from torchferry.tasks._library import library_task


def load_model(args: Namespace, is_plain: bool) -> Options:
    flags = Options(print, batch_size=args.batch_size, device=args.device)  # Checked first.
    model = _named(args.model) if args.is_code else load_task(args, is_plain)
    if isinstance(model, Predictor):
        options = copy.copy(model._options)
    else:
        options = Options(model)
        if isinstance(options.model, nn.Module) or library_task(model):
            options.device = "auto"
    options.batch_size = flags.batch_size or options.batch_size
    options.device = flags.device or options.device
    return options


def _named(spec: str) -> Any:
    """The object that `file.py:name` or `module:name` stands for."""
    place, _, name = spec.rpartition(":")
    is_file = place.endswith(".py")
    if not _is_dotted(name) or not (is_file or _is_dotted(place)):
        raise ValueError(f"A MODEL in Python code is file.py:name or module:name, not {spec!r}.")
    # As when Python runs a script or a module, its neighbours can be imported.
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
    found: Any = _run_file(Path(place)) if is_file else importlib.import_module(place)
    for part in name.split("."):
        if not hasattr(found, part):
            raise AttributeError(f"{place} defines no {name!r}.")
        found = getattr(found, part)
    if not callable(found) and not isinstance(found, ExportedProgram):
        raise TypeError(
            f"{spec} is a {type(found).__name__}, not a module, a function or a Predictor."
        )
    return found


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}.")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)  # Dataclasses and pickles look it up there.
    spec.loader.exec_module(module)
    return module
