"""A tree of columns, read a few rows at a time."""

from typing import Any

import numpy as np

from torchferry._batches.readers import Reader, reader_for
from torchferry._batches.rows import Index, count, own_copy
from torchferry._transfer import frames
from torchferry._transfer.arrays import Array, is_array_like
from torchferry._transfer.values import is_tree, is_values
from torchferry.tree import _spec
from torchferry.tree._paths import Refusal


class Rows:
    """Data whose rows can be read in any order."""

    rows: int
    varies = False  # Whether rows vary in length, as text does.

    def take(self, index: Index) -> Any:
        """A batch of these rows, in memory of its own."""
        raise NotImplementedError

    def lengths(self, index: Index) -> Array:
        """How long each of these rows is."""
        return np.ones(count(index), np.int64)


def is_column(data: Any) -> bool:
    """Whether this container is itself one column: of values, or of objects such as paths."""
    if is_values(data):
        return True
    return type(data) is list and not any(is_tree(item) or _has_axes(item) for item in data)


def _has_axes(item: Any) -> bool:
    return (is_array_like(item) and bool(item.shape)) or hasattr(item, "_ferry_map")


class Columns(Rows):
    """Columns with the same number of rows. Scalars, strings and `None` go whole to each batch.

    With `has_label`, only the first item's lengths count: long file names cost the model nothing.
    `Ragged` labels are then not padded.
    """

    def __init__(self, data: Any, *, keep_frames: bool = False, has_label: bool = False) -> None:
        # Here a tuple of lists is several columns, though elsewhere it would be one matrix.
        is_several = type(data) is tuple and all(type(item) is list for item in data)
        self._leaves, self._spec = _spec.split(
            data, lambda part: is_column(part) and not (is_several and part is data)
        )
        self._keep_frames = keep_frames
        self._readers: list[Reader | None] = []
        self.rows = -1
        first = 0
        fields = self._spec.children
        inputs = fields[0].count if has_label and fields else len(self._leaves)
        for number, leaf in enumerate(self._leaves):
            try:
                reader = reader_for(leaf, keep_frames=keep_frames, is_label=number >= inputs)
            except Refusal as refusal:
                raise refusal.error(self._name(number)) from None
            self._readers.append(reader)
            if reader is not None and self.rows < 0:
                self.rows, first = reader.rows, number
            elif reader is not None and reader.rows != self.rows:
                raise ValueError(
                    f"{self._name(number)} has {reader.rows} rows but {self._name(first)} has "
                    f"{self.rows}. Give values that all rows share to the model with "
                    "functools.partial."
                )
        if self.rows < 0:
            raise TypeError(
                f"data is a {type(data).__name__} that holds no rows. Give an array, a tensor, a "
                "frame, a list of strings, a tuple or mapping of those, a Dataset or a loader."
            )
        self._measures = [r.lengths for r in self._readers[:inputs] if r and r.lengths]
        self.varies = bool(self._measures)

    def take(self, index: Index) -> Any:
        values: list[Any] = []
        try:
            for reader, leaf in zip(self._readers, self._leaves, strict=True):
                values.append(own_copy(leaf) if reader is None else reader.read(index))
        except Refusal as refusal:
            raise refusal.error(self._name(len(values))) from None
        return _spec.build(self._spec, values)

    def lengths(self, index: Index) -> Array:
        if not self._measures:
            return super().lengths(index)
        return np.asarray(sum(measure(index) for measure in self._measures))

    def signature(self) -> tuple[Any, ...]:
        """Equal for data whose rows cost a model the same."""
        return tuple([(type(leaf), getattr(leaf, "shape", ())[1:]) for leaf in self._leaves])

    def encoding(self) -> dict[str, Any]:
        """What the numbers from frames mean: the order of columns and of categories."""
        found = {}
        for number, leaf in enumerate(self._leaves):
            if frames.is_tabular(leaf):
                table = frames.wrap(leaf)
                if not frames.is_frame(table):
                    found[self._name(number)] = frames.categories(table)
                elif not self._keep_frames:
                    pairs = [(s.name, frames.categories(s)) for s in table.iter_columns()]
                    found[self._name(number)] = pairs
        return found

    def _name(self, number: int) -> str:
        return f"data{_spec.paths(self._spec)[number]}"


def check_encoding(found: dict[str, Any], wanted: dict[str, Any], source: str) -> None:
    """Refuse frames whose numbers would mean something else than those of `source` did."""
    for name in found.keys() & wanted.keys():
        if found[name] != wanted[name]:
            raise ValueError(
                f"{name} has other columns or categories than in {source}: {found[name]!r:.200} "
                f"against {wanted[name]!r:.200}. Give both the same, in the same order."
            )
