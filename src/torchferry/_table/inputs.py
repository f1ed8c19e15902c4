"""`TableInput`: the columns that the model gets, and those that are kept beside its output."""

import functools
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from torchferry._batch.encoding import SameEncoding
from torchferry._batch.rows import Rows
from torchferry._convert import frames
from torchferry._convert.values import is_missing
from torchferry._data.blocks import Block
from torchferry._data.dataset import arrow_table_of
from torchferry._data.plan import deal
from torchferry._data.source import StreamSource
from torchferry._predict.engine import Engine
from torchferry._table.columns import (
    Inputs,
    Missing,
    as_arrow,
    check_same_order,
    existing,
    missing_text,
    names_in,
    select,
    with_columns,
    with_named_index,
)
from torchferry._table.failures import storable
from torchferry.read._files import Files
from torchferry.read._table import Table


class TableInput:
    """The data of one `predict_table`. This is the only place that inspects its type.

    Kept columns are either one frame in memory, `beside`, or come with each block of `files`.
    """

    def __init__(
        self,
        data: Any,
        inputs: Inputs,
        keep: Any,
        engine: Engine,
        limit: int | None = None,
        is_saved: bool = False,
    ) -> None:
        is_table = (
            isinstance(data, Table) or hasattr(data, "columns") or hasattr(data, "column_names")
        )
        if inputs is None and is_table:
            inputs = engine.task.default_inputs
        inputs, keep = _as_names(inputs), _as_names(keep)
        if isinstance(keep, str) and keep != "*":
            raise TypeError(f"keep must be a list of names or a frame. Write keep=[{keep!r}].")
        self.inputs, self._engine = inputs, engine
        self._is_saved, self._limit = is_saved, limit
        # `prepare` may fill gaps itself, but not in text that was named as the input.
        self._gaps = "any" if engine.prepare is None else "none" if inputs is None else "text"
        self.files: Table | None = None
        self.frame: frames.Frame | None = None  # The result in memory is a frame like this one.
        self.beside = _as_frame(keep) if frames.is_tabular(keep) else None
        self.paths: list[str | None] | None = None
        self.kept_names: list[str] = []
        self._missing = Missing()
        self.estimated_rows: int | None = None  # For when `rows` is not known.
        if isinstance(data, Table):
            self.inputs = data._default_inputs() if inputs is None else inputs
            used = names_in(self.inputs)
            self.files = data = data._with_text(list(filter(engine.task.takes_text, used)))
            self.kept_names = self._kept(keep, data._others([] if _is_all(keep) else used))
            self.rows = data._rows(used)
            self.about_data: dict[str, object] = {"inputs": self.inputs}
        else:
            self._blocks = engine.open(self._model_data(data, keep))
            self.rows, self.estimated_rows = self._blocks.total, self._blocks.expected
            self.about_data = {"inputs": self.inputs} | self._blocks.about_data
        if self.beside is not None:
            self.kept_names = [str(name) for name in self.beside.columns]
            self.check_rows(self.rows)
            self.rows = len(self.beside) if self.kept_names else self.rows
        if limit is not None:
            self.beside = None if self.beside is None else self.beside.head(limit)
            self.rows = None if self.rows is None else min(self.rows, limit)
            self.estimated_rows = None
        if len({*self.kept_names}) < len(self.kept_names):
            raise ValueError(f"keep names a column twice: {self.kept_names}.")

    def check_rows(self, rows: int | None) -> None:
        if self.beside is not None and self.kept_names and rows not in (None, len(self.beside)):
            raise ValueError(f"keep has {len(self.beside)} rows, but data has {rows}.")

    @functools.cached_property
    def kept_table(self) -> pa.Table | None:
        """The kept columns, if they are in memory."""
        return as_arrow(self.beside) if self.beside is not None and self.kept_names else None

    @property
    def joins_kept(self) -> bool:
        """Whether `as_result` adds the kept columns, which are of the data's own library."""
        if self.frame is None or self.beside is None or not self.kept_names:
            return False
        return bool(self.beside.implementation == self.frame.implementation)

    def as_result(self, table: pa.Table) -> Any:
        """The result in memory: a frame of the data's library, or else an Arrow table."""
        if self.frame is None:
            return table
        import narwhals as nw

        backend, kept = self.frame.implementation, self.beside if self.joins_kept else None
        if not backend.is_pandas_like():
            result = nw.from_arrow(table, backend=backend)
            return (
                result if kept is None else nw.concat([kept, result], how="horizontal")
            ).to_native()
        pandas, frame = backend.to_native_namespace(), table.to_pandas()
        for name, column in zip(table.column_names, table.columns, strict=True):
            if column.null_count and pa.types.is_integer(column.type):  # NaN would round them.
                frame[name] = pandas.arrays.ArrowExtensionArray(column)
        if kept is not None:
            frame = pandas.concat([kept.to_native().reset_index(drop=True), frame], axis=1)
        return frame.set_axis(self.frame.to_native().index)

    def blocks(self, may_deal: bool = True) -> Iterator[Block]:
        """With `may_deal`, ranks divide files and row groups, and each reads only its own."""
        if self.files is not None:
            blocks = self._blocks_of_files(self.files, may_deal and self._limit is None)
        else:
            blocks = (block._replace(missing=self._missing) for block in self._blocks)
        for block in blocks:
            if self._limit is not None:
                left = self._limit - block.start
                kept = None if block.kept is None else block.kept.slice(0, left)
                block = block._replace(limit=left, kept=kept)
            yield block
            if block.rows == block.limit:
                return

    def _blocks_of_files(self, table: Table, may_deal: bool) -> Iterator[Block]:
        engine, strategy = self._engine, self._engine.strategy
        own = deal(table._group_rows(), strategy) if may_deal and self.rows else None
        owner = None if own is None else strategy.rank
        same_encoding = SameEncoding("the table's first rows")
        kept_names = self.kept_names if self.beside is None else []
        for piece in table._pieces(names_in(self.inputs), kept_names, groups=own):
            missing = Missing(piece.failures)
            selected = select(frames.wrap(piece.inputs), self.inputs, missing, self._gaps)
            source = engine.task.open(selected, engine.reading)
            assert not isinstance(source, StreamSource)
            same_encoding.check(source.encoding())
            kept = as_arrow(frames.wrap(piece.kept)) if kept_names else None
            yield Block(source, piece.first, owner=owner, missing=missing, kept=kept)

    def _kept(self, keep: Any, default: list[Any]) -> list[Any]:
        if self.beside is not None:
            return []
        return default if keep is None or _is_all(keep) else list(keep)

    def _model_data(self, data: Any, keep: Any) -> Any:
        """What the engine reads. It sets the frame to keep."""
        if isinstance(data, getattr(sys.modules.get("datasets"), "Dataset", ())):
            return self._of_dataset(data, keep)
        if (frame := frames.as_frame(data)) is not None:
            return self._of_frame(frame, keep)
        if self.inputs is not None:
            raise TypeError(
                f"inputs names columns of a table, but data is a {type(data).__name__}. "
                "Give a frame or ferry.read.table, or drop inputs."
            )
        if isinstance(data, Files):
            if data._classes is not None:
                raise ValueError("Read the files without labels=. Each row's path shows its class.")
            self.paths = [path and storable(path) for path in data.paths]
            if existing(self._kept(keep, ["path"]), ["path"]):
                self.beside = frames.wrap(pa.table({"path": pa.array(self.paths, pa.string())}))
            return data
        if self._kept(keep, []):
            raise TypeError(f"A {type(data).__name__} has no columns to name. Give keep a frame.")
        if frames.is_tabular(data):
            self.inputs = "data"
            return self._of_frame(frames.wrap(data).alias("data").to_frame(), keep)
        if type(data) is list and _is_text_with_gaps(data):
            self._missing[missing_text("data")] = np.array([not isinstance(t, str) for t in data])
            return [text if isinstance(text, str) else "" for text in data]
        return data

    def _of_frame(self, frame: "frames.Frame", keep: Any) -> Any:
        self.frame = frame
        self.inputs = list(frame.columns) if self.inputs is None else self.inputs
        used = existing(names_in(self.inputs), frame.columns)
        if self.beside is None:
            names = [name for name in frame.columns if name not in used or _is_all(keep)]
            self.beside = with_columns(frame, existing(self._kept(keep, names), frame.columns))
            if self._is_saved and (keep is None or _is_all(keep)):
                self.beside = with_named_index(self.beside, frame)
        else:
            check_same_order(self.beside, frame)
        return select(frame, self.inputs, self._missing, self._gaps)

    def _of_dataset(self, dataset: Any, keep: Any) -> Any:
        """Its Arrow table, unless it decodes or transforms the inputs. Those are read by row."""
        names = dataset.column_names
        used = dataset.format["columns"] if self.inputs is None else names_in(self.inputs)
        kept = self._kept(keep, [name for name in names if name not in used or _is_all(keep)])
        if existing(kept, names):
            self.beside = frames.wrap(dataset.with_format("arrow").select_columns(kept)[:])
        if self.inputs is None:
            return dataset
        if dataset.format["type"] != "custom":
            dataset = dataset.select_columns(existing(used, names))
            if (table := arrow_table_of(dataset.with_format(None))) is not None:
                return self._of_frame(frames.wrap(table), [])
        return _by_row(dataset, self.inputs)


def _is_all(keep: Any) -> bool:
    return isinstance(keep, str)


def _as_names(names: Any) -> Any:
    """A slice of pandas' `frame.columns` is a list of names."""
    is_index = isinstance(names, getattr(sys.modules.get("pandas"), "Index", ()))
    return names.tolist() if is_index else names


def _as_frame(table: Any) -> "frames.Frame":
    wrapped = frames.wrap(table)
    return wrapped if frames.is_frame(wrapped) else wrapped.to_frame()


def _is_text_with_gaps(values: list[Any]) -> bool:
    others = [value for value in values if not isinstance(value, str)]
    return 0 < len(others) < len(values) and all(map(is_missing, others))


def _by_row(dataset: Any, inputs: Inputs) -> Any:
    if isinstance(inputs, Mapping):
        return {key: _by_row(dataset, part) for key, part in inputs.items()}
    if isinstance(inputs, tuple):
        return tuple(_by_row(dataset, part) for part in inputs)
    if isinstance(inputs, list):
        raise TypeError(
            f"The dataset decodes or transforms its rows, so inputs={inputs!r} cannot be one "
            "frame. Give one name, or a tuple or dict of names."
        )
    return Rows(dataset, load=operator.itemgetter(inputs))
