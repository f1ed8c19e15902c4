"""Loading from a Hugging Face name or folder. A model that would give nonsense is refused."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils import parametrize

from torchferry._base.options import require
from torchferry._base.torch_private import cpu_has

# The tasks that have a head of their own. An architecture that serves several is for the first.
TASKS = (
    *("text-generation", "automatic-speech-recognition", "text-classification"),
    *("token-classification", "image-classification", "audio-classification", "fill-mask"),
)
_ENCODERS = {"embed": "SentenceTransformer", "rerank": "CrossEncoder"}
# Or transformers asks a web service to convert a model that has no safetensors.
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_OWN_CODE = (
    "{!r} comes with code of its own, which a task never runs. If you trust it, load its pipeline "
    "or encoder in Python with trust_remote_code=True, and give that to the task."
)


@contextmanager
def quietly() -> Iterator[Any]:
    """Yield transformers, without its load reports, advice and telemetry. Downloads still show."""
    hf = require("transformers", "tasks")
    hub: Any = require("huggingface_hub.constants", "tasks")
    with ExitStack() as undo:
        for name in ("transformers", "sentence_transformers", "huggingface_hub"):
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        hook = hf.logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
        undo.callback(hf.logging.set_tqdm_hook, hook)
        undo.callback(setattr, hub, "HF_HUB_DISABLE_TELEMETRY", hub.HF_HUB_DISABLE_TELEMETRY)
        hub.HF_HUB_DISABLE_TELEMETRY = True
        if _NO_CONVERSION not in os.environ:
            os.environ[_NO_CONVERSION] = "1"
            undo.callback(os.environ.pop, _NO_CONVERSION, None)
        yield hf


def tasks_of(name: str, revision: str | None, among: Sequence[str] = TASKS) -> list[str]:
    """Return those of these pipeline tasks that a model's saved architecture is for."""
    if name.startswith((".", os.sep)) and not os.path.isdir(name):  # No name on the Hub does.
        raise FileNotFoundError(f"There is no folder {name!r}.")
    with quietly() as hf:
        config = hf.PreTrainedConfig.get_config_dict(name, revision=revision)[0]
    if config.get("auto_map"):  # If transformers knows its type, it would run its own class.
        raise ValueError(_OWN_CODE.format(name))
    saved: Any = getattr(hf, (config.get("architectures") or [""])[0], None)

    def is_for(task: str) -> bool:
        autos = hf.pipelines.check_task(task)[1]["pt"]
        autos += (hf.AutoModelForSeq2SeqLM,) if task == "text-generation" else ()
        return any(auto._model_mapping.get(saved.config_class, None) is saved for auto in autos)

    return [task for task in among if saved and is_for(task)]


def load(model: Any, options: dict[str, Any], *tasks: str, is_plain: bool = False) -> Any:
    """Return `model`, or for a name its pipeline or encoder for one of these tasks, on the CPU.

    What loading uses of `options` is taken out of them. Unless `is_plain`, a language model is just
    an object with `.model` and `.tokenizer`, and weight norm, which no pickle takes, is folded in.
    """
    if not isinstance(model, str | os.PathLike):
        return model
    name = os.fspath(model)
    # Most chat models are saved in bfloat16, in which other CPUs take several times as long.
    keeps_dtype = is_plain or torch.accelerator.is_available() or cpu_has(torch.bfloat16)
    dtype = options.pop("dtype", "auto" if keeps_dtype else "float32")
    hub = {"revision": options.pop("revision", None), "trust_remote_code": False}
    own = tasks_of(name, hub["revision"])
    task = (tasks_of(name, hub["revision"], tasks[1:]) or tasks)[0]
    if own and task in TASKS and task not in own:
        raise ValueError(f"{name!r} is a model for {own[0]}, not for {task}.")
    try:
        with quietly() as hf:
            owner = _load(hf, name, task, dtype, hub, is_plain)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(_OWN_CODE.format(name)) from None
    network = owner.transformers_model if task in _ENCODERS else owner.model
    if network is not None:
        _check_is_whole(name, task, network, owner.tokenizer)
        for layer in [] if is_plain else list(network.modules()):
            if parametrize.is_parametrized(layer, "weight"):
                parametrize.remove_parametrizations(layer, "weight")
                layer._load_state_dict_pre_hooks.clear()
    return owner


def _load(hf: Any, name: str, task: str, dtype: Any, hub: dict[str, Any], is_plain: bool) -> Any:
    if task in _ENCODERS:
        library = require("sentence_transformers", "tasks")
        if int(library.__version__.partition(".")[0]) < 6:  # It would run a folder's own code.
            raise ImportError("This needs sentence-transformers 6 or later. Upgrade it.")
        encoder = getattr(library, _ENCODERS[task])
        return encoder(name, device="cpu", model_kwargs={"dtype": dtype}, **hub)
    if is_plain or task != "text-generation":
        return hf.pipeline(task, name, device="cpu", dtype=dtype, **hub)
    is_seq2seq = hf.PreTrainedConfig.get_config_dict(name, **hub)[0].get("is_encoder_decoder")
    auto = hf.AutoModelForSeq2SeqLM if is_seq2seq else hf.AutoModelForCausalLM
    model = auto.from_pretrained(name, dtype=dtype, **hub)
    return SimpleNamespace(model=model, tokenizer=hf.AutoTokenizer.from_pretrained(name, **hub))


def _check_is_whole(name: str, task: str, network: Any, tokenizer: Any) -> None:
    """Refuse what transformers makes up: random weights, and a tokenizer that knows no word."""
    if tokenizer is not None and len(tokenizer) - len(tokenizer.get_added_vocab()) <= 1:
        raise ValueError(f"{name!r} has no tokenizer files. Save them there with save_pretrained.")
    unused = "pooler." if task == "embed" else "original_module."  # An adapter replaces the latter.
    for key, weight in network.named_parameters():
        is_loaded = getattr(weight, "_is_hf_initialized", False)
        if key.endswith("weight") and not is_loaded and unused not in key:
            raise ValueError(f"{name!r} lacks {key}, so it was not trained for this task.")
