"""`KeptColumns`: what goes beside the outputs, from when it is read until the table is written."""

import bisect
from collections.abc import Iterator

import pyarrow as pa
import xxhash

from torchferry._data.blocks import Block
from torchferry._store import log
from torchferry._store.earlier import Saving
from torchferry._store.log import Part
from torchferry._strategy import Strategy
from torchferry._table.inputs import TableInput
from torchferry._table.outputs import deserialized, serialized

_HASHED_BYTES = 2**24


class KeptColumns:
    """A frame in memory stays where it is. The columns of files wait in a log."""

    def __init__(self, table: TableInput, saving: Saving | None, strategy: Strategy) -> None:
        self._strategy = strategy
        self._path = saving and saving.space.scratch / f"kept-{strategy.rank}"
        # The frame of a result in memory joins them by itself, with all their types.
        self._table = None if saving is None and table.joins_kept else table.kept_table
        self.schema = pa.schema([]) if self._table is None else self._table.schema
        self._parts: list[Part] = []
        self._is_of_files = table.files is not None
        self.starts: list[int] = []  # The first row of each piece of the input's files.

    def add(self, block: Block) -> None:
        if self._is_of_files and block.rows and self._strategy.rank == (block.owner or 0):
            self.starts.append(block.start)
        if block.kept is None:
            return
        self.schema = block.kept.schema.remove_metadata()
        if len(block.kept) and self._strategy.rank == (block.owner or 0):
            data = serialized(block.kept)
            digest = xxhash.xxh3_128_hexdigest(data)
            about = {"first": block.start, "rows": len(block.kept), "digest": digest}
            self._parts.append(log.append(self._path, about, [data]))

    def gather(self) -> None:
        """Learn of the other ranks' blocks."""
        everyone = self._strategy.all_gather_object((self.starts, self._parts))
        self.starts = sorted(start for starts, _ in everyone for start in starts)
        self._parts = sorted((part for _, own in everyone for part in own), key=_first_row)

    def bytes_a_row(self) -> float:
        if self._table is not None:
            return float(self._table.nbytes / max(len(self._table), 1))
        rows = sum(part.about["rows"] for part in self._parts)
        return float(sum(part.about["sizes"][0] for part in self._parts) / max(rows, 1))

    def rows(self, start: int, stop: int) -> list[pa.ChunkedArray]:
        """The columns of these rows."""
        if self._table is not None:
            return list(self._table.slice(start, stop - start).columns)
        pieces = [
            deserialized(part.section(0))[max(start - first, 0) : stop - first]
            for first, part in self._overlapping(start, stop)
        ]
        return list(pa.concat_tables(pieces).columns) if pieces else []

    def digest(self, start: int, stop: int) -> str:
        """Equal if these rows are as they were. It may differ although they are."""
        if self._table is None:
            return "".join(part.about["digest"] for _, part in self._overlapping(start, stop))
        digest = xxhash.xxh3_128()
        rows = max(int(_HASHED_BYTES / max(self.bytes_a_row(), 1)), 1)
        for batch in self._table.slice(start, stop - start).to_batches(rows):
            digest.update(serialized(pa.Table.from_batches([batch])))
        return digest.hexdigest()

    def _overlapping(self, start: int, stop: int) -> Iterator[tuple[int, Part]]:
        low = bisect.bisect_right(self._parts, start, key=_first_row) - 1
        high = bisect.bisect_left(self._parts, stop, key=_first_row)
        return ((_first_row(part), part) for part in self._parts[max(low, 0) : high])


def _first_row(part: Part) -> int:
    return int(part.about["first"])
