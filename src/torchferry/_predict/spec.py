"""`OutputSpec`: the structure, shapes and dtypes of a model's output, checked for each batch."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchferry._batch.ragged import Ragged
from torchferry._batch.rows import is_column
from torchferry._convert import arrays, exact, frames
from torchferry._convert.tensors import as_tensor
from torchferry._convert.values import is_records, is_text, is_values
from torchferry._model.calibration import Sample, has_shape
from torchferry.tree import _spec
from torchferry.tree._paths import LeafError

_CALL_FIX = "Return only what has one row for each input row, with call=lambda model, inputs: ..."
_RAGGED_FIX = "If rows differ in length, return ferry.Ragged.from_padded(output, mask) from call=."


class LeafSpec(NamedTuple):
    """One leaf of the output. `kind` is "array", "ragged", "list" or "none"."""

    kind: str
    shape: tuple[int, ...] = ()
    dtype: Any = None


def _split(output: Any, rows: int) -> tuple[list[Any], _spec.Spec]:
    def is_leaf(part: Any) -> bool:
        return (is_records(part) and len(part) == rows) or is_column(part)

    return _spec.split(output, is_leaf, "output")


class OutputSpec:
    """The structure of the first output, which all later ones must share.

    `other` is the output for another number of rows. It tells a first axis that is the batch from
    one that matches by chance, and shows what a squeezed batch of one row should have been.
    """

    def __init__(self, output: Any, rows: int, other: Sample | None, has_label: bool) -> None:
        self._has_label = has_label
        leaves, self.tree = _split(output, rows)
        self.leaf_specs: list[LeafSpec] = []
        paths, shapes = (_spec.paths(self.tree), other.shapes) if other else ([], {})
        try:
            for number, leaf in enumerate(leaves):
                value = _normalized(leaf)
                shape = shapes.get(paths[number]) if other and has_shape(leaf) else None
                self.leaf_specs.append(_leaf_spec(value, rows, shape, other.rows if other else 0))
        except LeafError as error:
            raise error.at(self.name(len(self.leaf_specs))) from None

    def leaves(self, output: Any, rows: int) -> list[Any]:
        """The leaves of one batch's output, checked, each with `rows` rows."""
        if self.tree is _spec.LEAF:
            return self.checked([output], rows)
        found = _spec.align(self.tree, output, names=("the first output", "output"), whole=True)
        return self.checked(found, rows)

    def checked(self, leaves: list[Any], rows: int) -> list[Any]:
        values: list[Any] = []
        try:
            for leaf, spec in zip(leaves, self.leaf_specs, strict=True):
                is_done = type(leaf) is list and spec.kind == "list"
                values.append(_conformed(leaf if is_done else _normalized(leaf), spec, rows))
        except LeafError as error:
            raise error.at(self.name(len(values))) from None
        return values

    def build(self, leaves: list[Any]) -> Any:
        return _spec.build(self.tree, leaves, "output")

    def name(self, number: int) -> str:
        path = _spec.paths(self.tree)[number]
        if not self._has_label:
            return f"output{path}"
        return f"data{path}" if path[0] else f"output{type(path)(path[1:])}"


def _normalized(leaf: Any) -> Any:
    """A dense tensor, an array, a `Ragged`, a list or `None`."""
    if isinstance(leaf, Tensor):
        if leaf.is_meta:
            raise LeafError(ValueError, "is on the meta device, which holds no values.")
        if leaf.is_nested:
            return Ragged(leaf.detach().unbind())
        return arrays.dense(arrays.plain(leaf))
    if leaf is None or isinstance(leaf, Ragged):
        return leaf
    if isinstance(leaf, np.ndarray | np.generic):
        array = arrays.fill_masked(leaf)
        return array.tolist() if array.dtype.kind in "OUST" and array.ndim else array
    if is_values(leaf) and not is_text(leaf):
        return _normalized(arrays.exact_numbers(leaf))
    if type(leaf) in (list, tuple):
        return list(leaf)
    if frames.is_tabular(leaf):
        table = frames.wrap(leaf)
        if frames.is_frame(table):
            exact.check_matrix(table)
        elif frames.kind_of(table) in ("text", "other"):
            return _normalized(table.to_numpy())
        elif not exact.is_exact(table):
            return _normalized(exact.values_of(table))
        return as_tensor(leaf)
    raise LeafError(TypeError, f"is a {type(leaf).__name__}, which has no rows. {_CALL_FIX}")


