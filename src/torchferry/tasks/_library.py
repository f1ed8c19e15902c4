"""The tasks of a pipeline or an encoder that the user built, which give what its own call gives."""

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchferry._base.files import FileContent
from torchferry._batch.fields import Marked
from torchferry._batch.rows import Rows
from torchferry._convert.arrays import Array, as_array
from torchferry._convert.devices import CPU, free_memory, is_accelerator, is_out_of_memory
from torchferry._convert.values import is_text, is_values
from torchferry._data.source import IndexedSource, Reading, StreamSource
from torchferry._model.caller import spread
from torchferry._model.optimized import unwrapped
from torchferry._model.probe import fork_rng
from torchferry.tasks import _rows as raw
from torchferry.tasks._task import Task
from torchferry.tasks._tokens import count_tokens

_LIBRARIES = ("sentence_transformers", "transformers")
_ENCODE = ("encode", "encode_query", "encode_document")
_METHODS = {"SentenceTransformer": _ENCODE, "SparseEncoder": _ENCODE, "CrossEncoder": ("predict",)}
# Tasks whose results padding leaves as they are. It adds vectors to extracted features, and changes
# generated text and what most models make of sound.
_TEXT_TASKS = {
    "FillMaskPipeline",
    "TextClassificationPipeline",
    "TokenClassificationPipeline",
    "ZeroShotClassificationPipeline",
}
_IMAGE_TASKS = {"ImageClassificationPipeline", "ZeroShotImageClassificationPipeline"}
_IMAGE_TASKS |= {"ImageFeatureExtractionPipeline"}
_HARMLESS = ("batch_size", "show_progress_bar", "device", "num_workers")
_UNWRAP_ONE_ROW = frozenset({"FillMaskPipeline", "KeypointMatchingPipeline"})
# A feed-forward layer has 16 bytes a token for each hidden unit. A CPU's matrix products are quick
# from this size on, and above it the allocator stops reusing the memory.
_CPU_TENSOR_BYTES = 10 * 2**20
_BYTES_A_UNIT_ALIVE = 96
_LEAST_TOKENS, _MOST_TOKENS = 512, 2**16


@functools.lru_cache(maxsize=256)
def library_bases(cls: type) -> frozenset[str]:
    return frozenset(
        base.__name__ for base in cls.__mro__ if base.__module__.partition(".")[0] in _LIBRARIES
    )


def library_task(model: Any) -> "LibraryTask | None":
    """The task of `model`, if that is one of these models, its method, or a partial of either."""
    keywords: dict[str, Any] = {}
    method = model = unwrapped(model)
    if isinstance(model, LibraryTask):
        return model
    while type(method) is functools.partial and not method.args:
        keywords = method.keywords | keywords
        method = unwrapped(method.func)
    owner = method.__self__ if type(method) is MethodType else method
    cls: type = type(owner)
    bases = library_bases(cls)
    if "Pipeline" in bases and method is owner:
        return Pipeline(owner, keywords)
    names = [name for base in bases for name in _METHODS.get(base, ())]
    if names and (model is owner or getattr(method, "__name__", None) in names):
        return Encoder(owner, keywords, method)
    return None


