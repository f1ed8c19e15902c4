"""An output fingerprint: a few numbers from the first rows, to tell that the model has changed."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchferry import rng
from torchferry._batch.digest import digest
from torchferry._batch.ragged import Ragged
from torchferry._convert.arrays import as_array, is_numeric
from torchferry._convert.values import is_records
from torchferry._model.probe import probe_context
from torchferry.tree import leaves

_VALUES = 16
_TOLERANCE = 0.03  # Of a leaf's largest value. Another device, or bfloat16, stays within it.

OutputFingerprint = list[list[list[float]]]
"""For each numeric leaf and each row, some evenly spaced values."""


def of_output(run: Callable[[], Any], rows: int) -> OutputFingerprint:
    """Of `run()`, an output for `rows` rows. It is empty if the run draws random numbers."""
    with probe_context():
        before = digest(rng.state())
        output = run()
        if digest(rng.state()) != before:
            return []
    found = leaves(output, is_leaf=is_records)
    return [[_spaced(row) for row in leaf] for leaf in found if _has_rows(leaf, rows)]


def _has_rows(leaf: Any, rows: int) -> bool:
    if isinstance(leaf, Tensor):
        return not (leaf.is_nested or leaf.is_meta) and leaf.shape[:1] == (rows,)
    if isinstance(leaf, np.ndarray):
        return is_numeric(leaf.dtype) and leaf.shape[:1] == (rows,)
    return (isinstance(leaf, Ragged) or is_records(leaf)) and len(leaf) == rows


def _spaced(row: Any) -> list[float]:
    if isinstance(row, Mapping):
        fields = [field for field in leaves(row) if isinstance(field, Tensor)]
        return [value for field in fields for value in _spaced(field)]
    values = np.ravel(as_array(row)).real
    picked = values[np.linspace(0, len(values) - 1, min(len(values), _VALUES), dtype=np.int64)]
    return [value if np.isfinite(value) else 0.0 for value in picked.astype(float).tolist()]


def differ(old: OutputFingerprint, new: OutputFingerprint) -> bool:
    """Whether values have changed. Other keys and shapes are for the schema to find."""
    if len(old) != len(new):
        return False
    for old_rows, new_rows in zip(old, new, strict=True):
        largest = max((abs(value) for row in old_rows for value in row), default=0.0)
        # A stream's first piece may now have fewer rows.
        for before, now in zip(old_rows, new_rows, strict=False):
            if len(before) == len(now) and not np.allclose(before, now, 0, _TOLERANCE * largest):
                return True
    return False
