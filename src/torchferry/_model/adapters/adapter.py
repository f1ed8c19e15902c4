"""`Adapter`, the `Caller` of another library's model, and the calibrator that counts its tokens."""

import copy
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._batch.index import Index, count, part
from torchferry._batch.placing import Place, Send
from torchferry._batch.rows import split_labels
from torchferry._batch.samples import Rows
from torchferry._convert.arrays import Array
from torchferry._convert.devices import CPU
from torchferry._convert.values import is_missing
from torchferry._data.blocks import Block
from torchferry._data.dataset import DatasetSource
from torchferry._data.open import open_source
from torchferry._data.plan import Batching
from torchferry._data.samples import RowsSource
from torchferry._data.source import BatchRef, IndexedSource, Reading, StreamSource
from torchferry._data.windows import Windows
from torchferry._model.adapters import rows as raw
from torchferry._model.adapters.libraries import ForeignModel
from torchferry._model.calibration import Calibrator
from torchferry._model.caller import Caller, spread
from torchferry._model.sizing import Sizer

_CPU_FRACTION = 0.9  # A CPU pays in full for padding, and little for a small batch.
_COUNTED_AT_ONCE = 1024
_CHARACTERS_PER_TOKEN = 16  # At most, in all but odd text. It bounds the work for a long document.

# A tokenizer keeps its last call's truncation, so another thread must not count with the model's.
_counters: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _Raw:
    """A batch's rows. It is no container, so they are neither converted nor moved."""

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows


class Adapter(Caller):
    """Hands raw rows to the model's own method. Any other batch follows the calling rule."""

    def __init__(
        self,
        model: Any,
        foreign: ForeignModel,
        has_label: bool,
        device: torch.device | None,
        autocast: torch.dtype | None,
    ) -> None:
        def call(module: Any, inputs: Any) -> Any:
            return foreign(inputs.rows) if type(inputs) is _Raw else spread(model, inputs)

        super().__init__(foreign.module, None, device, autocast)
        self._call, self.foreign, self._has_label = call, foreign, has_label
        self._reads_files = False
        if device is not None:
            foreign.use_device(device)

    def open(self, data: Any, reading: Reading) -> IndexedSource | StreamSource:
        """The source over `data`, whose rows it leaves as they are."""
        if type(data) is tuple and data:
            inputs = 1 if self._has_label else len(data)
            data = (*map(self._column, data[:inputs]), *data[inputs:])
        elif type(data) is dict:
            data = {k: v if k == "labels" else self._column(v) for k, v in data.items()}
        else:
            data = self._column(data)
        source = open_source(data, reading)
        if type(source) is DatasetSource and not self.foreign.takes_tensors:
            return RowsSource(Rows(data), reading)  # Images and waveforms cannot be collated.
        if not isinstance(source, StreamSource) or isinstance(source, Windows):
            return source
        is_fields = self._has_label or source.traits.is_collated
        return source if is_fields else raw.ListsOfRows(source, self.foreign.takes_pairs)

    def _column(self, data: Any) -> Any:
        files = getattr(data, "dataset", data) if hasattr(data, "batch_size") else data
        if isinstance(files, Rows) and hasattr(files, "_ferry_paths"):
            self._reads_files = True
            found = getattr(files, "sample_rate", None) or getattr(files, "_rate", None)
            wanted = self.foreign.sample_rate
            if found and wanted and found != wanted:
                raise ValueError(
                    f"The sound is read at {found} Hz, but the model takes {wanted} Hz. "
                    f"Pass sample_rate={wanted} to read.audio."
                )
        return raw.as_column(data)

    def placing(self, place: Place) -> Place:
        """`place`, which passes raw rows by."""

        def placed(batch: Any, send: Send) -> Any:
            inputs, labels = self._split(batch)
            if (rows := self._rows(inputs)) is None:
                inputs = raw.stacked(inputs)
            else:
                self._check(rows)
                inputs = _Raw(rows)
            return place((inputs, *labels) if labels else inputs, send)

        return placed

    def raw_rows(self, batch: Any) -> list[Any] | None:
        """The rows of a batch's inputs, unless they follow the calling rule."""
        return self._rows(self._split(batch)[0])

    def _split(self, batch: Any) -> tuple[Any, tuple[Any, ...]]:
        if self._has_label:
            batch = raw.unzipped(batch) if type(batch) is list else split_labels(batch)
            if isinstance(batch, tuple) and len(batch) > 1:
                return batch[0], batch[1:]
        return batch, ()

    def _rows(self, inputs: Any) -> list[Any] | None:
        if self.foreign.takes_tensors and not self._reads_files and raw.holds_tensors(inputs):
            return None
        return raw.rows_of(inputs)

    def _check(self, rows: list[Any]) -> None:
        for row in rows:
            # A dict may leave out what is optional.
            needed = raw.fields_of(row) if self.foreign.takes_pairs or type(row) is tuple else [row]
            if any(map(is_missing, needed)):
                raise ValueError(
                    'A row has a missing value. Fill missing text with "", or drop those rows.'
                )
            is_pixels = self._reads_files and isinstance(row, Tensor) and row.ndim == 3
            if is_pixels and row.is_floating_point():
                raise TypeError(
                    "The images have been transformed to floats, but this model does its own "
                    "preprocessing, and would scale them again. Drop transform=."
                )


