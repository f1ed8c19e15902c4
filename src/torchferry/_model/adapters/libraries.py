"""How sentence-transformers' models and transformers' pipelines are called on a list of rows."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchferry._base.extras import require
from torchferry._batch.samples import Rows
from torchferry._convert.arrays import as_array
from torchferry._convert.devices import is_out_of_memory
from torchferry._convert.values import is_text, is_values
from torchferry._model.probe import fork_rng

_LIBRARIES = ("sentence_transformers", "transformers")
# Tasks whose results padding leaves as they are. It adds vectors to extracted features, and changes
# generated text and what most models make of sound.
_TEXT_TASKS = frozenset(
    {
        "FillMaskPipeline",
        "TextClassificationPipeline",
        "TokenClassificationPipeline",
        "ZeroShotClassificationPipeline",
    }
)
_IMAGE_TASKS = frozenset({"ImageClassificationPipeline", "ImageFeatureExtractionPipeline"})
_UNWRAP_ONE_ROW = frozenset({"FillMaskPipeline", "KeypointMatchingPipeline"})


@functools.lru_cache(maxsize=256)
def library_bases(cls: type) -> frozenset[str]:
    return frozenset(
        base.__name__ for base in cls.__mro__ if base.__module__.partition(".")[0] in _LIBRARIES
    )


def foreign_model(model: Any) -> "ForeignModel | None":
    """What `model` is, if it is one of these models, its method, or a partial of either."""
    keywords: dict[str, Any] = {}
    method = model = _unwrapped(model)
    while type(method) is functools.partial and not method.args:
        method, keywords = _unwrapped(method.func), method.keywords | keywords
    owner = method.__self__ if type(method) is MethodType else method
    cls: type = type(owner)
    if not (bases := library_bases(cls)):
        return None
    if "Pipeline" in bases:
        return Pipeline(owner, owner, keywords) if method is owner else None
    for kind in (Encoder, CrossEncoder):
        if kind.base in bases:
            if model is owner:
                return kind(owner, getattr(owner, kind.methods[0]), {}, is_module=True)
            if getattr(method, "__name__", None) in kind.methods:
                return kind(owner, method, keywords)
    return None


def _unwrapped(model: Any) -> Any:
    """What `optimize_for_inference` made of such a model holds a fast copy of it."""
    return vars(model).get("_ferry_whole", model) if isinstance(model, nn.Module) else model


class ForeignModel:
    """`method` of `owner`, with the user's keywords. `is_module` if tensors go to its `forward`."""

    takes_pairs = False

    def __init__(
        self,
        owner: Any,
        method: Callable[..., Any],
        keywords: dict[str, Any],
        is_module: bool = False,
    ) -> None:
        self.owner, self._method, self._keywords = owner, method, keywords
        self.module, self.takes_tensors = owner, is_module
        self.tokenizer = getattr(owner, "tokenizer", None)
        self.batch_size: int | None = keywords.get("batch_size")  # If it is not ours to choose.

    @property
    def most_tokens(self) -> int | None:
        return getattr(self.owner, "max_seq_length", None)

    @property
    def sample_rate(self) -> int | None:
        processor = getattr(self.owner, "processor", None)
        return getattr(getattr(processor, "feature_extractor", processor), "sampling_rate", None)

    def use_device(self, device: torch.device) -> None:
        """The module has been moved there."""

    def __call__(self, rows: list[Any]) -> Any:
        example = [("", "") if self.takes_pairs else ""]  # It shows the shape of an empty result.
        keywords = {"batch_size": len(rows) or 1, "show_progress_bar": False} | self._keywords
        output = self._method([self._row(row) for row in rows] or example, **keywords)[: len(rows)]
        return Rows(output) if type(output) is list else output

    def _row(self, row: Any) -> Any:
        """A row in the form that the method takes."""
        return _as_image(row)


class Encoder(ForeignModel):
    base, methods = "SentenceTransformer", ("encode", "encode_query", "encode_document")


