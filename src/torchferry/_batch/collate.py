"""The public functions over batches: join, split and inspect them."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from torchferry._base.options import optional_integer
from torchferry._batch import ragged as ragged_rows
from torchferry._batch.ragged import Ragged
from torchferry._batch.rows import as_fields, is_joined_list, is_leaf, rows_in, size_of_batch
from torchferry._convert import frames, subclasses
from torchferry._convert.arrays import check_joinable, concatenate, from_numbers
from torchferry._convert.devices import is_out_of_memory
from torchferry._convert.tensors import as_tensor, to_tensor
from torchferry._convert.values import NUMBERS, is_records, is_text, is_values
from torchferry.tree import _spec
from torchferry.tree._nodes import node_of
from torchferry.tree._paths import LeafError, Path, located
from torchferry.tree._walk import IsLeaf, apply


def concat(batches: Iterable[Any], *, dim: int = 0, ragged: bool = False) -> Any:
    """Join batches leaf by leaf along `dim`.

    Shapes that don't fit raise, or with `ragged` give a `Ragged` of the rows. Lists of numbers,
    of strings and of mappings are chained. A lone value that all batches share is kept once.

    >>> concat([{"x": torch.ones(1), "id": ["a"]}, {"x": torch.zeros(2), "id": ["b", "c"]}])
    {'x': tensor([1., 0., 0.]), 'id': ['a', 'b', 'c']}
    >>> concat([(1, 2), (3,)])
    (1, 2, 3)
    """
    if ragged and dim != 0:
        raise ValueError("A Ragged is made of rows, so ragged=True needs dim=0.")

    def is_whole(part: Any) -> bool:
        return is_joined_list(part) or (type(part) is tuple and not part)

    return _join(batches, "batches", is_whole, lambda parts: concat_leaves(parts, dim, ragged))


def stack(samples: Iterable[Any], *, dim: int = 0) -> Any:
    """Stack samples leaf by leaf along a new axis. Python numbers become tensors, text a list.

    >>> stack([(torch.ones(2), 0, "a"), (torch.zeros(2), 1, "b")])
    (tensor([[1., 1.],
            [0., 0.]]), tensor([0, 1]), ['a', 'b'])
    """
    return _join(samples, "samples", is_values, lambda parts: _stack(parts, dim))


def _join(trees: Iterable[Any], name: str, whole: IsLeaf, fn: Callable[[list[Any]], Any]) -> Any:
    if isinstance(trees, Mapping | str):
        raise TypeError(f"{name} must be a sequence of {name}, not one {type(trees).__name__}.")
    trees = list(trees)
    if not trees:
        raise ValueError(f"There are no {name} to join, so the result has no structure.")
    named = {f"{name}[{number}]": tree for number, tree in enumerate(trees)}
    columns, spec = _spec.match(named, whole)
    return _spec.combine(lambda *parts: fn(list(parts)), columns, spec, f"{name}[...]")


def concat_leaves(parts: list[Any], dim: int, ragged: bool = False) -> Any:
    """Concatenate the values that several batches have at one leaf."""
    first = parts[0]
    if all(type(part) in (list, tuple) for part in parts):
        if dim == 0 or not any(np.ndim(part) > 1 for part in parts):
            return type(first)(itertools.chain.from_iterable(parts))
        return concat_leaves([np.asarray(part) for part in parts], dim, ragged).tolist()
    if any(isinstance(part, Ragged) for part in parts):
        if dim != 0:
            raise LeafError(ValueError, "is a Ragged, which joins along dim=0 only.")
        return ragged_rows.join([_as_ragged(part) for part in parts])
    if all(map(frames.is_tabular, parts)) and dim == 0:
        return frames.join([frames.wrap(part) for part in parts])
    if all(rows_in(part) is None and not hasattr(part, "shape") for part in parts):
        if any(part is not first and part != first for part in parts):
            raise LeafError(
                ValueError, "is a lone value that differs between batches. Put it in a list."
            )
        return first

    parts = _as_one_kind(parts)
    if any(not -part.ndim <= dim < part.ndim for part in parts):
        raise LeafError(ValueError, f"has no axis {dim} to join along. Use stack to add one.")
    other_axes = {(part.ndim, *np.delete(part.shape, dim)) for part in parts}
    if len(other_axes) > 1:
        if ragged and all(part.ndim == parts[0].ndim for part in parts):
            return ragged_rows.join([_as_ragged(part) for part in parts])
        raise _shape_error(parts, "Pad them, or pass ragged=True.")
    return concatenate(parts, dim)


def _stack(parts: list[Any], dim: int) -> Any:
    if all(part is None for part in parts):
        return None
    if all(isinstance(part, NUMBERS) and not isinstance(part, np.generic) for part in parts):
        return to_tensor(parts)
    if all(is_values(part) and not is_text(part) for part in parts):
        parts = [to_tensor(part) for part in parts]
    elif not any(isinstance(part, Tensor | np.ndarray | np.number | np.bool_) for part in parts):
        converted = [as_tensor(part) for part in parts]
        if not all(isinstance(part, Tensor) for part in converted):
            return parts
        parts = converted
    parts = _as_one_kind(parts)
    if len({tuple(part.shape) for part in parts}) > 1:
        raise _shape_error(parts, "Pad them, or wrap them in ferry.Ragged.")
    if not -parts[0].ndim - 1 <= dim <= parts[0].ndim:
        raise LeafError(ValueError, f"has {parts[0].ndim} axes, so dim={dim} is out of range.")
    check_joinable(parts)
    if isinstance(parts[0], Tensor):
        return subclasses.like_all(torch.stack(parts, dim), parts)
    return (np.ma if any(map(np.ma.isMaskedArray, parts)) else np).stack(parts, dim)


def _as_one_kind(parts: list[Any]) -> list[Any]:
    """Return the parts as they are if all are arrays, and else as tensors on one device."""
    if all(isinstance(part, np.ndarray | np.generic) for part in parts):
        if len({part.dtype.kind in "biufc" for part in parts}) > 1:
            raise LeafError(TypeError, "mixes numbers with other values. Give them one dtype.")
        return parts
    tensors = [as_tensor(np.array(p) if isinstance(p, NUMBERS) else p) for p in parts]
    if not all(isinstance(part, Tensor) for part in tensors):
        kinds = sorted({type(part).__name__ for part in parts})
        raise LeafError(TypeError, f"holds {' and '.join(kinds)}, which cannot be joined.")
    if len(devices := {str(part.device) for part in tensors}) > 1:
        raise LeafError(ValueError, f"is on {' and '.join(sorted(devices))}. Use to_device first.")
    return tensors


def _as_ragged(part: Any) -> Ragged:
    if isinstance(part, Ragged) or getattr(part, "ndim", 0) < 2:
        return Ragged(part, pad=getattr(part, "pad", 0))
    shapes = np.tile(np.array(part.shape[1:], np.int64), (len(part), 1))
    return ragged_rows.from_flat(part.reshape(-1), shapes)


def _shape_error(parts: list[Any], fix: str) -> LeafError:
    shapes = list(dict.fromkeys(tuple(part.shape) for part in parts))
    return LeafError(
        ValueError, f"has shapes that don't fit: {', '.join(map(str, shapes[:6]))}. {fix}"
    )


def unbatch(batch: Any, *, limit: int | None = None) -> list[Any]:
    """The samples of a batch, or the first `limit` of them. Lone values go to every sample.

    Lists are read as in `find_batch_size`.

    >>> unbatch({"x": torch.arange(2), "id": ["a", "b"]})
    [{'x': tensor(0), 'id': 'a'}, {'x': tensor(1), 'id': 'b'}]
    """
    limit = optional_integer("limit", limit, least=0)
    _spec.split(batch, is_values, "batch")  # Refuses a cycle.
    fields = batch if is_records(batch) else as_fields(batch, collated=False)
    leaves, spec = _spec.split(fields, is_leaf, "batch")
    counts = [rows_in(leaf) for leaf in leaves]
    sized = [pair for pair in zip(_spec.paths(spec), counts, strict=True) if pair[1] is not None]
    if not sized:
        raise ValueError(f"batch is a {type(batch).__name__} with no rows to split.")
    first, rows = sized[0]
    for path, found in sized:
        if found != rows:
            raise ValueError(
                f"batch{path} has {found} rows but batch{first} has {rows}. Leave out what has no "
                "rows, and put fields in a tuple, since a list holds rows."
            )
    columns = [
        itertools.repeat(leaf) if found is None else _each_row(leaf)
        for leaf, found in zip(leaves, counts, strict=True)
    ]
    samples = [_spec.build(spec, row) for row in itertools.islice(zip(*columns), limit)]  # noqa: B905
    return samples if fields is batch else [list(sample) for sample in samples]


def _each_row(leaf: Any) -> Any:
    if frames.is_tabular(leaf):
        table = frames.wrap(leaf)
        return table.iter_rows(named=True) if frames.is_frame(table) else table.to_list()
    if isinstance(leaf, torch.nn.utils.rnn.PackedSequence):
        return torch.nn.utils.rnn.unpack_sequence(leaf)
    if isinstance(leaf, Tensor):
        return (subclasses.like(leaf[row], leaf) for row in range(leaf.size(0)))
    return (leaf[row] for row in range(rows_in(leaf) or 0))


def collate(samples: Any) -> Any:
    """torch's default collation, except that a list of numbers is one row and is not transposed."""
    first = samples[0] if type(samples) is list else None
    fields = () if _is_number_list(first) else _spec.split(first, _is_number_list)[0]
    if any(map(_is_number_list, fields)):
        samples = [apply(_as_array, sample, _is_number_list, "sample") for sample in samples]
    batch = _collated(samples, ()) if type(samples) is list else default_collate(samples)
    return as_fields(batch, collated=True)


