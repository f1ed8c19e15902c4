"""A Hugging Face model for --task. Code that comes with a model never runs."""

import functools
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from torchferry._strategy import group

_SAFE_SENTENCE_TRANSFORMERS = 6  # Earlier releases run a local folder's code, whatever is passed.


def load_task(task: str, name: str, keywords: dict[str, Any]) -> Any:
    """The task's call, with these keywords. It is on the CPU until a prediction moves it."""
    if name.startswith((".", os.sep)) and not os.path.isdir(name):  # No name on the Hub does.
        raise FileNotFoundError(f"There is no folder {name!r}.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Or transformers asks a web service to convert a model that has no safetensors.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    library = _library("sentence_transformers" if task == "embed" else "transformers")
    if not (sys.stderr.isatty() and group.is_main()):
        _library("transformers").logging.disable_progress_bar()
    try:
        call = _encoder(library, name).encode if task == "embed" else _pipeline(library, task, name)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            f"{name!r} comes with code of its own, which --task never runs. If you trust it, load "
            "it in a Python file with trust_remote_code=True, and give file.py:name."
        ) from error
    return functools.partial(call, **keywords)


def _encoder(library: ModuleType, name: str) -> Any:
    is_old = int(library.__version__.split(".")[0]) < _SAFE_SENTENCE_TRANSFORMERS
    if is_old and os.path.exists(name):
        raise ImportError(
            f"sentence-transformers {library.__version__} would run any code in {name!r}. "
            "Upgrade it, or load the model in a Python file and give file.py:name."
        )
    return library.SentenceTransformer(name, device="cpu", trust_remote_code=False)


def _pipeline(library: ModuleType, task: str, name: str) -> Any:
    known = library.pipelines.PIPELINE_REGISTRY.get_supported_tasks()
    if task not in known:
        raise ValueError(f"There is no task {task!r}. The tasks are embed, {', '.join(known)}.")
    return library.pipeline(task, model=name, device="cpu", trust_remote_code=False)


def _library(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This task needs a library that could not be imported: {error}. "
            f"Run: pip install {module.replace('_', '-')}"
        ) from error
