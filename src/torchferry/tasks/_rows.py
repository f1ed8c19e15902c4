"""Data and batches of any form as the list of rows that another library's method takes."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from torchferry import read
from torchferry._base.messages import option
from torchferry._base.options import require
from torchferry._batch.collate import stack
from torchferry._batch.placing import copied
from torchferry._batch.rows import Rows, is_column, is_leaf, rows_in
from torchferry._convert import arrays, frames
from torchferry._convert.values import is_missing, is_text, is_values
from torchferry._data.dataset import DatasetSource
from torchferry._data.iterable import IterableSource, Windows
from torchferry._data.open import open_source
from torchferry._data.samples import RowsSource
from torchferry._data.source import Chunk, IndexedSource, Reading, Shard, StreamSource
from torchferry.read._files import Audio, Files
from torchferry.tree import _spec
from torchferry.tree._walk import apply

_FILE = (str, os.PathLike, bytes, Mapping)  # A path, content, or Hugging Face's pair of both.


def open_rows(
    data: Any, reading: Reading, takes_pairs: bool = False, takes_tensors: bool = False
) -> IndexedSource | StreamSource:
    """The source over `data`, whose rows it leaves as they are."""
    if type(data) is tuple and data:
        inputs = 1 if reading.has_label else len(data)
        data = (*map(_as_column, data[:inputs]), *data[inputs:])
    elif type(data) is dict:
        data = {key: part if key == "labels" else _as_column(part) for key, part in data.items()}
    else:
        data = _as_column(data)
    source = open_source(data, reading)
    if type(source) is DatasetSource and not takes_tensors:
        return RowsSource(Rows(data), reading)  # Images and waveforms cannot be collated.
    if not isinstance(source, StreamSource) or isinstance(source, Windows):
        return source
    is_fields = reading.has_label or source.traits.is_collated
    return source if is_fields else _ListsOfRows(source, takes_pairs)


def check_files(data: Any, sample_rate: int | None) -> bool:
    """Return whether `data` reads files. Sound at another rate than the model's is refused."""
    parts = (part.dataset if isinstance(part, DataLoader) else part for part in fields_of(data))
    readers = [part for part in parts if isinstance(part, Files)]
    for reader in readers:
        if isinstance(reader, Audio) and sample_rate not in (None, reader.sample_rate):
            raise ValueError(
                f"The sound is read at {reader.sample_rate} Hz, but the model takes "
                f"{sample_rate} Hz. Read it with {option('sample_rate', sample_rate)}."
            )
    return bool(readers)


def check_row(row: Any, takes_pairs: bool, is_from_file: bool) -> None:
    """Refuse a row that the model would misread."""
    # A dict may leave out what is optional.
    needed = fields_of(row) if takes_pairs or type(row) is tuple else [row]
    if any(map(is_missing, needed)):
        raise ValueError(
            'A row has a missing value. Fill missing text with "", or drop those rows.'
        )
    if is_from_file and isinstance(row, Tensor) and row.ndim == 3 and row.is_floating_point():
        raise TypeError(
            "The images have been transformed to floats, but this model does its own "
            "preprocessing, and would scale them again. Drop transform=."
        )


def parts_of(row: Any) -> list[Any]:
    """Return the values of a row that is a pair, a list or a mapping, or else the row alone."""
    return row if isinstance(row, list) else fields_of(row)


def text_of(row: Any) -> str:
    """Return all the text of a row."""
    return " ".join(part for part in parts_of(row) if isinstance(part, str))


def texts_of(row: Any, *numbers: int) -> tuple[str, ...]:
    """Return the texts of a row, if it has one of these numbers of them."""
    texts = parts_of(row)
    if isinstance(row, Mapping) and "text" in row and 1 in numbers:  # Its neighbour may be an id.
        texts = [row["text"], row.get("text_pair")] if len(row) == 2 else texts
    if not is_text(texts) or len(texts) not in numbers:
        wanted = " or ".join("a text" if number == 1 else "a pair of texts" for number in numbers)
        raise TypeError(f"The model takes {wanted}, but a row is {row!r:.200}.")
    return tuple(texts)


def as_image(value: Any) -> Any:
    """Pixels as `read.images` gives them become the PIL image that every processor takes."""
    if isinstance(value, Tensor) and value.dtype is torch.uint8 and value.shape[:-2] == (3,):
        return require("PIL.Image", "images").fromarray(arrays.as_array(value.permute(1, 2, 0)))
    return value