def _not_rows(shape: tuple[int, ...], rows: int) -> LeafError:
    return LeafError(
        ValueError,
        f"has shape {shape} for a batch of {rows} rows, so its first axis is not the batch. "
        f"{_CALL_FIX} Wrap a list of one tensor a row in ferry.Ragged.",
    )


def _leaf_spec(value: Any, rows: int, other: tuple[int, ...] | None, other_rows: int) -> LeafSpec:
    if value is None:
        return LeafSpec("none")
    if isinstance(value, list):
        return LeafSpec("list")
    if isinstance(value, Ragged):
        return LeafSpec("ragged")
    shape = tuple(value.shape)
    if other is not None and other[:1] != (other_rows,):
        was_squeezed = other_rows == 1 and len(other) < len(shape)
        if not was_squeezed:
            raise _not_rows(other, other_rows)
    elif other is not None and (rows, other_rows) in zip(shape[1:], other[1:], strict=False):
        raise LeafError(
            ValueError,
            f"has shape {shape} for {rows} rows and {other} for {other_rows}, so it would depend "
            f"on the batch size. {_CALL_FIX}",
        )
    if rows == 1 and shape[:1] != (1,):
        return LeafSpec("array", shape if other is None else other[1:], value.dtype)
    return LeafSpec("array", shape[1:], value.dtype)


def _is_squeezed(shape: tuple[int, ...], row: tuple[int, ...]) -> bool:
    kept = [[size for size in sizes if size != 1] for sizes in (shape, row)]
    return len(shape) <= len(row) and kept[0] == kept[1] and math.prod(shape) == math.prod(row)


def _conformed(value: Any, spec: LeafSpec, rows: int) -> Any:
    if spec.kind == "array" and isinstance(value, (Tensor, np.ndarray)):
        wanted = (rows, *spec.shape)
        if value.shape != wanted:
            shape = tuple(value.shape)
            if rows == 1 and _is_squeezed(shape, spec.shape):
                value = value.reshape(wanted)
            elif shape[:1] != (rows,):
                raise _not_rows(shape, rows)
            else:
                raise LeafError(
                    ValueError,
                    f"has rows of shape {shape[1:]} in one batch and {spec.shape} in another. "
                    + _RAGGED_FIX,
                )
        if value.dtype != spec.dtype and _dtype_name(value.dtype) != _dtype_name(spec.dtype):
            raise LeafError(
                TypeError, f"is {value.dtype} in one batch and {spec.dtype} in another. Cast it."
            )
        return value
    kind = (
        "array" if isinstance(value, Tensor | np.ndarray) else _leaf_spec(value, rows, None, 0).kind
    )
    if kind != spec.kind:
        raise LeafError(
            TypeError, f"is {kind} in one batch and {spec.kind} in another. Make them alike."
        )
    if value is not None and len(value) != rows:
        raise LeafError(
            ValueError, f"has {len(value)} items for a batch of {rows} rows. {_CALL_FIX}"
        )
    return value


def _dtype_name(dtype: torch.dtype | np.dtype[Any]) -> str:
    return str(dtype).removeprefix("torch.")


def is_squeezed_output(output: Any) -> bool:
    """Whether some leaf of the output for one row has lost its batch axis."""
    return any(has_shape(leaf) and leaf.shape[:1] != (1,) for leaf in _split(output, 1)[0])
