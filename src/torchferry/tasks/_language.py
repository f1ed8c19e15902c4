"""What the tasks of a language model share: prompts, and the start that they have in common."""

import inspect
import math
import os
import re
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchferry._base.messages import option
from torchferry._base.options import require
from torchferry._convert.arrays import Array, as_array
from torchferry._convert.devices import is_accelerator
from torchferry._convert.values import is_missing, is_records
from torchferry.tasks import _rows as raw
from torchferry.tasks._loading import load
from torchferry.tasks._pretrained import PretrainedTask
from torchferry.tasks._tokens import count_tokens, window_size

Tokens = list[int]
States = list[tuple[Tensor, Tensor]]
"""The keys and values of each layer, for one sequence."""
Tree = dict[tuple[int, int], int]
"""The number of each node, by its parent and its token. The parent of a root is -1."""

# Attention's cost grows as the square of a tree's size.
_CPU_TREE_TOKENS, _ACCELERATOR_TREE_TOKENS = 256, 2048
# A prompt is tokenized in parts that end here. No valid text holds a lone surrogate.
_BREAK = "\ud800"
_ANSWER_AT_ONCE = {"add_generation_prompt": True, "enable_thinking": False}
_common_start: Any = os.path.commonprefix  # It takes any sequences.


def columns_in(prompt: str) -> list[str]:
    """Return the columns that a prompt names."""
    try:
        names = [name for _, name, _, _ in string.Formatter().parse(prompt) if name is not None]
    except ValueError:  # A lone brace.
        names = []
    if not names or any(not name.strip() or '"' in name for name in names):  # As in JSON.
        raise ValueError(
            "The prompt must name a column, as in {text}, and double its other braces, as in "
            f"{{{{ and }}}}, but is {prompt!r:.200}."
        )
    return list(dict.fromkeys(names))


