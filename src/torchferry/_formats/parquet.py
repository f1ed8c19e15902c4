"""Parquet. A row group is decoded piece by piece, and only its wanted columns."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from torchferry._base.messages import option
from torchferry._formats.table_file import PIECE_ROWS, Run, TableFile

PIECE_BYTES = 2**24
_MOST_PIECES = 4  # Narrow rows come several pieces at once, as each run has a cost by column.
_READS_NULL_VECTORS = int(pa.__version__.partition(".")[0]) >= 26  # Of a fixed size.


class ParquetFile(TableFile):
    @functools.cached_property
    def fields(self) -> list[tuple[str, Any]]:
        return [(field.name, field.type) for field in self._footer[1]]

    def index(self) -> list[str]:
        stored = (self._footer[1].pandas_metadata or {}).get("index_columns", [])
        return [name for name in stored if isinstance(name, str)] + ["__index_level_0__"]

    @functools.cached_property
    def group_starts(self) -> list[int]:  # type: ignore[override]
        metadata = self._footer[0]
        sizes = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        return [0, *itertools.accumulate(sizes)][:-1]

    def runs(self, wanted: list[tuple[str, Any]], group: int) -> Iterator[Run]:
        about = self._footer[0].row_group(group)
        row_bytes = max(about.total_byte_size / max(about.num_rows, 1), self._row_bytes, 1)
        size = max(int(PIECE_BYTES / row_bytes), 1)
        size = min(size // PIECE_ROWS, _MOST_PIECES) * PIECE_ROWS or size
        left = about.num_rows
        with self._open(metadata=self._footer[0]) as file:
            for batch in file.iter_batches(size, [group], list(dict(wanted))):
                yield Run(len(batch), batch)
                left -= len(batch)
            if left:
                raise OSError(f"row group {group} ends early")

    @functools.cached_property
    def _row_bytes(self) -> float:
        """The size of the first rows' text and lists. In the file, a repeated value takes a bit."""
        names = [name for name, kind in self.fields if not pa.types.is_primitive(kind)]
        with self._open(metadata=self._footer[0]) as file:
            first = next(file.iter_batches(16, [0], names, use_threads=False), pa.table({}))
        columns = [c for c in first.columns if not pa.types.is_dictionary(c.type)]
        return float(sum(column.nbytes for column in columns) / max(len(first), 1))

    @functools.cached_property
    def _footer(self) -> tuple[pq.FileMetaData, pa.Schema]:
        with self._open() as file:
            self.count = file.metadata.num_rows
            return file.metadata, file.schema_arrow

    @contextmanager
    def _open(self, **options: Any) -> Iterator[pq.ParquetFile]:
        # Without a buffer of its own size, pyarrow reads each column of a group whole. In
        # nanoseconds, the far dates of Spark's timestamps would wrap around.
        options |= {"buffer_size": 2**18, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
        with self.open() as raw, pq.ParquetFile(raw, **options) as file:
            yield file


def write_parquet(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    if not _READS_NULL_VECTORS and schema.names[-1].endswith("error"):
        for number, field in enumerate(schema):
            if pa.types.is_fixed_size_list(field.type):
                schema = schema.set(number, field.with_type(pa.list_(field.type.value_type)))
    # On floats and vectors a dictionary, compression and statistics take time and save nothing.
    is_text = (pa.types.is_string, pa.types.is_large_string, pa.types.is_dictionary)
    texts = [field.name for field in schema if any(check(field.type) for check in is_text)]
    leaves = _leaves(schema)
    options = {
        "use_dictionary": texts,
        "compression": {path: "none" if is_vector else "snappy" for path, is_vector in leaves},
        "write_statistics": [path for path, is_vector in leaves if not is_vector],
    }
    with pq.ParquetWriter(path, schema, **options) as writer:
        for table in tables:  # Each is one row group.
            writer.write_table(table.cast(schema), row_group_size=len(table))


def _leaves(schema: pa.Schema) -> list[tuple[str, bool]]:
    """Return each of Parquet's columns, and whether it holds the floats of a list."""
    file = pa.BufferOutputStream()
    pq.write_metadata(schema, file)
    columns = pq.read_metadata(pa.BufferReader(file.getvalue())).schema
    return [(c.path, c.max_repetition_level > 0 and c.physical_type == "FLOAT") for c in columns]


@functools.lru_cache(maxsize=16)
def check_fits_parquet(schema: pa.Schema) -> None:
    for field in schema:
        try:
            _leaves(pa.schema([field]))
        except (pa.ArrowException, OSError) as error:
            raise TypeError(
                f"Parquet cannot hold the column {field.name!r}: {error}. "
                f"Leave it out of {option('keep')}, or write JSON Lines."
            ) from None
