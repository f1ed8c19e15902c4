"""`OutputSpec`: the structure, shapes and dtypes of a model's output, checked for each batch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchferry._batch.index import count
from torchferry._batch.ragged import Ragged
from torchferry._batch.rows import Rows, is_column, is_joined_list, rows_in
from torchferry._convert import arrays, frames
from torchferry._convert.tensors import as_tensor
from torchferry._convert.values import is_records, is_text, is_values
from torchferry._data.source import BatchRef
from torchferry._model.calibration import Calibrator, Sample, has_shape, parts_of
from torchferry.tree import _spec
from torchferry.tree._paths import LeafError, Path

_CALL_FIX = "Return only what has one row for each input row, with call=lambda model, inputs: ..."
_RAGGED_FIX = "If rows differ in length, return ferry.Ragged.from_padded(output, mask) from call=."


class LeafSpec(NamedTuple):
    """One leaf of the output. `kind` is "array", "ragged", "list" or "none"."""

    kind: str
    shape: tuple[int, ...] = ()
    dtype: Any = None


class OutputSpec:
    """The structure of the first output, which all later ones must share.

    One batch cannot tell an axis or a list that follows the batch size from one that matches it by
    chance. So the calibrator shows the output at another batch size, where it can.
    """

    def __init__(
        self,
        output: Any,
        batch: BatchRef,
        calibrator: Calibrator,
        has_label: bool,
        checks_axis: bool = True,
    ) -> None:
        self._has_label, known, rows = has_label, calibrator.calibration, count(batch.rows)
        doubtful = _doubtful_lists(output, rows)
        is_due = _is_squeezed_output(output) if rows == 1 else checks_axis and not known.is_checked
        other = None
        if rows and (is_due or doubtful.keys() - known.row_lists.keys() or calibrator.has_sample):
            other = calibrator.sample_unlike(batch)
        for path, part in doubtful.items():
            if other is not None:
                known.row_lists[path] = _follows_batch(path, part, other)
        is_rows = {
            id(part): known.row_lists[path] if path in known.row_lists else _guess_rows(path, part)
            for path, part in doubtful.items()
        }
        leaves, self.tree = _spec.split(
            output, lambda part: is_rows.get(id(part)) or is_column(part), "output"
        )
        self.paths = _spec.paths(self.tree)
        self._columns = [_column_names(leaf) for leaf in leaves]
        self.leaf_specs: list[LeafSpec] = []
        try:
            for leaf, path in zip(leaves, self.paths, strict=True):
                value = _normalized(leaf)
                if other is not None and path in other.shapes:
                    _check_batch_axis(leaf, rows, path, other, lambda: calibrator.resample(batch))
                shape = other.shapes.get(path) if other and has_shape(leaf) else None
                self.leaf_specs.append(_leaf_spec(value, rows, shape))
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
                names = self._columns[len(values)]
                if names and (found := _column_names(leaf)) not in (None, names):
                    message = f"has the columns {found} in one batch and {names} in another."
                    raise LeafError(ValueError, f"{message} Give all the same, in one order.")
                is_done = type(leaf) is list and spec.kind == "list"
                values.append(_conformed(leaf if is_done else _normalized(leaf), spec, rows))
        except LeafError as error:
            raise error.at(self.name(len(values))) from None
        return values

    def build(self, leaves: list[Any]) -> Any:
        return _spec.build(self.tree, leaves, "output")

    def name(self, number: int) -> str:
        path = self.paths[number]
        if not self._has_label:
            return f"output{path}"
        return f"data{path}" if path[0] else f"output{type(path)(path[1:])}"


def _column_names(leaf: Any) -> list[Any] | None:
    frame = frames.as_frame(leaf)
    return None if frame is None else list(frame.columns)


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
    if isinstance(leaf, Rows):
        return list(leaf)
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
            frames.check_matrix(table)
        elif frames.kind_of(table) in ("text", "other"):
            return _normalized(table.to_numpy())
        elif not frames.is_exact(table):
            return _normalized(frames.values_of(table))
        return as_tensor(leaf)
    raise LeafError(TypeError, f"is a {type(leaf).__name__}, which has no rows. {_CALL_FIX}")


def _not_rows(shape: tuple[int, ...], rows: int) -> LeafError:
    return LeafError(
        ValueError,
        f"has shape {shape} for a batch of {rows} rows, so its first axis is not the batch. "
        f"{_CALL_FIX} Wrap a list of one tensor a row in ferry.Ragged or ferry.Rows.",
    )


def _doubtful_lists(output: Any, rows: int) -> dict[Path, Any]:
    """The lists and tuples of containers that have an item for each row, perhaps by chance."""
    return {
        path: part
        for path, part in parts_of(output)
        if type(part) in (list, tuple)
        and len(part) == rows
        and not (is_column(part) or all(map(has_shape, part)))
    }


def _follows_batch(path: Path, part: Any, other: Sample) -> bool:
    if other.shapes.get(path) == (other.rows,):
        return True
    # A function for batches of one gives one mapping however many rows it gets. Heads do not.
    inner = [shape for inside, shape in other.shapes.items() if inside[: len(path)] == path]
    return len(part) == 1 and is_records(part) and all(s[:1] != (other.rows,) for s in inner)


def _guess_rows(path: Path, part: Any) -> bool:
    """With no second batch size, only mappings are taken for rows."""
    inside = [leaf for leaf in _spec.split(part, is_column)[0] if rows_in(leaf) is not None]
    could_be_fields = inside and all(rows_in(leaf) == len(part) for leaf in inside)
    if type(part) is list and len(part) > 1 and could_be_fields:
        raise ValueError(
            f"output{path} has as many items as the batch has rows, and so has each of its items. "
            "Return ferry.Rows(values) for one value a row, or a tuple for fields."
        )
    return is_records(part)


def _check_batch_axis(
    leaf: Any, rows: int, path: Path, other: Sample, resample: Callable[[], list[Sample]]
) -> None:
    """Refuse a leaf whose first axis is not the batch, or whose other axes follow it too."""
    theirs = other.shapes[path]
    if not has_shape(leaf):
        if rows > 1 and is_column(leaf) and theirs != (other.rows,):
            raise LeafError(
                ValueError, f"has {theirs[0]} items for a batch of {other.rows} rows. {_CALL_FIX}"
            )
        return
    shape = tuple(leaf.shape)
    if theirs[:1] != (other.rows,):
        if not (other.rows == 1 and len(theirs) < len(shape)):  # Or it was only squeezed.
            raise _not_rows(theirs, other.rows)
    elif (rows, other.rows) in zip(shape[1:], theirs[1:], strict=False):
        # Padded lengths can match by chance. Those of one row, repeated, cannot.
        repeated = {sample.shapes.get(path, ())[1:] for sample in resample()}
        if len(repeated) != 1:
            raise LeafError(
                ValueError,
                f"has shape {shape} for {rows} rows and {theirs} for {other.rows}, so it would "
                f"depend on the batch size. {_CALL_FIX}",
            )


def _leaf_spec(value: Any, rows: int, other: tuple[int, ...] | None = None) -> LeafSpec:
    """`other` is the leaf's shape at another batch size, which shows what was squeezed away."""
    if value is None:
        return LeafSpec("none")
    if isinstance(value, list):
        return LeafSpec("list")
    if isinstance(value, Ragged):
        return LeafSpec("ragged")
    shape = tuple(value.shape)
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
    kind = "array" if isinstance(value, Tensor | np.ndarray) else _leaf_spec(value, rows).kind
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


def _is_squeezed_output(output: Any) -> bool:
    """Whether some leaf of the output for one row has lost its batch axis."""
    leaves = _spec.split(output, is_joined_list, "output")[0]
    return any(has_shape(leaf) and leaf.shape[:1] != (1,) for leaf in leaves)
