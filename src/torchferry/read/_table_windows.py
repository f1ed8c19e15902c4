"""The source over a table of files, for `predict`, `fit`, `evaluate` and `Batches`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from torchferry._batch.encoding import Encoding
from torchferry._data.columns import Columns
from torchferry._data.iterable import Windows
from torchferry._data.source import IndexedSource, Reading

_WINDOW_ROWS, _WINDOW_BYTES = 2**16, 2**26
_SHUFFLE_ROWS, _SHUFFLE_BYTES = 2**22, 2**28


class TableWindows(Windows):
    """Each window is one frame. `tables` gives the rows, in a drawn order if it is asked to."""

    def __init__(
        self,
        tables: Callable[[np.random.RandomState | None], Iterator[Any]],
        reading: Reading,
        rows: int | None,
        fingerprint: str,
    ) -> None:
        super().__init__((), reading, is_length_exact=False, resumes="replay", expected_rows=rows)
        self._tables, self._fingerprint = tables, fingerprint

    def windows(
        self, multiple: int | None, random: np.random.RandomState | None = None
    ) -> Iterator[IndexedSource]:
        most_rows, most_bytes = _WINDOW_ROWS, _WINDOW_BYTES
        if random is not None:
            most_rows, most_bytes = _SHUFFLE_ROWS, _SHUFFLE_BYTES
        held: list[Any] = []
        rows = size = 0
        for table in self._tables(random):
            held.append(table)
            rows, size = rows + len(table), size + table.nbytes
            whole = rows - rows % (multiple or 1)
            if whole and (rows >= most_rows or size >= most_bytes):
                joined = pa.concat_tables(held)
                held, rows, size = [joined[whole:]] if whole < rows else [], rows - whole, 0
                yield self._window(joined[:whole])
        if held:
            yield self._window(pa.concat_tables(held))

    def _window(self, table: Any) -> Columns:
        return Columns(table.combine_chunks(), self.reading)

    def encoding(self) -> Encoding:
        return self._window(next(self._tables(None))[:1]).encoding()

    def fingerprint(self) -> str:
        return self._fingerprint
