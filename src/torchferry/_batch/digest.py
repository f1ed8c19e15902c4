"""A short fingerprint of the values in nested data."""

import hashlib
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._batch.ragged import Ragged
from torchferry._convert import arrays, frames
from torchferry._convert.values import NUMBERS, is_values
from torchferry.tree import _spec


def digest(data: Any) -> str:
    """A hash of values, shapes and dtypes that is the same in any process and on any device.

    An object that the library does not know counts by its class alone.
    """
    state = hashlib.sha256()
    for leaf in _spec.split(data, is_values)[0]:
        description, content = _describe(leaf)
        state.update(ascii(description).encode())
        state.update(content)
    return state.hexdigest()[:16]


def _describe(leaf: object) -> tuple[object, Any]:
    if isinstance(leaf, Tensor):
        if leaf.is_meta or leaf.is_nested or torch.nn.parameter.is_lazy(leaf):
            return str(leaf.dtype), b""
        if leaf.is_mkldnn:
            leaf = leaf.to_dense()
        leaf = arrays.to_array(leaf)
    elif arrays.is_image(leaf):
        leaf = np.asarray(leaf)
    if isinstance(leaf, np.ndarray):
        if leaf.dtype.hasobject:
            return digest(leaf.tolist()), b""
        return (leaf.shape, leaf.dtype.str), np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
    if isinstance(leaf, Ragged):
        return digest((leaf.values, leaf.offsets, leaf.shapes)), b""
    if frames.is_tabular(leaf):
        return digest([series.to_list() for series in frames.series_of(frames.wrap(leaf))]), b""
    if leaf is None or isinstance(leaf, (*NUMBERS, str, bytes, list, tuple, os.PathLike)):
        return leaf, b""
    return type(leaf).__name__, b""