class LanguageTask(PretrainedTask):
    """Turns each row into the tokens of its prompt, which leave room for `_answer_tokens`."""

    _answer_tokens: int

    def __init__(self, model: Any, arguments: dict[str, Any], options: dict[str, Any]) -> None:
        self._prompt, self._system = arguments["prompt"], arguments["system"]
        if self._prompt is not None:
            self.default_inputs = {name: name for name in columns_in(self._prompt)}
        super().__init__(load(model, options, "text-generation"), arguments | options)
        self._window = window_size(self.module, self.tokenizer, options.pop("max_length", None))
        ends = options.get("eos_token_id", self.module.generation_config.eos_token_id)
        self._ends = np.ravel(self.tokenizer.eos_token_id if ends is None else ends).tolist()
        added = self.tokenizer.added_tokens_decoder.values()
        special = "|".join(re.escape(token.content) for token in added if token.special)
        self._special = re.compile(special or "(?!)")
        self._reach = _reach(self.module)
        if self._reach:  # Prompts are packed, so few and large batches are the quickest.
            self.cpu_shortest_fraction = 0.5
        self._cache_class = require("transformers", "tasks").DynamicCache

    def identity(self) -> dict[str, object]:
        return super().identity() | {"model": self.module, "the tokenizer": self.tokenizer}

    def takes_text(self, column: str) -> bool:
        fields = string.Formatter().parse(self._prompt or "")
        return not any(spec for _, name, spec, _ in fields if name == column)

    def lengths(self, batch: Any) -> Array:
        texts = [""] * len(rows := raw.rows_of(batch) or [])
        for number, row in enumerate(rows):
            with suppress(Exception):  # It fails again in its batch, and there it fails alone.
                texts[number] = self._text(row)
        is_exact = not is_accelerator(self.device)
        lengths = count_tokens(texts, self.tokenizer, self._window, is_exact=is_exact)
        return lengths + self._answer_tokens

    def _prepare(self, rows: list[Any]) -> list[Tokens]:
        parts = [self._text(row).split(_BREAK) for row in rows]
        options = {"is_split_into_words": True, "return_attention_mask": False, "verbose": False}
        options["add_special_tokens"] = not self.tokenizer.chat_template
        prompts: list[Tokens] = self.tokenizer(parts, **options)["input_ids"] if rows else []
        answer = 0 if self.module.config.is_encoder_decoder else self._answer_tokens
        for tokens in prompts:
            if not 0 < len(tokens) <= self._window - answer:
                raise ValueError(
                    f"A prompt has {len(tokens):,} tokens. It needs one at least, and the model "
                    f"takes {self._window:,}, of which {answer:,} are kept for the answer."
                )
        return prompts

    def _text(self, row: Any) -> str:
        if self._prompt is None and is_records(row):
            chat = [{**t, "content": self._as_text(*raw.texts_of(t["content"], 1))} for t in row]
        else:
            chat = [{"role": "user", "content": self._filled(row)}]
        if self._system is not None:
            chat.insert(0, {"role": "system", "content": self._system})
        if not self.tokenizer.chat_template:
            return "\n\n".join(turn["content"] for turn in chat)
        return str(self.tokenizer.apply_chat_template(chat, tokenize=False, **_ANSWER_AT_ONCE))

    def _filled(self, row: Any) -> str:
        if self._prompt is None:
            if isinstance(row, str):
                return self._as_text(row)
            advice = f"Say how its columns make one: {option('prompt', '{subject}: {body}')}."
            raise TypeError(f"A row must be a text or a chat, not {row!r:.200}. {advice}")
        names = list(self.default_inputs)
        if len(names) == 1 and not isinstance(row, Mapping | tuple):
            row = {names[0]: row}
        if not isinstance(row, Mapping) or {*names} - row.keys():
            raise TypeError(f"The prompt needs the columns {names} by name, not {row!r:.200}.")
        parts = []
        for literal, name, spec, _ in string.Formatter().parse(self._prompt):
            parts += [literal, "" if name is None else self._as_text(row[name], spec or "")]
        return "".join(parts)

    def _as_text(self, value: Any, spec: str = "") -> str:
        """Return a row's value as text, in which no special token is left whole."""
        value = as_array(value)[()] if isinstance(value, Tensor) else value
        if is_missing(value) or (np.isscalar(value) and value != value):
            raise ValueError("A value that the prompt needs is missing.")
        return self._special.sub(lambda m: m[0][0] + _BREAK + m[0][1:], format(value, spec))

    def _must_run_alone(self, prompts: list[Tokens]) -> bool:
        """Whether one row is so long that the model would rescale the positions of them all."""
        longest = max(map(len, prompts), default=0) + self._answer_tokens
        return longest > getattr(self.module.config, "original_max_position_embeddings", math.inf)

    def _shared_start(self, prompts: list[Tokens]) -> tuple[int, States]:
        """Return the length and the states of the start that these prompts share.

        It leaves out their last tokens. What the last batch shared is not computed again.
        """
        start = _common_start([prompt[:-1] for prompt in prompts])
        known, states = self._memo.get("start", ([], []))
        done = len(_common_start([start, known]))
        states = [(k[..., :done, :], v[..., :done, :]) for k, v in states if done]
        if done < len(start):
            cache = self._cache_class(states)
            tokens = self._tensor([start[done:]])
            self.module(tokens, cache=cache, use_cache=True, logits_to_keep=1)
            states = [(layer.keys, layer.values) for layer in cache.layers]
            self._memo["start"] = start, states
        return len(start), states

    def _trees(self, rows: list[Tokens], ends: list[Tokens]) -> Iterator[tuple[Tree, list[Tokens]]]:
        """Pack rows into trees. Each comes with a path for each of its rows and each end."""
        size = _ACCELERATOR_TREE_TOKENS if is_accelerator(self.device) else _CPU_TREE_TOKENS
        nodes: Tree = {}
        paths = []
        for number, row in enumerate(rows, 1):
            trunk = _grow(nodes, [-1], row)
            paths += [_grow(nodes, trunk, end)[1:] for end in ends]
            if len(nodes) >= size or number == len(rows):
                yield nodes, paths
                nodes, paths = {}, []

    def _run_tree(self, nodes: Tree, cache: Any, kept: list[int]) -> Any:
        """Return the logits of some nodes, each of which sees the cache and its ancestors."""
        sees, start = np.eye(len(nodes), dtype=bool), cache.get_seq_length()
        for (parent, _), node in nodes.items():
            if parent >= 0:
                sees[node] |= sees[parent]
        is_hidden, dtype = self._tensor(np.pad(~sees, [(0, 0), (start, 0)])), self.module.dtype
        return self.module(
            self._tensor([[token for _, token in nodes]]),
            attention_mask=is_hidden[None, None].to(dtype) * torch.finfo(dtype).min,
            position_ids=self._tensor(start - 1 + sees.sum(1))[None],
            cache=cache,
            logits_to_keep=self._tensor(kept),
        ).logits[0]

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.module.device)

    def _padded(self, rows: list[Tokens], side: str = "right") -> tuple[Tensor, Tensor]:
        """Return these rows as a matrix, and the mask of its tokens."""
        padded = pad_sequence([torch.tensor(row) for row in rows], True, -1, side)
        padded = padded.to(self.module.device)
        # No answer goes on after the end token, so no rule against repeats can take it for text.
        return padded.where(padded >= 0, self._ends[0]), (padded >= 0).long()


def _grow(nodes: Tree, path: list[int], tokens: Tokens) -> list[int]:
    """Hang these tokens below the end of a path, and return the longer path."""
    path = path.copy()
    for token in tokens:
        path.append(nodes.setdefault((path[-1], token), len(nodes)))
    return path


def _reach(model: Any) -> float:
    """Return how many earlier tokens every layer attends to, by their positions alone.

    It is 0 unless the model is a decoder whose only state is the keys and values of its tokens.
    """
    hf = require("transformers", "tasks")
    takes = inspect.signature(type(model).forward).parameters.keys()
    tables = [getattr(layer, "position_embeddings", None) for layer in model.modules()]
    if not (
        takes >= {"cache", "position_ids", "logits_to_keep"}
        and model.is_backend_compatible()
        and model.config._attn_implementation in ("sdpa", "eager")
        and all(getattr(table, "padding_idx", None) is None for table in tables)  # From 0 on.
    ):
        return 0
    plain = hf.DynamicLayer, hf.cache_utils.DynamicSlidingWindowLayer
    layers = hf.DynamicCache(config=model.config).layers
    return min(getattr(x, "sliding_window", math.inf) if type(x) in plain else 0 for x in layers)
