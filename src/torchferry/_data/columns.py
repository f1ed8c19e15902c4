"""A tree of columns, read a few rows at a time."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torchferry._batch.index import Index, count, own_copy
from torchferry._convert import exact, frames
from torchferry._convert.arrays import Array, is_array_like
from torchferry._convert.values import is_tree, is_values
from torchferry._data.readers import Reader, reader_for
from torchferry.tree import _spec
from torchferry.tree._paths import LeafError


class Rows:
    """Data whose rows can be read in any order."""

    rows: int
    varies = False  # Whether rows vary in length, as text does.

    def take(self, index: Index, pin: bool = False) -> Any:
        """A batch of these rows, in memory of its own. `pin` asks for pinned memory."""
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


def _labels_in(spec: _spec.Spec, by_key: bool) -> list[bool]:
    """For each leaf, whether it is a label: under "labels", or else not in the first item."""
    paths = _spec.paths(spec)
    if by_key:
        return [path[0] == "labels" for path in paths]
    return [bool(path) and path[0] != spec.keys[0] for path in paths]


class Columns(Rows):
    """Columns with the same number of rows. Scalars, strings and `None` go whole to each batch.

    With `has_label`, only the inputs' lengths count: long file names cost the model nothing.
    Labels keep their values, and `Ragged` ones are not padded.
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
        self._is_label = [False] * len(self._leaves)
        if has_label:
            by_key = not keep_frames and isinstance(data, Mapping) and "labels" in data
            self._is_label = _labels_in(self._spec, by_key)
        for number, leaf in enumerate(self._leaves):
            try:
                reader = reader_for(
                    leaf,
                    keep_frames=keep_frames,
                    # Only `prepare` knows whether these are inputs, which become codes, or ids.
                    keep_categories=keep_frames and has_label,
                    is_label=self._is_label[number],
                )
            except LeafError as error:
                raise error.at(self._name(number)) from None
            self._readers.append(reader)
            if reader is not None and self.rows < 0:
                self.rows, first = reader.rows, number
            elif reader is not None and reader.rows != self.rows:
                raise ValueError(
                    f"{self._name(number)} has {reader.rows} rows but {self._name(first)} has "
                    f"{self.rows}. Columns must line up row by row. If one is a value that all "
                    "rows share, give it to the model with functools.partial."
                )
        if self.rows < 0:
            raise TypeError(
                f"data is a {type(data).__name__} that holds no rows. Give an array, a tensor, a "
                "frame, a list of strings, a tuple or mapping of those, a Dataset or a loader."
            )
        pairs = zip(self._readers, self._is_label, strict=True)
        self._measures = [r.lengths for r, is_label in pairs if r and r.lengths and not is_label]
        self.varies = bool(self._measures)

    def take(self, index: Index, pin: bool = False) -> Any:
        values: list[Any] = []
        try:
            for reader, leaf in zip(self._readers, self._leaves, strict=True):
                if reader is None:
                    values.append(own_copy(leaf))
                else:
                    values.append(((pin and reader.read_pinned) or reader.read)(index))
        except LeafError as error:
            raise error.at(self._name(len(values))) from None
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
        found: dict[str, Any] = {}
        for number, table in self._tables(labels=False):
            name = self._name(number)
            if not frames.is_frame(table):
                found[name] = frames.categories(table)
            elif self._keep_frames:  # `prepare` picks columns by name.
                for series in table.iter_columns():
                    found[f"{name}[{series.name!r}]"] = frames.categories(series)
            else:
                pairs = [(s.name, frames.categories(s)) for s in table.iter_columns()]
                found[name] = pairs
        return found

    def check_encoding(self, wanted: dict[str, Any], source: str, *, lenient: bool = False) -> bool:
        """Refuse frames whose numbers would mean something else than those of `source` did.

        A column of a frame that `prepare` reads only warns, since that may encode it by value.
        Return whether all was alike.
        """
        if not wanted:
            return True
        found = self.encoding()
        converted = {self._name(number) for number, _ in self._tables(labels=False)}
        for name in sorted(found.keys() & wanted.keys(), key=lambda name: name not in converted):
            if found[name] != wanted[name]:
                message = (
                    f"{name} has other columns or categories than in {source}: "
                    f"{found[name]!r:.200} against {wanted[name]!r:.200}. "
                    "Give both the same, in the same order."
                )
                if name in converted and not lenient:
                    raise ValueError(message)
                warnings.warn(message, RuntimeWarning, stacklevel=4)
                return False
        return True

    def check_labels_are_whole(self) -> None:
        """Refuse gaps that a file cannot hold now, and not once the rows before them are done."""
        for number, table in () if self._keep_frames else self._tables(labels=True):
            has_gaps = not frames.is_frame(table) and table.null_count()
            if has_gaps and (frames.kind_of(table) == "text" or not exact.is_exact(table)):
                raise ValueError(
                    f"{self._name(number)} has missing values, which cannot be stored. "
                    f"Fill them in first, starting with row {table.is_null().to_numpy().argmax()}."
                )

    def _tables(self, *, labels: bool) -> Iterator[tuple[int, Any]]:
        for number, leaf in enumerate(self._leaves):
            if self._is_label[number] == labels and frames.is_tabular(leaf):
                yield number, frames.wrap(leaf)

    def _name(self, number: int) -> str:
        return f"data{_spec.paths(self._spec)[number]}"
