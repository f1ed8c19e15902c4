"""`TableData`: which columns the model gets, and which are kept beside its output."""

import functools
from typing import Any, Protocol

import pyarrow as pa

from torchferry._convert import frames
from torchferry._data.blocks import Block
from torchferry._table.columns import (
    Inputs,
    Kept,
    Missing,
    as_arrow,
    existing,
    fingerprint,
    names_in,
    select,
    with_columns,
)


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


class OtherData(TableData):
    """Anything that `predict` takes, beside a frame to keep. `about` says more of the data."""

    def __init__(
        self, data: Any, keep: Any, about: str = "", missing: Missing | None = None
    ) -> None:
        self.data, self._about, self._missing = data, about, missing or {}
        self._kept = {} if keep is None else as_arrow(keep)
        self.kept_names = list(self._kept)
        self.rows = len(keep) if self._kept else None

    def identity(self) -> object:
        return [self._about, self.kept_names, fingerprint(self._kept)]

    def missing(self, block: Block) -> Missing:
        return self._missing

    def kept(self, block: Block) -> Kept:
        if self.rows is not None and block.start + len(block.source) > self.rows:
            raise ValueError(f"keep has {self.rows} rows, but the data has more.")
        return {
            name: kept.slice(block.start, len(block.source)) for name, kept in self._kept.items()
        }


class FrameData(TableData):
    """A frame in memory. Its result is a frame of the same library."""

    def __init__(self, data: Any, inputs: Inputs, keep: Any, is_prepared: bool) -> None:
        frame, self._missing = frames.wrap(data), Missing()
        inputs = list(frame.columns) if inputs is None else inputs
        used = existing(names_in(inputs), frame.columns)
        self.data, self.rows = select(frame, inputs, self._missing, is_prepared), len(frame)
        self._frame, self._inputs = frame, repr(inputs)
        if frames.is_tabular(keep):
            beside = frames.wrap(keep)
            self._keep = beside if frames.is_frame(beside) else beside.to_frame()
            if len(self._keep) != len(frame):
                raise ValueError(f"keep has {len(self._keep)} rows, but data has {len(frame)}.")
        else:
            names = [name for name in frame.columns if name not in used] if keep is None else keep
            self._keep = with_columns(frame, existing(names, frame.columns))
        self.keeps_in_result = self._keep.implementation == frame.implementation
        self.kept_names = [str(series.name) for series in frames.series_of(self._keep)]

    @functools.cached_property
    def _kept(self) -> Kept:
        return as_arrow(self._keep.to_native()) if self.kept_names else {}

    def identity(self) -> object:
        return [self._inputs, self.kept_names, fingerprint(self._kept)]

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
