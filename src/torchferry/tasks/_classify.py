"""`Classify` and `Entities`: the labels of whole rows, and of the tokens in a text."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchferry._base.messages import option
from torchferry._base.options import optional_integer
from torchferry.tasks._loading import load
from torchferry.tasks._pretrained import Call, PipelineTask, check_options, check_pipeline_options
from torchferry.tasks._rows import image_of, sound_of, texts_of
from torchferry.tasks._tokens import OVERLAP, WINDOWED, own_tokens, parse_long, split_into_windows

_TASKS = ("text-classification", "image-classification", "audio-classification")
_ZERO_SHOT_TASKS = tuple(f"zero-shot-{task.removeprefix('text-')}" for task in _TASKS)
_Ranking = list[tuple[str, float]]
_Windows = list[tuple[Any, int]]
"""A row's inputs for the pipeline, each with its weight."""
_LONGEST_SOUND_SECONDS = 30  # For a model that states no limit. Its memory grows as the square.


class Classify(PipelineTask):
    """Gives the columns `label` and `score`, which are lists unless `top_k` is 1.

    Args:
        model: A classifier of texts, pictures or sounds.
        top_k: How many labels a row gets, the likeliest first. `None` is all.
        labels: Labels of your own, for a zero-shot model such as an NLI model or CLIP.
        long: A text or a sound beyond the model's window is read in `"windows"`, whose
            probabilities are averaged, or is `"cut"`.
    """

    def __init__(
        self,
        model: Any,
        *,
        top_k: int | None = 1,
        labels: Sequence[str] | None = None,
        long: str = "windows",
        **options: Any,
    ) -> None:
        self._top_k = optional_integer("top_k", top_k)
        self._long = parse_long(long, options)
        labels = options.pop("candidate_labels", labels)
        if isinstance(labels, str):
            raise TypeError(f"labels must be a list of texts, not {labels!r:.200}.")
        self._labels = [] if labels is None else list(dict.fromkeys(labels))
        pipeline = load(model, options, *(_ZERO_SHOT_TASKS if self._labels else _TASKS))
        is_zero_shot = "ZeroShot" in type(pipeline).__name__
        if is_zero_shot != bool(self._labels) or getattr(pipeline, "entailment_id", 0) == -1:
            raise ValueError(
                f"{option('labels')} goes with a zero-shot model, and only with one: "
                "CLIP and its kind, or a text classifier that has the label 'entailment'."
            )
        check_pipeline_options(options, pipeline, Classify, ["max_length"])
        arguments = {"top_k": self._top_k, "labels": self._labels, "long": self._long}
        super().__init__(pipeline, arguments, options)
        self._added_tokens = 0
        if self._labels and not self._takes_files:
            template = options.get("hypothesis_template", "This example is {}.")
            hypotheses = [self.tokenizer.tokenize(template.format(label)) for label in self._labels]
            self._added_tokens = max(map(len, hypotheses))

    def _prepare(self, rows: list[Any]) -> tuple[Call, list[list[int]]]:
        """Return the call on all windows, and for each row the weights of its windows."""
        windows = list(map(self._of_file, rows) if self._takes_files else self._of_texts(rows))
        keywords: dict[str, Any] = {} if self._takes_files else {"truncation": True}
        if self._labels:
            keywords["candidate_labels"] = self._labels
        else:
            keywords["top_k"] = self.module.config.num_labels
        call = self._preprocess([x for row in windows for x, _ in row], len(rows), **keywords)
        return call, [[weight for _, weight in row] for row in windows]

    def _of_file(self, row: Any) -> _Windows:
        if (rate := self.sample_rate) is not None:
            limits = vars(self.owner.feature_extractor)  # In samples, or hundredths of a second.
            most = limits.get("n_samples") or limits.get("nb_max_samples")
            most = most or limits.get("max_length", 100 * _LONGEST_SOUND_SECONDS) * rate // 100
            sound = sound_of(row, rate)[: most if self._long == "cut" else None]
            return [(part, 1) for part in np.array_split(sound, math.ceil(len(sound) / most) or 1)]
        return [(image_of(row), 1)]

    def _of_texts(self, rows: list[Any]) -> Iterator[_Windows]:
        tokenizer, is_cut = self.tokenizer, self._long == "cut"
        rows = [texts_of(row, 1) if self._labels else texts_of(row, 1, 2) for row in rows]
        known = None if is_cut else own_tokens(rows, tokenizer)
        for row in rows:
            special = tokenizer.num_special_tokens_to_add(len(row) == 2 or bool(self._labels))
            room = tokenizer.model_max_length - special - self._added_tokens
            windows = split_into_windows(row, tokenizer, None if is_cut else room, known)
            yield [(self._row(texts if texts[1:] else texts[0]), count) for texts, count in windows]

    def _run(self, prepared: tuple[Call, list[list[int]]]) -> dict[str, Any]:
        (finish, _), rows = prepared
        results = map(_ranked, finish())
        best = [_mean(results, weights)[: self._top_k] for weights in rows]
        self.counts[WINDOWED] += sum(len(weights) > 1 for weights in rows)
        labels = [[label for label, _ in row] for row in best]
        scores = np.array([[score for _, score in row] for row in best], np.float32)
        if self._top_k == 1:
            return {"label": [row[0] for row in labels], "score": scores.reshape(-1)}
        return {"label": labels, "score": scores}


def _ranked(result: Any) -> _Ranking:
    if isinstance(result, dict):  # From the zero-shot pipeline for text.
        return list(zip(result["labels"], result["scores"], strict=True))
    return [(entry["label"], entry["score"]) for entry in result]


def _mean(rankings: Iterator[_Ranking], weights: list[int]) -> _Ranking:
    """Return the weighted mean of the next rankings."""
    if len(weights) == 1:
        return next(rankings)
    totals: Any = Counter()
    for weight in weights:
        totals.update({label: score * weight / sum(weights) for label, score in next(rankings)})
    return list(totals.most_common())


class Entities(PipelineTask):
    """Gives each text a list of `entity_group`, `score`, `word`, `start` and `end`.

    A text of any length is searched whole. Where the tokenizer marks the parts of a word, as
    BERT's does, an entity is made of whole words.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        pipeline = load(model, options, "token-classification")
        check_options(options, ["aggregation_strategy", "ignore_labels", "stride", "max_length"])
        super().__init__(pipeline, {}, options)

    def _prepare(self, rows: list[Any]) -> Call:
        vocabulary = self.tokenizer.backend_tokenizer.model
        strategy = "first" if getattr(vocabulary, "continuing_subword_prefix", None) else "simple"
        stride = int(OVERLAP * self.tokenizer.model_max_length)
        texts = [texts_of(row, 1)[0] for row in rows]
        return self._preprocess(texts, len(rows), aggregation_strategy=strategy, stride=stride)

    def _run(self, call: Call) -> dict[str, Any]:
        finish, counts = call
        entities = finish()
        self.counts[WINDOWED] += sum(windows > 1 for windows in counts)
        return {"output": entities}
