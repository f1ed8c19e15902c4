"""The one definition of a row.

An array has one row for each step along its first axis. Inside a batch, a list has one for each
item, while a tuple or a mapping holds fields, each of which has all the rows. A list that stands
for a tuple, as a DataLoader's `[x, y]` does, is made one by `as_fields` before anything is counted.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchferry._batch.chunks import Chunks
from torchferry._batch.ragged import Ragged
from torchferry._batch.samples import Rows
from torchferry._convert import frames
from torchferry._convert.arrays import is_array_like
from torchferry._convert.values import is_records, is_text, is_tree, is_values
from torchferry.tree import _spec
from torchferry.tree._walk import apply


def rows_in(leaf: Any) -> int | None:
    """The number of rows in one leaf, if it has rows."""
    if isinstance(leaf, Tensor):
        return leaf.size(0) if leaf.ndim else None
    if type(leaf) in (list, tuple, range) or isinstance(leaf, Ragged | Chunks | Rows):
        return len(leaf)
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0])
    if frames.is_tabular(leaf):
        return len(leaf)
    if is_array_like(leaf):
        return int(leaf.shape[0]) if leaf.shape else None
    graphs = getattr(leaf, "num_graphs", None)
    return graphs if isinstance(graphs, int) else None


def count_rows(batch: Any, has_target: bool = False) -> int | None:
    """The rows of a batch: those of its first leaf that has rows.

    With `has_target`, an array of targets comes first, since it has a row for each sample even
    where the inputs are graphs or have time as their first axis.
    """
    if has_target:
        pair = batch if type(batch) is tuple else split_labels(batch)
        target = pair[1] if type(pair) is tuple and len(pair) == 2 else None
        if isinstance(target, (Tensor, np.ndarray)) and target.ndim:
            return target.shape[0]
    first = batch[0] if type(batch) is tuple and batch else batch
    if type(first) is Tensor and first.ndim:
        return first.shape[0]
    for leaf in _spec.split(with_fields(batch), is_leaf, "batch")[0]:
        if (rows := rows_in(leaf)) is not None:
            return rows
    return None


def with_fields(batch: Any) -> Any:
    """Make tuples of the lists that the rest of the batch shows to be fields, such as two views.

    That is a list of arrays which each have the rows of an array beside it, while it has not.
    """
    leaves, spec = _spec.split(batch, is_leaf, "batch")
    if not any(type(leaf) is list and leaf and _has_axes(leaf[0]) for leaf in leaves):
        return batch
    rows = next((rows_in(leaf) for leaf in leaves if _has_axes(leaf)), None)

    def are_fields(leaf: Any) -> bool:
        if type(leaf) is not list or len(leaf) in (0, rows):
            return False
        return all(_has_axes(item) and rows_in(item) == rows for item in leaf)

    return _spec.build(spec, [tuple(leaf) if are_fields(leaf) else leaf for leaf in leaves])


def split_labels(batch: Any) -> Any:
    """A mapping with "labels" as `(the rest, labels)`. Any other batch passes."""
    if isinstance(batch, Mapping) and "labels" in batch:
        return {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]
    return batch


def is_leaf(part: Any) -> bool:
    """Whether a container inside a batch holds rows, and not fields."""
    return type(part) is list or is_values(part)


def is_column(part: Any) -> bool:
    """Whether a container can only be rows: of values, or of objects such as paths."""
    if is_values(part):
        return True
    return type(part) is list and not any(is_tree(item) or _has_axes(item) for item in part)


def is_joined_list(part: Any) -> bool:
    """Whether a container grows longer when batches are joined, as values and records do."""
    return is_values(part) or is_records(part)


def _has_axes(item: Any) -> bool:
    return (is_array_like(item) and bool(item.shape)) or hasattr(item, "_ferry_map")


def as_fields(batch: Any, *, collated: bool) -> Any:
    """Make a tuple of a list that is a loader's whole batch, or that default collation made."""
    if collated:
        return apply(_as_tuple, batch, is_leaf)
    return tuple(batch) if type(batch) is list and not is_column(batch) else batch


def _as_tuple(part: Any) -> Any:
    if is_text(part):
        return list(part)
    if type(part) is not list or is_values(part):
        return part
    return tuple(as_fields(item, collated=True) for item in part)


def guess_fields(batch: Any) -> Any:
    """`as_fields` for a batch of unknown origin, where a whole list may also be rows."""
    if type(batch) is not list or is_column(batch) or is_records(batch):
        return batch
    if all(isinstance(item, Tensor | np.ndarray) and item.ndim for item in batch):
        shapes = {tuple(item.shape) for item in batch}
        leading = {shape[0] for shape in shapes}
        alike = len({(item.ndim, item.dtype) for item in batch}) == 1
        are_images = alike and batch[0].ndim == 3 and leading <= {1, 3} and len(shapes) > 1
        if are_images and len(leading) == 1 and len({shape[2] for shape in shapes}) == 1:
            warnings.warn(
                f"A list of arrays of shapes {sorted(shapes)} is read as images, one a row, but "
                "could be fields that hold sequences. Say tuple(batch) for fields, or "
                "ferry.Rows(batch) for rows.",
                stacklevel=3,
            )
        if len(leading) > 1 or are_images:
            return batch
    return tuple(map(guess_fields, batch))
