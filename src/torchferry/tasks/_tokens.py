"""Text by its tokens: how many it has, and overlapping windows for what is too long for a model."""

import copy
import itertools
import math
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import nn

from torchferry._base.messages import option
from torchferry._convert.arrays import Array

WINDOWED = "took several windows"
OVERLAP = 1 / 8
_FULLNESS = 0.8  # It leaves room for the overlap, and for a stretch that is denser than the rest.
_MOST_WINDOWS_OF_SHORTER = 8
_CHARACTERS_A_TOKEN = 4
_MOST_CHARACTERS_A_TOKEN = 16  # In all but odd text. It bounds the work for a long document.

Window = tuple[tuple[str, ...], int]
"""A text or a pair of texts, and its number of tokens."""

# A tokenizer keeps its last call's truncation, so another thread must not count with the model's.
_counters: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _count(texts: list[str], tokenizer: Any, **options: Any) -> list[int]:
    if tokenizer not in _counters:
        _counters[tokenizer] = copy.deepcopy(tokenizer)
    options |= {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
    return list(map(len, _counters[tokenizer](texts, **options)["input_ids"])) if texts else []


def own_tokens(rows: Iterable[tuple[str, ...]], tokenizer: Any) -> dict[str, int]:
    """Count each text of these rows, less special tokens. One call is several times quicker."""
    texts = [text for row in rows for text in row]
    return dict(zip(texts, _count(texts, tokenizer, add_special_tokens=False), strict=True))


def count_tokens(texts: list[str], tokenizer: Any, most: int | None, *, is_exact: bool) -> Array:
    """Return the tokens of each text, up to `most`. Unless `is_exact`, they are estimated."""
    most = min(most or 2**20, 2**20)
    if not is_exact:
        return np.minimum([len(text) // _CHARACTERS_A_TOKEN + 2 for text in texts], most)
    # A lone surrogate would fail the count of all rows, and not just its own.
    cut = [text[: most * _MOST_CHARACTERS_A_TOKEN].encode(errors="replace") for text in texts]
    return np.minimum(_count([text.decode() for text in cut], tokenizer), most)


def parse_long(long: str, options: dict[str, Any]) -> str:
    """Check `long`. The library's `truncation=True` is taken out of the options, and cuts too."""
    if long not in ("windows", "cut"):
        raise ValueError(f'long must be "windows" or "cut", not {long!r}.')
    return "cut" if options.pop("truncation", None) else long


def window_size(model: nn.Module, tokenizer: Any, max_length: int | None = None) -> int:
    """Return the most tokens that a model takes. `max_length` replaces the tokenizer's limit."""
    limits = [max_length or tokenizer.model_max_length]
    for layer in model.modules():
        limits.append(getattr(getattr(layer, "config", None), "max_position_embeddings", None))
        table = getattr(layer, "position_embeddings", None)
        if isinstance(table, nn.Embedding) and table.padding_idx is not None:  # As in RoBERTa.
            limits.append(table.num_embeddings - table.padding_idx - 1)
    return int(min(limit for limit in limits if limit and limit > 0))


def split_into_windows(
    texts: tuple[str, ...], tokenizer: Any, room: int | None, known: dict[str, int] | None = None
) -> list[Window]:
    """Return near-equal windows that cover a text or a pair. What fits is its own only window.

    `room` is the window's size, less the special tokens and whatever else is added to the texts.
    With `None` there is one window, for the tokenizer to cut. `known` is from `own_tokens`.
    """
    if room is None:
        return [(texts, 1)]
    known = known or own_tokens([texts], tokenizer)
    counts = [known[text] for text in texts]
    if sum(counts) <= room:
        return [(texts, sum(counts))]
    longer = counts.index(max(counts))
    text, others = texts[longer], sum(counts) - counts[longer]
    # Every window of one text meets every window of the other, so both may not be very long.
    if others > _MOST_WINDOWS_OF_SHORTER * room or room < 2 or len(text) < 2:
        raise ValueError(
            f"Texts of {' and '.join(map(str, counts))} tokens do not go in windows of {room}. "
            f"Shorten them, or pass {option('long', 'cut')}."
        )
    number = math.ceil(counts[longer] / (_FULLNESS * max(room - others, room // 2)))
    margin, windows = int(len(text) / number * OVERLAP / 2), []
    for start, stop in itertools.pairwise(len(text) * n // number for n in range(number + 1)):
        # A window takes in the whole words within a margin, or all of a margin that has no space.
        before = text.find(" ", max(start - margin, 0), start) + 1 or max(start - margin, 0)
        after = text.rfind(" ", stop, stop + margin)
        piece = text[before : stop + margin if after < 0 else after]
        part = (*texts[:longer], piece, *texts[longer + 1 :])
        windows += split_into_windows(part, tokenizer, room)
    return windows