class AdapterCalibrator(Calibrator):
    """Sorts and sizes text by its tokens, which characters predict poorly."""

    model: Adapter
    _is_text: bool | None = None  # The first block tells, so that one that is done is not read.

    def batching(self, block: Block) -> Batching:
        source, foreign = block.source, self.model.foreign
        if self._batch_size or block.batch_size or source.is_prepared:
            return super().batching(block)
        if len(source) > 2 and _is_at_hand(source) and callable(foreign.tokenizer):
            if self._is_text is None:
                rows = self.model.raw_rows(source.take(slice(0, 2))) or []
                self._is_text = any(isinstance(row, str) or _text_of(row) for row in rows)
            if self._is_text:
                source = _InTokens(source, self.model)
        if foreign.batch_size is None:
            batching = super().batching(block._replace(source=source))
            is_exact = type(source) is _InTokens and self.model.device == CPU
            if is_exact and batching.shortest_fraction:
                return batching._replace(shortest_fraction=_CPU_FRACTION)
            return batching
        is_sorted = source.varies and foreign.batch_size > 1
        return Batching(Sizer(foreign.batch_size), source.lengths if is_sorted else None)

    def working_batch(self, source: IndexedSource, rows: list[int], most: int) -> Any:
        inputs = super().working_batch(source, rows, most)
        return inputs.rows if type(inputs) is _Raw else inputs

    def example_task(self, block: Block | None) -> BatchRef:
        if block is not None and not len(block.source):
            empty = block.source.take(slice(0, 0))
            if empty is not None and self.model.raw_rows(empty) is not None:
                return BatchRef(block.source, slice(0, 0))
        return super().example_task(block)


def _is_at_hand(source: IndexedSource) -> bool:
    """Whether its rows can be read once more for next to nothing, and without fail."""
    rows = source.rows if isinstance(source, RowsSource) else None
    if rows is None:
        return source.is_deterministic
    return type(rows._items) in (list, tuple) and not (rows._load or rows._decode or rows._length)


def _text_of(row: Any) -> str:
    if isinstance(row, Mapping | tuple | list):
        values = row.values() if isinstance(row, Mapping) else row
        return " ".join(value for value in values if isinstance(value, str))
    return row if isinstance(row, str) else ""


class _InTokens(IndexedSource):
    """A source of text, whose lengths are tokens."""

    varies = True

    def __init__(self, source: IndexedSource, model: Adapter) -> None:
        self._source, self._model = source, model

    def __len__(self) -> int:
        return len(self._source)

    def take(self, rows: Index, pin: bool = False) -> Any:
        return self._source.take(rows, pin)

    def lengths(self, rows: Index) -> Array:
        starts = range(0, count(rows), _COUNTED_AT_ONCE)
        return np.concatenate([self._count(part(rows, at, at + _COUNTED_AT_ONCE)) for at in starts])

    def _count(self, rows: Index) -> Array:
        foreign = self._model.foreign
        most = min(foreign.most_tokens or 2**20, 2**20)
        found = self._model.raw_rows(self.take(rows)) or []
        texts = [_text_of(row)[: most * _CHARACTERS_PER_TOKEN] for row in found]
        try:
            if foreign.tokenizer not in _counters:
                _counters[foreign.tokenizer] = copy.deepcopy(foreign.tokenizer)
            tokens = _counters[foreign.tokenizer](texts, verbose=False)["input_ids"]
        except Exception:  # If a row is at fault, the batch that holds it will show that.
            tokens = [text[::4] for text in texts]
        return np.array([min(len(row), most) for row in tokens], np.int64)
