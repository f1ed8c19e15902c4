"""Batch sizes for Hugging Face models, which need no probe call."""

import copy
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from torchferry._convert.arrays import Array
from torchferry._convert.devices import free_memory, is_accelerator

# A feed-forward layer has 16 bytes a token for each hidden unit. A CPU's matrix products are quick
# from this size on, and above it the allocator stops reusing the memory.
_CPU_TENSOR_BYTES = 10 * 2**20
_LEAST_TOKENS, _MOST_TOKENS = 512, 2**16
_BYTES_A_UNIT_ALIVE = 96
_CHARACTERS_A_TOKEN = 4
_MOST_CHARACTERS_A_TOKEN = 16  # In all but odd text. It bounds the work for a long document.

# A tokenizer keeps its last call's truncation, so another thread must not count with the model's.
_counters: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def is_on_accelerator(module: nn.Module) -> bool:
    return any(is_accelerator(weight.device) for weight in list(module.parameters())[:1])


def token_budget(module: nn.Module) -> int:
    """How many tokens make a batch for this transformer, on the device that it is on."""
    configs = (getattr(layer, "config", None) for layer in module.modules())
    width = next(filter(None, (getattr(config, "hidden_size", None) for config in configs)), 768)
    if is_on_accelerator(module):
        tokens = free_memory(next(module.parameters()).device) // 4 // (_BYTES_A_UNIT_ALIVE * width)
    else:
        tokens = _CPU_TENSOR_BYTES // (16 * width)
    return int(min(max(tokens, _LEAST_TOKENS), _MOST_TOKENS))


def media_batch_size(module: nn.Module, *, is_sound: bool) -> int:
    """How many photos or recordings make a batch. The host holds them all at their full size."""
    if is_on_accelerator(module):
        return 16 if is_sound else 32
    return 4 if is_sound else 8


def text_of(row: Any) -> str:
    """All the text of a row, which may be a pair or a mapping."""
    if isinstance(row, Mapping | tuple | list):
        values = row.values() if isinstance(row, Mapping) else row
        return " ".join(value for value in values if isinstance(value, str))
    return row if isinstance(row, str) else ""


def counting_tokenizer(tokenizer: Any) -> Any:
    """A copy for calls that neither truncate nor pad, on any thread."""
    if tokenizer not in _counters:
        _counters[tokenizer] = copy.deepcopy(tokenizer)
    return _counters[tokenizer]


def count_tokens(texts: list[str], tokenizer: Any, most: int | None, *, is_exact: bool) -> Array:
    """The tokens of each text, up to `most`. Unless `is_exact`, they are estimated.

    A CPU pays in full for padding, while an accelerator would wait for the counting.
    """
    most = min(most or 2**20, 2**20)
    counts = [len(text) // _CHARACTERS_A_TOKEN + 2 for text in texts]
    if is_exact:
        # A lone surrogate would fail the count of all rows, and not just its own.
        cut = [text[: most * _MOST_CHARACTERS_A_TOKEN].encode(errors="replace") for text in texts]
        tokens = counting_tokenizer(tokenizer)([text.decode() for text in cut], verbose=False)
        counts = [len(row) for row in tokens["input_ids"]]
    return np.minimum(counts, most)
