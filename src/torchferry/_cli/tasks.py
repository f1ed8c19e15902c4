"""The task of a MODEL that is a Hugging Face name or folder."""

import functools
from argparse import Namespace
from typing import Any

from torchferry import tasks
from torchferry._base.extras import require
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


def load_task(args: Namespace, is_plain: bool) -> Any:
    """Return the task, or with `is_plain` the library's own call. A job moves it to its device."""
    name, options = args.model, dict(args.option)
    task = _ALIASES.get(args.task, args.task)
    if is_plain and task == "embed":
        return functools.partial(load(name, {}, task).encode, **options)
    if not is_plain and task in _CLASSES:
        return _CLASSES[task](name, **options)
    if not is_plain and task == "text-generation":
        kind: Any = tasks.Choose if "choices" in options else tasks.Generate
        kind = tasks.Extract if "fields" in options else kind
        return kind(name, options.pop("prompt", None), **options)
    if "choices" in options:
        options["candidate_labels"] = options.pop("choices")
        task = "zero-shot-classification" if task == "text-classification" else task
    pipeline = load(name, options, task, is_plain=is_plain)
    if not is_plain and task.endswith("classification") and task != "video-classification":
        return tasks.Classify(pipeline, **options)
    check_pipeline_options(options, pipeline, ["batch_size"])
    return functools.partial(pipeline, **options)
