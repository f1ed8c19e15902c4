"""`Embed` and `Rerank`, the tasks of sentence-transformers."""

import itertools
import mimetypes
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchferry._convert.move import to_device
from torchferry._formats import kind_of
from torchferry.tasks._loading import load
from torchferry.tasks._pretrained import PretrainedTask, check_options
from torchferry.tasks._rows import image_of, texts_of
from torchferry.tasks._tokens import WINDOWED, own_tokens, parse_long, split_into_windows

_PICTURES_IN_A_BATCH = 32


class _EncoderTask(PretrainedTask):
    """Runs an encoder on the windows of each row. `known` are its options, besides the prompt."""

    def __init__(self, encoder: Any, long: str, options: dict[str, Any], *known: str) -> None:
        long = parse_long(long, options)
        check_options(options, ["long", "prompt", "prompt_name", *known])
        super().__init__(encoder, {"long": long} | options)
        self._prompt = encoder._resolve_prompt(options.get("prompt"), options.get("prompt_name"))
        self._room = None
        if long == "windows" and callable(self.tokenizer):
            empty = self._features([("", "") if self.takes_pairs else ""])
            self._room = encoder.max_seq_length - empty["input_ids"].shape[-1]

    def _features(self, inputs: list[Any]) -> dict[str, Any]:
        if self._takes_files:  # Or a text that looks like a URL would be fetched.
            inputs = [{"text": value} if isinstance(value, str) else value for value in inputs]
        return dict(self.owner.preprocess(inputs, prompt=self._prompt))

    def _prepare(self, rows: list[Any]) -> tuple[list[dict[str, Any]], list[list[int]]]:
        """Return the batches of all windows, and for each row the tokens of its windows."""
        inputs = [self._input(row) for row in rows]
        texts = [each for each in inputs if type(each) is tuple and self._room is not None]
        known = own_tokens(texts, self.tokenizer) if texts else None
        windows = [self._windows(each, known) for each in inputs]
        size = max(len(rows), self.batch_size(self._room or 1) or 1)
        batches = []
        for _, group in itertools.groupby((x for row in windows for x, _ in row), type):
            alike = list(group)  # A batch holds texts or pictures.
            batches += [self._features(alike[n : n + size]) for n in range(0, len(alike), size)]
        return batches, [[tokens for _, tokens in row] for row in windows]

    def _input(self, row: Any) -> Any:
        """Return a row's picture, or a tuple of its texts."""
        if self._takes_files and not (isinstance(row, str) and self._path(row) is None):
            return image_of(row)
        return texts_of(row, 2 if self.takes_pairs else 1)

    def _windows(self, whole: Any, known: dict[str, int] | None) -> list[tuple[Any, int]]:
        if type(whole) is not tuple:
            return [(whole, 1)]
        windows = split_into_windows(whole, self.tokenizer, self._room, known)
        return [(texts if self.takes_pairs else texts[0], tokens) for texts, tokens in windows]

    def _outputs(self, prepared: Any, name: str) -> tuple[Tensor, ...]:
        """Return, for each row, this output of its windows."""
        batches, tokens = prepared
        outputs = [self.owner(to_device(batch, self.owner.device))[name] for batch in batches]
        self.counts[WINDOWED] += sum(len(row) > 1 for row in tokens)
        return torch.cat(outputs).float().cpu().split(list(map(len, tokens))) if outputs else ()


class Embed(_EncoderTask):
    """Gives each text or picture a float32 vector.

    Args:
        model: A model that `SentenceTransformer` loads. If it takes pictures, a text with a
            picture's suffix is a path.
        long: A text beyond the model's window is read in `"windows"`, whose vectors are averaged,
            or is `"cut"`.
        options: `prompt`, `prompt_name`, `normalize_embeddings` and `truncate_dim`.
    """

    def __init__(self, model: Any, *, long: str = "windows", **options: Any) -> None:
        encoder = load(model, options, "embed")
        self._takes_files = "image" in encoder.modalities
        super().__init__(encoder, long, options, "normalize_embeddings", "truncate_dim")
        self._fixed_size = _PICTURES_IN_A_BATCH if self._takes_files else None

    def _path(self, row: Any) -> Any:
        if not isinstance(row, str):
            return super()._path(row)
        # Python's own table may lack WebP. It has SVG, which must fail and not pass for text.
        is_picture = kind_of(row) == "images" or "image/" in str(mimetypes.guess_type(row)[0])
        return row if is_picture else None

    def _run(self, prepared: Any) -> dict[str, Any]:
        is_normalized = any(type(layer).__name__ == "Normalize" for layer in self.owner)
        vectors = list(self._outputs(prepared, "sentence_embedding"))
        for row, tokens in enumerate(prepared[1]):
            if len(tokens) > 1:
                mean = torch.tensor([tokens]) / sum(tokens) @ vectors[row]
                vectors[row] = normalize(mean) if is_normalized else mean
        matrix = torch.cat(vectors or [torch.empty(0, self.owner.get_embedding_dimension() or 0)])
        matrix = matrix[:, : self._keywords.get("truncate_dim", self.owner.truncate_dim)]
        matrix = normalize(matrix) if self._keywords.get("normalize_embeddings") else matrix
        return {"output": matrix.numpy()}


class Rerank(_EncoderTask):
    """Gives each pair of a query and a passage a `score`.

    Args:
        model: A model that `CrossEncoder` loads.
        long: A pair beyond the model's window is read in `"windows"`, of which the best counts, or
            is `"cut"`.
        options: `prompt`, `prompt_name` and `activation_fn`.
    """

    takes_pairs = True

    def __init__(self, model: Any, *, long: str = "windows", **options: Any) -> None:
        super().__init__(load(model, options, "rerank"), long, options, "activation_fn")
        if self.owner.num_labels != 1:
            raise ValueError("This model gives several scores, so it is for text-classification.")

    def _run(self, prepared: Any) -> dict[str, Any]:
        activation = self._keywords.get("activation_fn") or self.owner.activation_fn
        scores = [activation(row).max().item() for row in self._outputs(prepared, "scores")]
        return {"score": np.array(scores, np.float32)}
