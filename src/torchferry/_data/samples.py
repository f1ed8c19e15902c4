"""The sources over `Rows`: `RowsSource` for a sequence, and `RowsStream` for an iterable."""

import copy
import functools
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from torchferry._batch.collate import stack
from torchferry._batch.digest import (
    dataset_fingerprint,
    digest,
    field_digests,
    portable,
    sampled_rows,
)
from torchferry._batch.encoding import Encoding
from torchferry._batch.index import Index, count, positions
from torchferry._batch.placing import copied
from torchferry._batch.rows import Rows
from torchferry._convert.arrays import Array
from torchferry._convert.values import is_text
from torchferry._data.iterable import Windows
from torchferry._data.source import IndexedSource, Reading
from torchferry.tree import _spec

_WINDOW_ROWS = 4096
_WINDOW_BYTES = 2**26
_SHUFFLE_ROWS = 2**20
_SHUFFLE_BYTES = 2**29


class RowsSource(IndexedSource):
    """Loads rows on threads, from the moment that they are announced. `first` numbers row 0."""

    def __init__(self, rows: Rows, reading: Reading, first: int = 0) -> None:
        self.rows = rows
        self._reading = reading
        self._first = first
        self._length = rows._length
        if self._length is None and rows._load is None and rows._decode is None:
            self._length = len if is_text(rows._items) else None
        self.varies = self._length is not None
        self.reads_files = rows._decode is not None
        is_plain = type(rows._items) in (list, tuple) and not (rows._load or rows._length)
        self.is_deterministic = is_plain and not self.reads_files
        self._loads_early = not reading.is_training
        has_work = self.reads_files or (self._loads_early and rows._load is not None)
        self._workers = rows._workers if has_work else 0
        self._started: dict[int, tuple[Any, Future[Any]]] = {}

    @property
    def data(self) -> Rows:
        return self.rows

    def __len__(self) -> int:
        return len(self.rows)

    def announce(self, rows: Index) -> int:
        if not self._workers:
            return 0
        for row in positions(rows).tolist():
            if row not in self._started:
                item = self.rows._items[row]  # A Dataset is read on this thread alone.
                self._started[row] = item, self._pool.submit(self._load_ahead, item, row)
        return math.ceil(2 * self._workers / max(count(rows), 1))

    def take(self, rows: Index, pin: bool = False) -> Any:
        if not count(rows):
            return None
        self.announce(rows)
        numbers = positions(rows).tolist()
        started = {row: self._started.pop(row) for row in set(numbers) & self._started.keys()}
        loaded = []
        for row in numbers:
            item, future = started.get(row) or (self.rows._items[row], None)
            value = self._load_ahead(item, row) if future is None else future.result()
            if not self._loads_early:
                value = self.rows._run(self.rows._load, value, self._first + row, item)
            loaded.append(value)
        if self._reading.is_raw:
            return copied(loaded)
        try:
            return stack(loaded)
        except ValueError as error:
            if self.rows._stacking_fix is None:
                raise
            raise ValueError(f"The rows cannot be stacked. {self.rows._stacking_fix}") from error

    def peek(self, rows: Index) -> Any:
        if not self.reads_files:
            return self.take(rows)
        return [portable(self.rows._items[row], 0) for row in positions(rows).tolist()]

    def content(self, rows: Index) -> Any:
        if not self.reads_files:
            return None
        return [self.rows._content(self.rows._items[row]) for row in positions(rows).tolist()]

    def options(self) -> dict[str, object]:
        return self.rows._options()

    def _load_ahead(self, item: Any, row: int) -> Any:
        """Decode an item and, except in training, load it. This may run on a worker thread."""
        rows = self.rows
        row = self._first + row
        value = rows._run(rows._decode, item, row, item)
        return rows._run(rows._load, value, row, item) if self._loads_early else value

    @functools.cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._workers, "torchferry-load")

    def lengths(self, rows: Index) -> Array:
        if self._length is None:
            return super().lengths(rows)
        items = self.rows._items
        return np.array([self._length(items[row]) for row in positions(rows).tolist()], np.int64)

    def fingerprint(self) -> str:
        items = self.rows._items
        return dataset_fingerprint(list(items) if type(items) is tuple else items)

    def encoding(self, name: str = "data") -> Encoding:
        if self.rows._classes is None:
            return {}
        return {f"{name}.classes": [(None, list(self.rows._classes))]}

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(self) | {"_started": {}}
        state.pop("_pool", None)
        return state


class _Window(RowsSource):
    """Some items of a stream. They are in memory, so ranks can compare them whatever they are."""

    def fingerprint(self) -> str:
        items = self.rows._items
        return digest([field_digests(items[row]) for row in sampled_rows(len(items))])


class RowsStream(Windows):
    """Collects the items of an iterable into windows, of bounded memory."""

    loader: Rows

    def __init__(self, rows: Rows, reading: Reading) -> None:
        super().__init__(rows, reading, is_iterator=isinstance(rows._items, Iterator))

    def _epoch_owners(self) -> list[object]:
        return [self.loader._items]

    @property
    def data(self) -> Rows:
        return self.loader

    def windows(
        self, multiple: int | None, random: np.random.RandomState | None = None
    ) -> Iterator[IndexedSource]:
        # Batches of a given size need no more rows at a time, unless they are shuffled.
        most_rows = multiple or _WINDOW_ROWS
        most_bytes = _WINDOW_BYTES
        if random is not None:
            most_rows = _SHUFFLE_ROWS
            most_bytes = _SHUFFLE_BYTES
        items: list[Any] = []
        first = size = 0
        for item in self.loader._items:
            items.append(copied(item))  # The iterable may write its next item into the same memory.
            size += sum(getattr(leaf, "nbytes", 0) for leaf in _spec.split(item, is_text)[0])
            if (len(items) >= most_rows or size >= most_bytes) and not len(items) % (multiple or 1):
                yield self._window(items, first)
                first += len(items)
                items = []
                size = 0
        if items:
            yield self._window(items, first)

    def _window(self, items: list[Any], first: int) -> RowsSource:
        rows = copy.copy(self.loader)
        rows._items = items
        rows._is_indexed = True
        return _Window(rows, self.reading, first)

    def options(self) -> dict[str, object]:
        return self.loader._options()
