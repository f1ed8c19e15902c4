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
from torchferry._convert.devices import is_out_of_memory
from torchferry._convert.values import is_text, is_values
from torchferry._data.source import IndexedSource, Reading, StreamSource
from torchferry._model.caller import spread
from torchferry._model.optimized import unwrapped
from torchferry._model.probe import fork_rng
from torchferry.tasks import _rows as raw
from torchferry.tasks._sizes import (
    count_tokens,
    is_on_accelerator,
    media_batch_size,
    text_of,
    token_budget,
)
from torchferry.tasks._task import Task

_LIBRARIES = ("sentence_transformers", "transformers")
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
    if not (bases := library_bases(cls)):
        return None
    if "Pipeline" in bases:
        return Pipeline(owner, owner, keywords) if method is owner else None
    for kind in (Encoder, CrossEncoder):
        if bases & kind.bases:
            if model is owner:
                return kind(owner, getattr(owner, kind.methods[0]), {}, takes_tensors=True)
            if getattr(method, "__name__", None) in kind.methods:
                return kind(owner, method, keywords)
    return None


class LibraryTask(Task):
    """`method` of `owner`, with the user's keywords, on lists of rows.

    With `takes_tensors`, a batch of tensors goes to the owner's `forward` instead.
    """

    takes_raw_rows, needs_probes = True, False
    takes_pairs = _takes_files = False

    def __init__(
        self,
        owner: Any,
        method: Callable[..., Any],
        keywords: dict[str, Any],
        takes_tensors: bool = False,
    ) -> None:
        self.owner, self._method, self._keywords = owner, method, keywords
        self.takes_tensors = takes_tensors
        self.module: Any = owner if isinstance(owner, nn.Module) else owner.model
        self.modules = [self.module]
        self.tokenizer: Any = getattr(owner, "tokenizer", None)
        self._fixed_size: int | None = keywords.get("batch_size")  # If it is not ours to choose.
        self._reads_files = False

    @property
    def most_tokens(self) -> int | None:
        return getattr(self.owner, "max_seq_length", None)

    @property
    def sample_rate(self) -> int | None:
        processor = getattr(self.owner, "processor", None)
        return getattr(getattr(processor, "feature_extractor", processor), "sampling_rate", None)

    def identity(self) -> dict[str, object]:
        options = {name: value for name, value in self._keywords.items() if name not in _HARMLESS}
        method = getattr(self._method, "__name__", None)
        named = {f"the option {name}": [value] for name, value in options.items()}
        return {"model": self.owner, "the model's method": method} | named

    def open(self, data: Any, reading: Reading) -> IndexedSource | StreamSource:
        self._reads_files = bool(raw.check_files(data, self.sample_rate))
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
        texts = [text_of(row) for row in rows]
        is_text = any(texts) or any(isinstance(row, str) for row in rows)
        if not is_text or not callable(self.tokenizer) or self._fixed_size == 1:
            return None
        is_exact = not is_on_accelerator(self.module)
        return count_tokens(texts, self.tokenizer, self.most_tokens, is_exact=is_exact)

    def batch_size(self, length: int | None = None) -> int | None:
        if self._fixed_size or length is None:
            return self._fixed_size
        return max(self._token_budget // length, 1)

    @functools.cached_property
    def _token_budget(self) -> int:
        return token_budget(self.module)

    def prepare(self, batch: Any) -> Any:
        rows = self._raw_rows(batch)
        if rows is None:
            return raw.stacked(batch)
        for row in rows:
            raw.check_row(row, self.takes_pairs, self._reads_files)
        return Marked(rows, move=False)

    def _raw_rows(self, batch: Any) -> list[Any] | None:
        if self.takes_tensors and not self._reads_files and raw.holds_tensors(batch):
            return None
        return raw.rows_of(batch)

    def __call__(self, inputs: Any) -> Any:
        if type(inputs) is list:
            return self._run_rows(inputs)
        method = self.owner if self.takes_tensors else self._method
        return spread(functools.partial(method, **self._keywords), inputs)

    def _run_rows(self, rows: list[Any]) -> Any:
        example = [("", "") if self.takes_pairs else ""]  # It shows the shape of an empty result.
        keywords = {"batch_size": len(rows) or 1, "show_progress_bar": False} | self._keywords
        output = self._method([self._row(row) for row in rows] or example, **keywords)
        if isinstance(output, Tensor) and output.is_sparse:
            output = output.to_dense()
        output = output[: len(rows)]
        return Rows(output) if type(output) is list else output

    def _row(self, row: Any) -> Any:
        """A row in the form that the method takes."""
        return raw.as_image(row)


class Encoder(LibraryTask):
    bases = frozenset({"SentenceTransformer", "SparseEncoder"})
    methods = ("encode", "encode_query", "encode_document")


class CrossEncoder(LibraryTask):
    bases = frozenset({"CrossEncoder"})
    methods = ("predict",)
    takes_pairs = True

    def _row(self, row: Any) -> Any:
        pair = tuple(row.values()) if isinstance(row, Mapping) else row
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"A CrossEncoder scores pairs, but a row is {row!r:.200}. "
                "Give a list of pairs, or two columns: (queries, passages)."
            )
        return tuple(map(raw.as_image, pair))


class Pipeline(LibraryTask):
    def __init__(self, owner: Any, method: Callable[..., Any], keywords: dict[str, Any]) -> None:
        super().__init__(owner, method, keywords)
        cls: type = type(owner)
        self._tasks = library_bases(cls)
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
        if self._is_batched and not self._tasks & _TEXT_TASKS:
            return media_batch_size(self.module, is_sound=self.sample_rate is not None)
        return super().batch_size(length)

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

    def _run_rows(self, rows: list[Any]) -> Any:
        if not rows:
            return Rows([])
        output = self._batched(rows) if self._is_batched else self._call(rows)
        if len(rows) == 1 and (type(output) is not list or self._tasks & _UNWRAP_ONE_ROW):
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
            return self._method([self._row(row) for row in rows], **keywords, **self._keywords)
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
