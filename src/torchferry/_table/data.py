"""`TableData`: which columns the model gets, and which are kept beside its output."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import pyarrow as pa

from torchferry._batch.digest import digest
from torchferry._convert import frames
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block
from torchferry._data.fingerprint import sampled_rows

Inputs = str | Sequence[Any] | Mapping[str, Any] | None
Kept = dict[str, pa.ChunkedArray]
Missing = dict[str, Array]
"""For each input column of text that has nulls, where they are."""


class TableData(Protocol):
    """The data of one `predict_table`."""

    data: Any  # What the prediction reads.
    kept_names: list[str]
    rows: int | None
    is_lazy: bool = False  # Whether `identity` covers all of it, so that no row need be read twice.
    keeps_in_result: bool = False  # Whether `as_result` adds the kept columns itself.

    def identity(self) -> object:
        """Equal, as JSON, for the same columns of the same data."""

    def kept(self, block: Block) -> Kept:
        """The kept columns for the rows of a block."""

    def missing(self, block: Block) -> Missing:
        return {}

    def as_result(self, outputs: pa.Table) -> Any:
        """The result in memory."""
        return outputs


def names_in(inputs: Inputs) -> list[Any]:
    if isinstance(inputs, Mapping | tuple):
        parts = inputs.values() if isinstance(inputs, Mapping) else inputs
        return list(dict.fromkeys(name for part in parts for name in names_in(part)))
    if inputs is not None and not isinstance(inputs, str | int) and not len(inputs):
        raise ValueError("inputs names no column. Give a name, or a list of names.")
    return list(inputs) if isinstance(inputs, list) else [inputs]


def existing(names: Iterable[Any], columns: Sequence[Any]) -> list[Any]:
    for name in names:
        if name not in columns:
            raise ValueError(f"There is no column {name!r}. There are {list(columns)!r:.2000}.")
    return list(names)


def select(frame: "frames.Frame", inputs: Inputs, missing: Missing) -> Any:
    """What `inputs` names. Text that is missing becomes empty, and is noted in `missing`."""
    if isinstance(inputs, Mapping):
        return {key: select(frame, part, missing) for key, part in inputs.items()}
    if isinstance(inputs, tuple):
        return tuple(select(frame, part, missing) for part in inputs)
    if isinstance(inputs, list):
        return frame.select(inputs).to_native()
    column = frame.get_column(inputs)  # type: ignore[arg-type]
    if column.null_count() and _holds_text(column):
        missing[str(inputs)] = column.is_null().to_numpy()
        column = column.fill_null("")
    return column.to_native()


def _holds_text(column: "frames.Series") -> bool:
    kind = frames.kind_of(column)
    return kind == "text" or (kind == "other" and all(type(v) is str for v in column.drop_nulls()))


def _as_arrow(table: Any) -> Kept:
    wrapped = frames.wrap(table)
    columns = {str(series.name): series.to_arrow() for series in frames.series_of(wrapped)}
    return dict(zip(columns, pa.table(columns).columns, strict=True))


def _rows_of(kept: Kept, block: Block, rows: int) -> Kept:
    if kept and block.start + len(block.source) > rows:
        raise ValueError(f"keep has {rows} rows, but the data has more.")
    return {name: column.slice(block.start, len(block.source)) for name, column in kept.items()}


def _sample_of(kept: Kept) -> str:
    return digest([[str(v) for v in c.take(sampled_rows(len(c)))] for c in kept.values()])


class OtherData(TableData):
    """Anything that `predict` takes, beside a frame to keep. `about` says more of the data."""

    def __init__(
        self, data: Any, keep: Any, about: str = "", missing: Missing | None = None
    ) -> None:
        self.data, self._about, self._missing = data, about, missing or {}
        self._kept = {} if keep is None else _as_arrow(keep)
        self.kept_names = list(self._kept)
        self.rows = len(keep) if self._kept else None

    def identity(self) -> object:
        return [self._about, self.kept_names, _sample_of(self._kept)]

    def missing(self, block: Block) -> Missing:
        return self._missing

    def kept(self, block: Block) -> Kept:
        return _rows_of(self._kept, block, self.rows or 0)


class FrameData(TableData):
    """A frame in memory. Its result is a frame of the same library."""

    def __init__(self, data: Any, inputs: Inputs, keep: Any) -> None:
        frame, self._missing = frames.wrap(data), Missing()
        inputs = list(frame.columns) if inputs is None else inputs
        used = existing(names_in(inputs), frame.columns)
        self.data, self.rows = select(frame, inputs, self._missing), len(frame)
        self._frame, self._inputs = frame, repr(inputs)
        self.keeps_in_result = not frames.is_tabular(keep)
        if self.keeps_in_result:
            names = [name for name in frame.columns if name not in used] if keep is None else keep
            self._keep = frame.select(existing(names, frame.columns))
        else:
            self._keep = frames.wrap(keep)
            if len(self._keep) != len(frame):
                raise ValueError(f"keep has {len(self._keep)} rows, but data has {len(frame)}.")
        self.kept_names = [str(series.name) for series in frames.series_of(self._keep)]

    @functools.cached_property
    def _kept(self) -> Kept:
        return _as_arrow(self._keep.to_native()) if self.kept_names else {}

    def identity(self) -> object:
        return [self._inputs, self.kept_names, _sample_of(self._kept)]

    def kept(self, block: Block) -> Kept:
        return self._kept

    def missing(self, block: Block) -> Missing:
        return self._missing

    def as_result(self, outputs: pa.Table) -> Any:
        import narwhals as nw

        native, backend = self._frame.to_native(), self._frame.implementation
        if not backend.is_pandas_like():
            result = nw.from_arrow(outputs, backend=backend)
            parts = [self._keep, result] if self.keeps_in_result and self.kept_names else [result]
            return nw.concat(parts, how="horizontal").to_native()
        pandas = backend.to_native_namespace()
        result = outputs.to_pandas()
        for name, column in zip(outputs.column_names, outputs.columns, strict=True):
            if column.null_count and pa.types.is_integer(column.type):  # NaN would round them.
                result[name] = pandas.arrays.ArrowExtensionArray(column)
        if self.keeps_in_result and self.kept_names:
            result = pandas.concat([self._keep.to_native().reset_index(drop=True), result], axis=1)
        return result.set_axis(native.index)
