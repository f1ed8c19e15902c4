"""The only place that inspects the type of the data of a `predict_table`."""

import operator
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from torchferry._batch.digest import digest
from torchferry._batch.samples import Rows
from torchferry._convert import frames
from torchferry._convert.values import is_missing
from torchferry._data.hugging_face import arrow_table_of
from torchferry._table.columns import Inputs, existing, missing_text, names_in
from torchferry._table.data import FrameData, OtherData, TableData
from torchferry._table.failures import storable
from torchferry._table.lazy import LazyData
from torchferry.read._files import Files
from torchferry.read._table import Table


def open_table(data: Any, inputs: Inputs, keep: Any, is_prepared: bool, ranks: int) -> TableData:
    inputs, keep = _as_names(inputs), _as_names(keep)
    if isinstance(keep, str):
        raise TypeError(f"keep must be a list of column names or a frame. Write keep=[{keep!r}].")
    if isinstance(data, Table):
        return LazyData(data, inputs, keep, is_prepared, ranks)
    if isinstance(data, getattr(sys.modules.get("datasets"), "Dataset", ())):
        return _of_dataset(data, inputs, keep, is_prepared)
    if frames.is_tabular(data) and frames.is_frame(frames.wrap(data)):
        return FrameData(data, inputs, keep, is_prepared)
    if inputs is not None:
        raise TypeError(
            f"inputs names columns of a table, but data is a {type(data).__name__}. "
            "Give a frame or ferry.read.table, or drop inputs."
        )
    if isinstance(data, Files):
        return _of_files(data, keep)
    if not frames.is_tabular(keep):
        if keep is not None and len(keep):
            raise TypeError(f"A {type(data).__name__} has no columns to name. Give keep a frame.")
        keep = None
    if frames.is_tabular(data):
        frame = frames.wrap(data).alias("data").to_frame().to_native()
        return FrameData(frame, "data", keep, is_prepared)
    if type(data) is list and _is_text_with_gaps(data):
        gaps = np.array([not isinstance(text, str) for text in data])
        texts = [text if isinstance(text, str) else "" for text in data]
        return OtherData(texts, keep, missing={missing_text("data"): gaps})
    return OtherData(data, keep)


def _as_names(names: Any) -> Any:
    """A slice of pandas' `frame.columns` is a list of names."""
    is_index = isinstance(names, getattr(sys.modules.get("pandas"), "Index", ()))
    return names.tolist() if is_index else names


def _is_text_with_gaps(values: list[Any]) -> bool:
    others = [value for value in values if not isinstance(value, str)]
    return 0 < len(others) < len(values) and all(map(is_missing, others))


def _of_files(files: Files, keep: Any) -> TableData:
    if files._classes is not None:
        raise ValueError("Read the files without labels=. Each row's path shows its class.")
    paths = [path and storable(path) for path in files.paths]
    if not frames.is_tabular(keep):
        names = existing(["path"] if keep is None else keep, ["path"])
        keep = pa.table({"path": pa.array(paths, pa.string())}).select(names)
    return OtherData(files, keep, about=digest(paths))


def _of_dataset(dataset: Any, inputs: Inputs, keep: Any, is_prepared: bool) -> TableData:
    """Its Arrow table, unless it decodes or transforms the inputs. Then they are read by row."""
    names, is_transformed = dataset.column_names, dataset.format["type"] == "custom"
    used = dataset.format["columns"] if inputs is None else names_in(inputs)
    stored = dataset.with_format("arrow")
    if not frames.is_tabular(keep):
        kept = [name for name in names if name not in used] if keep is None else keep
        keep = stored.select_columns(kept)[:] if existing(kept, names) else None
    if inputs is None:
        return OtherData(dataset, keep)
    if not is_transformed:
        dataset = dataset.select_columns(existing(used, names))
        if (table := arrow_table_of(dataset.with_format(None))) is not None:
            return FrameData(table, inputs, keep, is_prepared)
    return OtherData(_by_row(dataset, inputs), keep, about=repr(inputs))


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