def _collated(samples: list[Any], path: tuple[Any, ...]) -> Any:
    """Collate field by field, to keep each one's tensor class and to name the one that fails."""
    first = samples[0]
    if type(first) in (tuple, list) and all(len(row) == len(first) for row in samples):
        columns = enumerate(zip(*samples, strict=True))
        return [_collated(list(column), (*path, key)) for key, column in columns]
    is_named = isinstance(first, dict) or (isinstance(first, tuple) and hasattr(first, "_fields"))
    if is_named and (node := node_of(type(first))):
        keys, _, context = node.split(first)
        places = keys if isinstance(first, dict) else range(len(first))
        fields = [_collated([row[key] for row in samples], (*path, key)) for key in places]
        return node.build(type(first), keys, fields, context)
    if isinstance(first, NUMBERS) and len(set(map(type, samples))) > 1:
        with located(f"dataset[...]{Path(path)}"):
            from_numbers(samples)  # It refuses to round an integer.
    try:
        batch = default_collate(samples)
    except (RuntimeError, TypeError, ValueError, OverflowError) as error:
        if is_out_of_memory(error):
            raise
        raise type(error)(
            f"dataset[...]{Path(path)} cannot be stacked into a batch: {error}. Leave that field "
            "out (select_columns, in a Hugging Face Dataset), or pass ferry.Rows(dataset), which "
            "gives prepare= the plain list of rows."
        ) from error
    return subclasses.like_all(batch, samples) if isinstance(first, Tensor) else batch