def image_of(row: Any) -> Any:
    """Return a row as a PIL image. No pipeline gets a path, which it might take for a URL."""
    return as_image(read.images([row])[0] if isinstance(row, _FILE) else row)


def sound_of(row: Any, rate: Any) -> arrays.Array:
    """Return a row as samples at this rate."""
    sound = np.asarray(read.audio([row], sample_rate=rate)[0] if isinstance(row, _FILE) else row)
    if sound.ndim != 1 or sound.dtype.kind != "f":
        raise TypeError(f"A sound must be a file, or one channel of floats, not {row!r:.200}.")
    return sound.astype(np.float32, copy=False)


def _as_column(data: Any) -> Any:
    """A list of pairs, dicts or waveforms can only be rows here, and categories are not codes."""
    if frames.is_tabular(data) and not frames.is_frame(series := frames.wrap(data)):
        return Rows(data) if frames.kind_of(series) in ("category", "list") else data
    return Rows(data) if _is_rows(data) else data


def fields_of(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    return list(batch) if isinstance(batch, tuple) else [batch]


def holds_tensors(batch: Any) -> bool:
    """Whether this is for a module's `forward`: it has arrays of numbers, and no column of text."""
    return not any(type(field) is list and is_text(field) for field in fields_of(batch)) and any(
        isinstance(leaf, Tensor) or (isinstance(leaf, np.ndarray) and arrays.is_numeric(leaf.dtype))
        for leaf in _spec.split(batch, is_values)[0]
    )


def stacked(batch: Any) -> Any:
    """The batch as it would have been, had its `Rows` not been read as lists."""
    return apply(lambda part: stack(part) if _is_rows(part) else part, batch, is_leaf)


def _is_rows(part: Any) -> bool:
    """Whether this is a list of pairs, dicts or arrays, which elsewhere could be fields."""
    return type(part) is list and not is_column(part)


def unzipped(rows: list[Any]) -> Any:
    """Rows of `(input, label, ...)`, or of mappings with "labels", as a batch of those fields."""
    if all(isinstance(row, Mapping) and "labels" in row for row in rows):
        rows = [({k: v for k, v in row.items() if k != "labels"}, row["labels"]) for row in rows]
    if not rows or not all(isinstance(row, tuple | list) and len(row) > 1 for row in rows):
        return Rows(rows)  # Which has no labels, and is refused.
    return [row[0] for row in rows], *stack([(None, *row[1:]) for row in rows])[1:]


def rows_of(batch: Any) -> list[Any] | None:
    """Several columns give a tuple or a dict a row. `None` if a field is shared by all rows."""
    if frames.is_tabular(batch):
        table = frames.wrap(batch)
        if not frames.is_frame(table):
            return list(frames.values_of(table))
        batch = {series.name: list(frames.values_of(series)) for series in table.iter_columns()}
    if isinstance(batch, Mapping | tuple):
        columns = [list(part) if is_text(part) else rows_of(part) for part in fields_of(batch)]
        if any(column is None for column in columns):
            return None
        rows: Any = zip(*columns, strict=True)
        if isinstance(batch, Mapping):
            rows = (dict(zip(batch, row, strict=True)) for row in rows)
    elif rows_in(batch) is None:
        return None
    else:
        is_objects = isinstance(batch, np.ndarray) and not arrays.is_numeric(batch.dtype)
        rows = batch.tolist() if is_objects else batch
    return [_alone(row) for row in rows]


def _alone(row: Any) -> Any:
    """The row of a table with one column is its value."""
    return fields_of(row)[0] if isinstance(row, Mapping | tuple) and len(row) == 1 else row


class _ListsOfRows(IterableSource):
    """A stream in which a batch that is a list of pairs or dicts is rows, and not fields."""

    def __init__(self, stream: StreamSource, takes_pairs: bool) -> None:
        super().__init__((), **vars(stream.traits))
        self._stream, self._takes_pairs = stream, takes_pairs

    def chunks(self, shard: Shard, epoch: int | None = None, skip: int = 0) -> Iterator[Chunk]:
        for chunk in self._stream.chunks(shard, epoch, skip):
            batch = chunk.read()
            if not _is_rows(batch) or (type(batch[0]) is list and not self._takes_pairs):
                yield chunk._replace(data=batch, rows=None)
            elif self.traits.is_batched:
                yield chunk._replace(data=(batch,), rows=None)
            else:
                rows = RowsSource(Rows(copied(batch)), Reading(is_raw=True))
                yield Chunk(rows, slice(0, len(batch)))