class LibraryTask(Task):
    """A Hugging Face object, `owner`, that is called with some keywords on lists of raw rows."""

    takes_raw_rows = True
    needs_probes = False
    takes_pairs = False
    takes_tensors = False
    """Whether a batch of tensors is no raw rows, and goes to the owner as it is."""
    _takes_files = False

    def __init__(self, owner: Any, keywords: dict[str, Any]) -> None:
        self.owner = owner
        self._keywords = keywords
        self.module: Any = owner if isinstance(owner, nn.Module) else owner.model
        self.modules = [self.module]
        self.tokenizer: Any = getattr(owner, "tokenizer", None)
        self._fixed_size: int | None = keywords.get("batch_size")  # If it is not ours to choose.
        self._token_budget: dict[torch.device, int] = {}
        self._reads_files = False

    @property
    def device(self) -> torch.device:
        return next((weight.device for weight in self.module.parameters()), CPU)

    @property
    def most_tokens(self) -> int | None:
        return getattr(self.owner, "max_seq_length", None)

    @property
    def sample_rate(self) -> int | None:
        processor = getattr(self.owner, "processor", None)
        return getattr(getattr(processor, "feature_extractor", processor), "sampling_rate", None)

    def identity(self) -> dict[str, object]:
        names = [name for name in self._keywords if name not in _HARMLESS]
        return {"model": self.owner} | {f"the option {n}": [self._keywords[n]] for n in names}

    def open(self, data: Any, reading: Reading) -> IndexedSource | StreamSource:
        self._reads_files = raw.check_files(data, self.sample_rate)
        return raw.open_rows(data, reading, self.takes_pairs, self.takes_tensors)

    def content(self, batch: Any) -> Any:
        if not self._takes_files or (rows := raw.rows_of(batch)) is None:
            return batch
        return Rows([self._with_file_contents(row) for row in rows])

    def _with_file_contents(self, row: Any) -> Any:
        if (path := self._path(row)) and os.path.isfile(path):
            return FileContent(path)
        if isinstance(row, Mapping):  # Such as a picture and a question.
            return {key: self._with_file_contents(value) for key, value in row.items()}
        return row

    def _path(self, row: Any) -> Any:
        """Return the path of the file that a row stands for, if any."""
        if isinstance(row, Mapping) and not row.get("bytes"):
            return row.get("path")
        return row if isinstance(row, str | os.PathLike) else None

    def lengths(self, batch: Any) -> Array | None:
        rows = self._raw_rows(batch) or []
        texts = [raw.text_of(row) for row in rows]
        is_text = any(texts) or any(isinstance(row, str) for row in rows)
        if not is_text or not callable(self.tokenizer) or self._fixed_size == 1:
            return None
        # A CPU pays in full for padding, while an accelerator would wait for the counting.
        is_exact = not is_accelerator(self.device)
        return count_tokens(texts, self.tokenizer, self.most_tokens, is_exact=is_exact)

    def batch_size(self, length: int | None = None) -> int | None:
        if self._fixed_size or length is None:
            return self._fixed_size
        if (device := self.device) not in self._token_budget:
            self._token_budget[device] = _tokens_in_a_batch(self.module, device)
        return max(self._token_budget[device] // length, 1)

    def prepare(self, batch: Any) -> Any:
        rows = self._checked_rows(batch)
        return raw.stacked(batch) if rows is None else Marked(rows, move=False)

    def _raw_rows(self, batch: Any) -> list[Any] | None:
        if self.takes_tensors and not self._reads_files and raw.holds_tensors(batch):
            return None
        return raw.rows_of(batch)

    def _checked_rows(self, batch: Any) -> list[Any] | None:
        rows = self._raw_rows(batch)
        for row in rows or ():
            raw.check_row(row, self.takes_pairs, self._reads_files)
        return rows


def _tokens_in_a_batch(module: nn.Module, device: torch.device) -> int:
    configs = (getattr(layer, "config", None) for layer in module.modules())
    width = next(filter(None, (getattr(config, "hidden_size", None) for config in configs)), 768)
    if is_accelerator(device):
        tokens = free_memory(device) // 4 // (_BYTES_A_UNIT_ALIVE * width)
    else:
        tokens = _CPU_TENSOR_BYTES // (16 * width)
    return int(min(max(tokens, _LEAST_TOKENS), _MOST_TOKENS))


class Encoder(LibraryTask):
    """A model of sentence-transformers. `method` is one of its methods, or the model itself."""

    def __init__(self, owner: Any, keywords: dict[str, Any], method: Callable[..., Any]) -> None:
        super().__init__(owner, keywords)
        self.takes_pairs = "CrossEncoder" in library_bases(owner.__class__)
        self.takes_tensors = method is owner
        default = "predict" if self.takes_pairs else "encode"
        self._method = getattr(owner, default) if method is owner else method

    def identity(self) -> dict[str, object]:
        return super().identity() | {"the model's method": getattr(self._method, "__name__", None)}

    def __call__(self, inputs: Any) -> Any:
        if type(inputs) is not list:
            method = self.owner if self.takes_tensors else self._method
            return spread(functools.partial(method, **self._keywords), inputs)
        rows = [_as_pair(row) if self.takes_pairs else raw.as_image(row) for row in inputs]
        example = [("", "") if self.takes_pairs else ""]  # It shows the shape of an empty result.
        keywords = {"batch_size": len(rows) or 1, "show_progress_bar": False} | self._keywords
        output = self._method(rows or example, **keywords)
        if isinstance(output, Tensor) and output.is_sparse:
            output = output.to_dense()
        output = output[: len(rows)]
        return Rows(output) if type(output) is list else output


def _as_pair(row: Any) -> tuple[Any, ...]:
    if len(pair := raw.parts_of(row)) != 2:
        raise TypeError(
            f"A CrossEncoder scores pairs, but a row is {row!r:.200}. "
            "Give a list of pairs, or two columns: (queries, passages)."
        )
    return tuple(map(raw.as_image, pair))


class Pipeline(LibraryTask):
    """A pipeline of transformers."""

    def __init__(self, owner: Any, keywords: dict[str, Any]) -> None:
        super().__init__(owner, keywords)
        self._tasks = library_bases(owner.__class__)
        self.takes_tensors = self._tasks <= {"Pipeline", "_ScikitCompat", "PushToHubMixin"}
        self._takes_files = any((owner.image_processor, owner.feature_extractor))
        self._is_batched = self._fixed_size is None and self._may_pad()
        if self._fixed_size is None and not self._is_batched:
            self._fixed_size = getattr(owner, "_batch_size", None) or 1

    @property
    def most_tokens(self) -> int | None:
        return self._keywords.get("max_length") or getattr(self.tokenizer, "model_max_length", None)

    @property
    def sample_rate(self) -> int | None:
        return getattr(self.owner.feature_extractor, "sampling_rate", None)

    def moved_to(self, device: torch.device) -> None:
        self.owner.device = device

    def batch_size(self, length: int | None = None) -> int | None:
        if not self._is_batched or self._tasks & _TEXT_TASKS:
            return super().batch_size(length)
        # The host holds all of a batch's photos or recordings at their full size.
        photos, sounds = (32, 16) if is_accelerator(self.device) else (8, 4)
        return photos if self.sample_rate is None else sounds

    def _may_pad(self) -> bool:
        """Whether a row's result is the same in a batch as alone."""
        if getattr(self.owner, "type", None) == "seq2seq_whisper":
            # In a batch, the pipeline fails to tell each row's language.
            given = self._keywords | getattr(self.owner, "_postprocess_params", {})
            return not given.get("return_language")
        if self._tasks & _IMAGE_TASKS:
            return True
        tokenizer = self.tokenizer
        return bool(
            self._tasks & _TEXT_TASKS
            and tokenizer is not None
            and tokenizer.padding_side == "right"
            and "attention_mask" in tokenizer.model_input_names
            and tokenizer.pad_token_id is not None
            and tokenizer.pad_token_id == getattr(self.module.config, "pad_token_id", None)
        )

    def __call__(self, inputs: Any) -> Any:
        if type(inputs) is not list:
            return spread(functools.partial(self.owner, **self._keywords), inputs)
        if not inputs:
            return Rows([])
        output = self._batched(inputs) if self._is_batched else self._call(inputs)
        if len(inputs) == 1 and (type(output) is not list or self._tasks & _UNWRAP_ONE_ROW):
            output = [output]
        return output if self._is_matrix(output) else Rows(output)

    def _batched(self, rows: list[Any]) -> Any:
        # The pipeline's DataLoader draws a seed, which is none of the model's doing.
        with nullcontext() if self.module.can_generate() else fork_rng():
            try:
                return self._call(rows, batch_size=len(rows))
            except (RuntimeError, ValueError) as error:
                if len(rows) == 1 or is_out_of_memory(error) or self._tasks & _TEXT_TASKS:
                    raise
            # It cannot join images that its processor leaves at several sizes, nor long recordings.
            return self._call(rows, batch_size=1)

    def _call(self, rows: list[Any], **keywords: Any) -> Any:
        calls = self.owner.call_count  # After ten on a GPU, it would advise against calling it so.
        try:
            return self.owner([self._row(row) for row in rows], **keywords, **self._keywords)
        finally:
            self.owner.call_count = calls

    def _is_matrix(self, output: Any) -> bool:
        """Numbers make one array, as from any model, unless there are some for each token.

        An empty list is a row in which nothing was found.
        """
        if "FeatureExtractionPipeline" in self._tasks:
            options = getattr(self.owner, "_preprocess_params", {})
            options = options | self._keywords.get("tokenize_kwargs", {})
            if options.get("padding") != "max_length":
                return False
        return is_values(output) and not any(type(row) is list and not row for row in output)

    def _row(self, row: Any) -> Any:
        """Return a row in the form that the pipeline takes."""
        if "TextClassificationPipeline" in self._tasks and not isinstance(row, str):
            return dict(zip(("text", "text_pair"), raw.texts_of(row, 1, 2), strict=False))
        if isinstance(row, bytes) or (isinstance(row, Mapping) and "bytes" in row):
            return raw.sound_of(row, self.sample_rate) if self.sample_rate else raw.image_of(row)
        if isinstance(row, Mapping):
            return {key: raw.as_image(value) for key, value in row.items()}  # It pops from its own.
        is_numbers = isinstance(row, Tensor) or (is_values(row) and not is_text(row))
        if is_numbers and self.sample_rate is not None:
            return as_array(row) if isinstance(row, Tensor) else np.array(row, np.float32)
        return raw.as_image(row)