def _is_number_list(part: Any) -> bool:
    return type(part) is list and is_values(part) and not is_text(part)


def _as_array(leaf: Any) -> Any:
    return from_numbers(leaf) if _is_number_list(leaf) else leaf


def find_batch_size(batch: Any) -> int:
    """The number of rows, from the first leaf that has rows.

    A list holds one item a row. But a list of arrays or sequences that is the whole batch holds
    fields, as a DataLoader's `[x, y]` does.

    >>> find_batch_size({"scale": 2.0, "x": torch.ones(4, 3)})
    4
    >>> find_batch_size(([torch.ones(3, 5, 5), torch.ones(3, 8, 8)], [{}, {}]))
    2
    """
    _spec.split(batch, is_values, "batch")  # Refuses a cycle.
    rows = size_of_batch(batch)
    if rows is None:
        raise ValueError(
            f"batch is a {type(batch).__name__} with no rows. "
            "It needs an array or tensor with at least one axis, or a list."
        )
    return rows


def find_device(data: Any) -> torch.device:
    """The device of the first tensor or module.

    >>> find_device({"id": "a", "x": torch.ones(1, device="meta")})
    device(type='meta')
    """
    for leaf in _spec.split(data, is_values)[0]:
        if isinstance(leaf, torch.nn.Module):
            leaf = next(leaf.parameters(), next(leaf.buffers(), None))
        elif isinstance(leaf, PackedSequence | Ragged):
            leaf = leaf.values if isinstance(leaf, Ragged) else leaf.data
        device = getattr(leaf, "device", None)
        if isinstance(device, torch.device):
            return device
    raise ValueError("data holds no tensor, so it has no device. Convert it with to_tensor first.")


def first_leaf(data: Any) -> Any:
    """The first leaf, depth first. A list of numbers or of strings is one leaf.

    >>> first_leaf({"a": ((), [1, 2]), "b": 3})
    [1, 2]
    """
    leaves = _spec.split(data, is_values)[0]
    if not leaves:
        raise ValueError(f"data is a {type(data).__name__} with no leaves.")
    return leaves[0]
