"""Parquet files. A row group is decoded piece by piece, and only once one of them is read."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from torchferry.read._cells import convert
from torchferry.read._table_file import PIECE_BYTES, PIECE_ROWS, Column, Run, TableFile


class ParquetFile(TableFile):
    def columns(self) -> list[str]:
        return list(self._footer[1].names)

    def type_of(self, name: str) -> Any:
        return self._footer[1].field(name).type

    def groups(self) -> int:
        return int(self._footer[0].num_row_groups)

    def rows(self) -> int:
        return int(self._footer[0].num_rows)

    def runs(self, names: list[str], group: int) -> Iterator[Run]:
        about = self._footer[0].row_group(group)
        size = about.num_rows * PIECE_BYTES // max(about.total_byte_size, 1)
        size = min(max(size, 1), PIECE_ROWS)
        batches = self._batches(names, group, size)
        held: list[tuple[int, Any]] = []  # The decoded batches that are not yet behind us.

        def read(start: int, stop: int, name: str, column: Column) -> Any:
            while not held or held[-1][0] + len(held[-1][1]) < stop:
                held.append(next(batches))
                held[:] = [(first, batch) for first, batch in held if first + len(batch) > start]
            values = pa.chunked_array([batch.column(name) for _, batch in held])
            values = values.slice(start - held[0][0], stop - start)
            return convert(values, column, lambda row: self._place(group, start + row))

        for start in range(0, about.num_rows, size):
            stop = min(start + size, about.num_rows)
            yield Run(stop - start, functools.partial(read, start, stop))

    def _batches(self, names: list[str], group: int, size: int) -> Iterator[tuple[int, Any]]:
        # Without a buffer of its own size, pyarrow reads each column of the group whole.
        options = {"metadata": self._footer[0], "buffer_size": 2**18, "pre_buffer": False}
        with self._naming_damage(), pq.ParquetFile(self.path, **options) as file:
            first = 0
            for batch in file.iter_batches(size, [group], names, use_threads=False):
                yield first, batch
                first += len(batch)
            raise OSError(f"row group {group} ends early")  # Nobody asks beyond its last row.

    def _place(self, group: int, row: int) -> str:
        above = sum(self._footer[0].row_group(n).num_rows for n in range(group))
        return f"{self.path}, row {above + row + 1}"

    @functools.cached_property
    def _footer(self) -> tuple[Any, Any]:
        with self._naming_damage(), pq.ParquetFile(self.path) as file:
            return file.metadata, file.schema_arrow

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowInvalid, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(f"{self.path} is damaged, or is not Parquet: {error}") from None
