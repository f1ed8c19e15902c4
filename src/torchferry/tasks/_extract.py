"""`Extract`: typed fields from each row, by a language model that is held to a schema."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._base.messages import option
from torchferry._base.options import require
from torchferry.tasks._generate import TRUNCATED, Decoding
from torchferry.tasks._language import Tokens

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
# Given free whitespace, a model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Extract(Decoding):
    """Gives a column for each field. An answer that runs out of tokens fails its row.

    The model sees the prompt alone, so say there what the fields mean, and ask for JSON.
    `fields` maps names to `str`, `int`, `float`, `bool` or a list of choices, each of which may be
    null. Or it is the JSON Schema of an object, or a pydantic class. The rest is as for `Generate`.
    """

    def __init__(
        self,
        model: Any,
        prompt: str | None,
        fields: Any,
        *,
        system: str | None = None,
        max_new_tokens: int = 256,
        **options: Any,
    ) -> None:
        matcher = require("llguidance", "tasks").LLMatcher
        self._schema = _schema_of(fields)
        arguments = {"prompt": prompt, "fields": self._schema, "system": system}
        super().__init__(model, arguments | {"max_new_tokens": max_new_tokens}, options)
        if self.tokenizer.unk_token_id in self.tokenizer.encode('{"', add_special_tokens=False):
            raise ValueError("This model has no tokens for JSON. Name a chat model.")
        size = max(self.module.config.get_text_config().vocab_size, len(self.tokenizer))
        convert = require("llguidance.hf", "tasks").from_tokenizer
        grammar = matcher.grammar_from_json_schema(self._schema, _LAYOUT)
        self._matcher = matcher(convert(self.tokenizer, size, self._ends), grammar, log_level=0)
        if self._matcher.is_error():
            raise ValueError(f"The schema cannot be enforced: {self._matcher.get_error():.300}")

    def _run(self, prompts: list[Tokens]) -> dict[str, Any]:
        # A batch that fails comes back in halves, which need not be generated again.
        keys, known = list(map(tuple, prompts)), self._memo.get("answers", {})
        if not known.keys() >= {*keys}:
            answers = self._generate(prompts, lambda rows: _Guide(self._matcher, rows))
            known = self._memo["answers"] = dict(zip(keys, answers, strict=True))
        try:
            rows = [json.loads(known[key][0]) for key in keys]
        except ValueError:
            self.counts[TRUNCATED] += len(keys) == 1
            raise ValueError(
                f"An answer was not finished after {self._answer_tokens} tokens. Raise "
                f"{option('max_new_tokens')}, or ask for less."
            ) from None
        fields = self._schema["properties"].items()
        return {name: [_value(row, name, field) for row in rows] for name, field in fields}


class _Guide:
    """A logits processor that forbids the tokens with which a row would leave the grammar."""

    def __init__(self, matcher: Any, rows: int) -> None:
        self._matchers = [matcher.deep_copy() for _ in range(rows)]
        self._has_begun = False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._has_begun:
            for matcher, token in zip(self._matchers, input_ids[:, -1].tolist(), strict=True):
                matcher.consume_token(token)
        self._has_begun = True
        bits = np.stack([np.frombuffer(m.compute_bitmask(), np.uint8) for m in self._matchers])
        allowed = np.unpackbits(bits, axis=1, count=scores.shape[1], bitorder="little")
        return scores.masked_fill(torch.from_numpy(allowed == 0).to(scores.device), -torch.inf)


def _schema_of(fields: Any) -> dict[str, Any]:
    if hasattr(fields, "model_json_schema"):
        fields = fields.model_json_schema()
    if isinstance(fields, Mapping) and fields.get("type") != "object":
        properties = {name: _nullable(name, kind) for name, kind in fields.items()}
        fields = {"type": "object", "properties": properties, "required": list(properties)}
    if not isinstance(fields, Mapping) or not fields.get("properties"):
        raise TypeError(f"fields must name some, as in {{'city': str}}, but is {fields!r:.200}.")
    return {**fields, "additionalProperties": False}


def _nullable(name: str, kind: Any) -> dict[str, Any]:
    if isinstance(kind, list | tuple) and kind:
        return {"enum": [*kind, None]}
    if kind not in list(_TYPES):
        raise TypeError(f"The field {name!r} is {kind!r}, not str, int, float, bool or choices.")
    return {"type": [_TYPES[kind], "null"]}


def _value(row: dict[str, Any], name: str, field: dict[str, Any]) -> Any:
    value = row.get(name, field.get("default"))
    return float(value) if type(value) is int and "number" in field.get("type", "") else value
