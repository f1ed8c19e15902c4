"""Convert a batch from the host and put it where the model is."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._batch.encoding import SameEncoding
from torchferry._batch.fields import Marked
from torchferry._batch.index import own_copy
from torchferry._batch.ragged import Ragged
from torchferry._convert import arrays, frames
from torchferry._convert.devices import supported
from torchferry._convert.dtypes import Cast, apply_with_targets
from torchferry._convert.move import map_inside, move_and_cast, mover
from torchferry._convert.tensors import as_tensor
from torchferry._convert.values import is_text, is_values
from torchferry.tree._paths import LeafError
from torchferry.tree._walk import apply

Send = Callable[[Tensor, torch.device | None, torch.dtype], Any]
"""Moves and casts one tensor."""
Place = Callable[[Any, Send], Any]
"""Converts a batch, and hands each tensor that the device needs to a `Send`."""


def is_field(part: Any) -> bool:
    """Whether a part of a batch is placed as a whole."""
    return type(part) is Marked or is_values(part)


def unmarked(batch: Any) -> Any:
    """Strip a batch of `prepare_batch`'s marks, and put its text in plain lists."""
    return apply(_unmarked, batch, lambda part: is_field(part) or _is_text_list(part))


def with_plain_text(batch: Any) -> Any:
    """Put a batch's text in plain lists."""
    return apply(_plain_text, batch, lambda part: is_values(part) or _is_text_list(part))


def _unmarked(leaf: Any) -> Any:
    return _plain_text(leaf.value if type(leaf) is Marked else leaf)


def _plain_text(leaf: Any) -> Any:
    return list(leaf) if _is_text_list(leaf) else leaf


def _is_text_list(part: Any) -> bool:
    """Whether this is a subclass of list that holds text, as a TensorDict hands out."""
    return type(part) is not list and isinstance(part, list) and is_text(list(part))


class Placer:
    """Makes tensors of a batch and sends them to `device`, with floats in the dtype `floats`.

    `dtype` is the user's own choice, and comes first. With `for_model`, sparse matrices and
    `Ragged` rows become dense, typed tensors plain, and a text series a list. Frames must
    keep the columns and categories that `same_encoding` saw first.
    """

    def __init__(
        self,
        device: torch.device | None,
        floats: torch.dtype | None = None,
        dtype: Any = None,
        *,
        for_model: bool = True,
        same_encoding: SameEncoding | None = None,
    ) -> None:
        self.device = device
        self.floats = floats
        self._dtype = dtype
        self._for_model = for_model
        self._same_encoding = same_encoding or SameEncoding("the first batch")
        self._has_tables = False

    def __call__(self, batch: Any, send: Send = move_and_cast) -> Any:
        if self._dtype is None:
            placed = apply(lambda leaf: self._place(leaf, self.floats, send), batch, is_field)
        else:
            placed = self._place_and_cast(batch, send)
        if self._has_tables:
            self._same_encoding.check_batch(batch)
        return placed

    def _place_and_cast(self, batch: Any, send: Send) -> Any:
        def place(_: None, cast: Cast | None, leaf: Any) -> Any:
            return self._place(leaf, self.floats, send, cast)

        return apply_with_targets(place, batch, None, self._dtype, is_field)

    def _place(
        self, leaf: Any, floats: torch.dtype | None, send: Send, cast: Cast | None = None
    ) -> Any:
        if type(leaf) is not Tensor:
            if type(leaf) is Marked:
                if not leaf.move:
                    return leaf.value
                return apply(lambda part: self._place(part, None, send), leaf.value, is_values)
            leaf = self._convert(leaf)
            if not isinstance(leaf, Tensor):
                return mover(self.device, cast or (floats and Cast(floats, True)))(leaf)
        dtype = supported(leaf.dtype, self.device)
        if cast is not None:
            dtype = cast.target(dtype)
        elif floats is not None and dtype.is_floating_point:
            dtype = floats
        return send(leaf, self.device, dtype)

    def _convert(self, leaf: Any) -> Any:
        if not isinstance(leaf, (np.ndarray, Tensor, list)) and frames.is_tabular(leaf):
            self._has_tables = True
        if not self._for_model:
            try:
                return as_tensor(leaf)
            except LeafError:  # The step is the user's own, and may well want its dates.
                return leaf
        if isinstance(leaf, Ragged):
            leaf = leaf.padded()
        elif arrays.is_sparse_matrix(leaf):
            leaf = leaf.toarray()
        leaf = as_tensor(leaf)
        if isinstance(leaf, Tensor):
            return arrays.plain(leaf)
        if isinstance(leaf, np.ndarray):
            return leaf.tolist()
        table = frames.wrap(leaf) if frames.is_tabular(leaf) else None
        return leaf if table is None or frames.is_frame(table) else table.to_list()


def copied(batch: Any, pin: bool = False) -> Any:
    """The batch in memory of its own, so that a model that writes into it reaches nobody's data.

    With `pin` the copy is made in pinned memory, from which it can be uploaded as it is.
    """
    return apply(_pinned_copy, batch, _is_one_part) if pin else apply(_copy, batch, is_values)


def _copy(leaf: Any) -> Any:
    return leaf.clone() if type(leaf) is Tensor else map_inside(own_copy(leaf), own_copy)


def _is_one_part(part: Any) -> bool:
    return (type(part) is Marked and not part.move) or is_values(part)


def _pinned_copy(leaf: Any) -> Any:
    if type(leaf) is Marked:  # It stays on the host, so an array stays an array.
        return copied(leaf)
    return list(leaf) if type(leaf) is list else map_inside(own_copy(leaf, pin=True), own_copy)