class CrossEncoder(ForeignModel):
    base, methods = "CrossEncoder", ("predict",)
    takes_pairs = True

    def _row(self, row: Any) -> Any:
        pair = tuple(row.values()) if isinstance(row, Mapping) else row
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"A CrossEncoder scores pairs, but a row is {row!r:.200}. "
                "Give a list of pairs, or two columns: (queries, passages)."
            )
        return tuple(map(_as_image, pair))


class Pipeline(ForeignModel):
    def __init__(self, owner: Any, method: Callable[..., Any], keywords: dict[str, Any]) -> None:
        super().__init__(owner, method, keywords)
        cls: type = type(owner)
        self.module, self._tasks = owner.model, library_bases(cls)
        self.takes_tensors = self._tasks <= {"Pipeline", "_ScikitCompat", "PushToHubMixin"}
        self._is_batched = self.batch_size is None and self._may_pad()
        if self.batch_size is None and not self._is_batched:
            self.batch_size = getattr(owner, "_batch_size", None) or 1

    @property
    def most_tokens(self) -> int | None:
        return self._keywords.get("max_length") or getattr(self.tokenizer, "model_max_length", None)

    @property
    def sample_rate(self) -> int | None:
        return getattr(self.owner.feature_extractor, "sampling_rate", None)

    def use_device(self, device: torch.device) -> None:
        self.owner.device = device

    def _may_pad(self) -> bool:
        """Whether a row's result is the same in a batch as alone."""
        if self._tasks & _IMAGE_TASKS or getattr(self.owner, "type", None) == "seq2seq_whisper":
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

    def __call__(self, rows: list[Any]) -> Any:
        if not rows:
            return Rows([])
        output = self._batched(rows) if self._is_batched else self._run(rows)
        if len(rows) == 1 and (type(output) is not list or self._tasks & _UNWRAP_ONE_ROW):
            output = [output]
        return output if self._is_matrix(output) else Rows(output)

    def _batched(self, rows: list[Any]) -> Any:
        # The pipeline's DataLoader draws a seed, which would hide the output from a resume's check.
        with nullcontext() if self.module.can_generate() else fork_rng():
            try:
                return self._run(rows, batch_size=len(rows))
            except (RuntimeError, ValueError) as error:
                if len(rows) == 1 or is_out_of_memory(error) or self._tasks & _TEXT_TASKS:
                    raise
            # It cannot join images that its processor leaves at several sizes, nor long recordings.
            return self._run(rows, batch_size=1)

    def _run(self, rows: list[Any], **keywords: Any) -> Any:
        return self._method([self._row(row) for row in rows], **keywords, **self._keywords)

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
            return _text_pair(row)
        if isinstance(row, Mapping):
            return {key: _as_image(value) for key, value in row.items()}  # It pops from its own.
        is_numbers = isinstance(row, Tensor) or (is_values(row) and not is_text(row))
        if is_numbers and self.sample_rate is not None:
            return as_array(row) if isinstance(row, Tensor) else np.array(row, np.float32)
        return _as_image(row)


def _text_pair(row: Any) -> Any:
    """Two texts as a classifier wants them. Its tokenizer would pass over an unknown column."""
    is_named = isinstance(row, Mapping)
    if is_named and row.keys() == {"text", "text_pair"}:
        return row
    pair = list(row.values()) if is_named and "text" not in row else row
    if not is_text(pair) or len(pair) != 2:
        raise TypeError(
            f"A text classifier takes a text or a pair of texts, but a row is {row!r:.200}. "
            "Give one column, or a tuple of two."
        )
    return {"text": pair[0], "text_pair": pair[1]}


def _as_image(value: Any) -> Any:
    """Pixels as `read.images` gives them become the PIL image that every processor takes."""
    if isinstance(value, Tensor) and value.dtype is torch.uint8 and value.shape[:-2] == (3,):
        return require("PIL.Image", "images").fromarray(as_array(value.permute(1, 2, 0)))
    return value
