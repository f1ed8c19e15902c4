"""MODEL, from Python code or from Hugging Face, with the options to run it by."""

import dataclasses
import functools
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

from torchferry import tasks
from torchferry._base.options import require
from torchferry._convert.devices import as_device
from torchferry._predict.options import Options
from torchferry._predict.predictor import Predictor
from torchferry.tasks._library import library_task
from torchferry.tasks._loading import TASKS, load, tasks_of
from torchferry.tasks._pretrained import check_pipeline_options

_ALIASES = {"sentiment-analysis": "text-classification", "ner": "token-classification"}
_HEADLESS = ("feature-extraction", "image-feature-extraction", "zero-shot-audio-classification")
_CLASSES = {
    "embed": tasks.Embed,
    "rerank": tasks.Rerank,
    "token-classification": tasks.Entities,
    "automatic-speech-recognition": tasks.Transcribe,
}


def load_model(args: Namespace, is_plain: bool) -> Options:
    """Return the model and its options. With `is_plain`, a task is the library's own call."""
    as_device(args.device)  # A wrong one is refused before the model loads.
    model = _task(args, is_plain) if args.is_hugging_face else _named(args.model)
    if isinstance(model, Predictor):
        options = model._options
    else:
        options = Options(model)
        if isinstance(options.model, nn.Module) or library_task(model):
            options.device = "auto"
    batch_size = args.batch_size or options.batch_size
    return dataclasses.replace(options, batch_size=batch_size, device=args.device or options.device)


def task_name(args: Namespace) -> str:
    """Return --task, or else the task that the model's configuration names."""
    hf, revision = require("transformers", "tasks"), args.option.get("revision")
    pipelines = [*dict.fromkeys([*TASKS, *hf.pipelines.get_supported_tasks()])]
    if args.task in (known := ["embed", "rerank", *pipelines]):
        return str(args.task)
    if args.task is not None:
        raise ValueError(f"There is no task {args.task!r}. There are {', '.join(known)}.")
    found = tasks_of(args.model, revision, [task for task in pipelines if task not in _HEADLESS])
    if hf.utils.has_file(args.model, "modules.json", revision):
        return "rerank" if "text-classification" in found else "embed"
    if not found:
        raise ValueError(f"{args.model!r} does not tell what it is for. Pass --task.")
    return found[0]


def _task(args: Namespace, is_plain: bool) -> Any:
    name = args.model
    options = dict(args.option)
    task = _ALIASES.get(args.task, args.task)
    if is_plain:
        owner = load(name, options, task, is_plain=True)
        return functools.partial(owner.encode if task == "embed" else owner, **options)
    if task in _CLASSES:
        return _CLASSES[task](name, **options)
    if task == "text-generation":
        kind: Any = tasks.Choose if "choices" in options else tasks.Generate
        kind = tasks.Extract if "fields" in options else kind
        return kind(name, options.pop("prompt", None), **options)
    if "choices" in options:
        options["candidate_labels"] = options.pop("choices")
        task = "zero-shot-classification" if task == "text-classification" else task
    pipeline = load(name, options, task)
    if task.endswith("classification") and task != "video-classification":
        return tasks.Classify(pipeline, **options)
    check_pipeline_options(options, pipeline, ["batch_size"])
    return functools.partial(pipeline, **options)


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
