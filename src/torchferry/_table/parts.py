"""Parts of a result table, which come in any order, and their merge into input order."""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchferry._predict.stored.journal import read_journal
from torchferry._predict.stored.npy import RawFile, write_at

ROW = "\0row"  # The column of each row's place in the result, under a name that no other has.
_HEADER = struct.Struct("<3q")  # The bytes, the rows and the first place of a part.


class Part(NamedTuple):
    """Some rows with their places, of which `first` is the lowest."""

    first: int
    schema: pa.Schema
    read: Callable[[], pa.Table]

    @classmethod
    def of(cls, table: pa.Table) -> "Part":
        return cls(_first(table), table.schema, lambda: table)


def _first(table: pa.Table) -> int:
    return int(table[ROW].to_numpy().min(initial=2**62))


class PartLog:
    """One writer's file: parts one after another, each a header and an Arrow stream."""

    def __init__(self, path: Path) -> None:
        self._path, self.file, self._end = path, RawFile(path), 0

    def append(self, table: pa.Table) -> Part:
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_stream(buffer, table.schema) as stream:
            stream.write_table(table)
        data, first, at = np.frombuffer(buffer.getvalue(), np.uint8), _first(table), self._end
        with self.file.opened() as file:
            write_at(file, at, _HEADER.pack(len(data), len(table), first))
            write_at(file, at + _HEADER.size, data)
        self._end += _HEADER.size + len(data)
        read = functools.partial(_read, self._path, at + _HEADER.size, len(data))
        return Part(first, table.schema, read)


def stored_parts(scratch: Path) -> Iterator[Part]:
    """The parts that each writer's journal vouches for. Whatever follows them may be torn."""
    schemas: dict[pa.Schema, pa.Schema] = {}  # A long job has many parts, and few schemas.
    for journal in sorted(scratch.glob("*.journal")):
        left = sum(stop - start for start, stop in read_journal(journal)[0])
        path, at = journal.with_suffix(".parts"), 0
        with pa.OSFile(str(path)) as file:
            while left > 0:
                header = file.read_at(_HEADER.size, at)
                size, rows, first = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
                at += _HEADER.size
                if not rows or at + size > file.size():
                    raise OSError(f"{path} has been cut short. Pass resume=False to start again.")
                file.seek(at)
                schema = pa.ipc.open_stream(file).schema
                schema = schemas.setdefault(schema, schema)
                yield Part(first, schema, functools.partial(_read, path, at, size))
                at, left = at + size, left - rows


def _read(path: Path, at: int, size: int) -> pa.Table:
    with pa.OSFile(str(path)) as file:
        file.seek(at)
        return pa.ipc.open_stream(file.read_buffer(size)).read_all()


def joined(tables: list[pa.Table]) -> pa.Table:
    """One table in memory of its own. A slice would be pickled with all that it was cut from."""
    schema = unified(table.schema for table in tables)
    return pa.concat_tables([conformed(table, schema) for table in tables]).combine_chunks()


def unified(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """One schema for all: integers widen to floats, and missing fields become null."""
    try:
        return pa.unify_schemas(
            [schema for schema, _ in itertools.groupby(schemas)], promote_options="permissive"
        )
    except pa.ArrowException as error:
        raise TypeError(
            f"The output has different types in different rows: {error}. Make them alike."
        ) from None


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema == schema:
        return table
    widened = pa.concat_tables([schema.empty_table(), table], promote_options="permissive")
    return widened.cast(schema)


def in_order(parts: list[Part], schema: pa.Schema) -> Iterator[pa.Table]:
    """The rows by their places, holding only the parts that overlap."""
    parts = sorted(parts, key=lambda part: part.first)
    waiting, given = schema.empty_table(), 0
    for number, part in enumerate(parts, 1):
        waiting = pa.concat_tables([waiting, conformed(part.read(), schema)])
        places = waiting[ROW].to_numpy()
        if (np.diff(places) < 0).any():
            waiting, places = waiting.take(np.argsort(places)), np.sort(places)
        ready = len(places) if number == len(parts) else places.searchsorted(parts[number].first)
        if ready and places[ready - 1] != given + ready - 1:
            raise RuntimeError(
                "Rows are missing from the result. With several machines, out must be on a folder "
                "that they all share."
            )
        yield waiting.slice(0, ready).drop_columns(ROW)
        waiting, given = waiting.slice(ready), given + ready
