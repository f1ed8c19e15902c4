"""`Windows`, the base of streams of rows: they come in runs of any size, and are batched afresh."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from torchferry._batch.encoding import Encoding
from torchferry._data.iterable import IterableSource
from torchferry._data.source import Chunk, IndexedSource, Reading


class Windows(IterableSource):
    """A stream whose chunks are windows: indexed sources over the next few rows."""

    def __init__(self, loader: Iterable[Any], reading: Reading, **traits: Any) -> None:
        super().__init__(loader, length=None, is_batched=False, is_fresh=True, **traits)
        self.reading = reading

    def windows(
        self, multiple: int | None, random: np.random.RandomState | None = None
    ) -> Iterator[IndexedSource]:
        """All rows, once. Each window but the last holds a multiple of `multiple` rows.

        With `random` the caller shuffles each window, so they should be large and in a drawn order.
        """
        raise NotImplementedError

    def encoding(self) -> Encoding:
        """Return the column names and categories that every window shares."""
        return {}

    def _all_chunks(self) -> Iterator[Chunk]:
        windows = self.windows(self.reading.batch_size)
        return (Chunk(window, slice(0, len(window))) for window in windows)
