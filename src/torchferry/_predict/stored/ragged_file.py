"""Storage for ragged rows, written in any order by many processes and sorted at the end."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from torchferry._batch.index import Index
from torchferry._batch.ragged import Ragged, row_shapes
from torchferry._convert.arrays import Array
from torchferry._predict.stored.npy import HEADER_BYTES, MAX_OPEN, NpyFile, RawFile, write_at
from torchferry.tree._paths import LeafError

_MAX_AXES = 4
_CHUNK_ROWS = 65536
_CHUNK_BYTES = 2**24

# Where each row is: in which writer's log, at which byte, and with which dtype and shape.
_ENTRY = np.dtype(
    [("log", "<i8"), ("at", "<i8"), ("dtype", "S7"), ("axes", "u1"), ("shape", "<i8", _MAX_AXES)]
)


class RaggedFile:
    """A ragged column being written: a log of values per writer, and one shared index."""

    def __init__(
        self, scratch: Path, name: str, writer: int, keep: bool = True, shared: bool = False
    ) -> None:
        self._scratch, self._name, self._writer = scratch, name, writer
        self._index = NpyFile(RawFile(scratch / f"{name}.index", keep, shared), _ENTRY)
        self._log = RawFile(self._log_path(writer), keep)
        self._end = 0
        self._kind: tuple[bytes, int] | None = None
        self.files = [self._index.file, self._log]

    def close(self) -> None:
        for file in self.files:
            file.close()

    def _log_path(self, writer: int) -> Path:
        return self._scratch / f"{self._name}.{writer:x}.log"

    def write(self, index: Index, rows: Ragged) -> None:
        shapes, values = row_shapes(rows), rows.values
        if shapes.shape[1] > _MAX_AXES:
            raise LeafError(ValueError, f"has rows of more than {_MAX_AXES} axes. Flatten some.")
        if values.size:
            kind = (values.dtype.str.encode(), shapes.shape[1])
            self._kind = self._kind or kind
            _check_alike({self._kind, kind})
        sizes = shapes.prod(1) * values.itemsize
        entries = np.zeros(len(rows), _ENTRY)
        entries["log"], entries["at"] = self._writer, self._end + np.cumsum(sizes) - sizes
        entries["dtype"], entries["axes"] = values.dtype.str, shapes.shape[1]
        entries["shape"] = 1
        entries["shape"][:, : shapes.shape[1]] = shapes
        with self._log.opened() as log:
            write_at(log, self._end, values)
        self._end += int(sizes.sum())
        self._index.write(index, entries)

    def has_rows(self, rows: int) -> bool:
        return self._index.has_rows(rows)

    def resume(self, done: list[tuple[int, int]]) -> None:
        """Hold new rows to the dtype and axes of those that are done."""
        for start, stop in done:
            for _, entries in self._entries(stop, start):
                if len(filled := entries[entries["shape"].prod(1) > 0]):
                    self._kind = filled[["dtype", "axes"]][0].item()
                    return

    def _entries(self, rows: int, first: int = 0) -> Iterator[tuple[int, Array]]:
        for start in range(first, rows, _CHUNK_ROWS):
            yield start, self._index.read(start, min(start + _CHUNK_ROWS, rows))

    def _infer_layout(self, rows: int) -> tuple[np.dtype[Any], int, tuple[int, ...] | None]:
        """The dtype, the number of axes, and the trailing axes if all rows share them.

        Rows without values count only if there are no others: `[]` has no dtype of its own.
        """
        kinds: list[set[tuple[bytes, int]]] = [set(), set()]
        trailing: dict[int, set[tuple[int, ...]]] = {}
        for _, entries in self._entries(rows):
            filled = entries["shape"].prod(1) > 0
            for found, part in zip(kinds, (entries[filled], entries[~filled]), strict=True):
                found.update(np.unique(part[["dtype", "axes"]]).tolist())
            for axes in np.unique(entries["axes"]).tolist():
                shapes = entries["shape"][entries["axes"] == axes, 1:axes]
                ends = (shapes.min(0).tolist(), shapes.max(0).tolist())
                trailing.setdefault(axes, set()).update(map(tuple, ends))
        _check_alike(kinds[0])
        dtype, axes = max(kinds[0] or kinds[1] or {(b"<f4", 1)})
        shapes_seen = trailing.get(axes, {()})
        return np.dtype(dtype.decode()), axes, shapes_seen.pop() if len(shapes_seen) == 1 else None

    def finalize(self, folder: Path, rows: int) -> None:
        """Write the values in order, with their offsets, and their shapes if those are needed."""
        dtype, axes, trailing = self._infer_layout(rows)
        with ExitStack() as stack:

            def create(part: str, dtype: npt.DTypeLike, shape: tuple[int, ...] = ()) -> NpyFile:
                file = RawFile(folder / f"{self._name}.{part}.npy")
                return NpyFile(stack.enter_context(closing(file)), dtype, shape)

            values, offsets = create("values", dtype, trailing or ()), create("offsets", np.int64)
            shapes = create("shapes", np.int64, (axes,)) if trailing is None else None
            logs: dict[int, io.FileIO] = {}
            open_logs = stack.enter_context(ExitStack())
            target = stack.enter_context(values.file.opened())
            offsets.write(slice(0, 1), np.zeros(1, np.int64))
            total, cursor = 0, HEADER_BYTES
            for start, entries in self._entries(rows):
                elements = entries["shape"].prod(1)
                # A row of other axes holds no values, and its length means nothing here.
                sizes = np.where(entries["axes"][:, None] == axes, entries["shape"][:, :axes], 0)
                for log, at, size in _contiguous_runs(entries, elements * dtype.itemsize):
                    if log not in logs:
                        if len(logs) == MAX_OPEN:
                            open_logs.close()
                            logs.clear()
                        logs[log] = open_logs.enter_context(io.FileIO(self._log_path(log)))
                    cursor = _copy(logs[log], at, size, target, cursor)
                ends = total + np.cumsum(elements if trailing is None else sizes[:, 0])
                offsets.write(slice(start + 1, start + 1 + len(entries)), ends)
                total = int(ends[-1])
                if shapes is not None:
                    shapes.write(slice(start, start + len(entries)), sizes)
            assert cursor - HEADER_BYTES == total * math.prod(trailing or ()) * dtype.itemsize
            values.finalize(total)
            offsets.finalize(rows + 1)
            if shapes is not None:
                shapes.finalize(rows)


def _check_alike(kinds: set[tuple[bytes, int]]) -> None:
    if len(kinds) > 1:
        found = (f"{axes} axes and {np.dtype(dtype.decode())}" for dtype, axes in sorted(kinds))
        raise LeafError(
            TypeError,
            f"has rows of different dtypes or axes: {', and '.join(found)}. Make them alike.",
        )


def _contiguous_runs(entries: Array, sizes: Array) -> Iterator[tuple[int, int, int]]:
    """The log, position and size of each run of rows that are adjacent in a log."""
    logs, places = entries["log"], entries["at"]
    follows = (logs[1:] == logs[:-1]) & (places[1:] == places[:-1] + sizes[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    totals = np.add.reduceat(sizes, firsts)
    return zip(logs[firsts].tolist(), places[firsts].tolist(), totals.tolist(), strict=True)


def _copy(source: io.FileIO, at: int, size: int, target: io.FileIO, cursor: int) -> int:
    while size:
        data = os.pread(source.fileno(), min(size, _CHUNK_BYTES), at)
        if not data:
            raise OSError(f"{source.name} is truncated. Start again without resume=True.")
        write_at(target, cursor, data)
        at, size, cursor = at + len(data), size - len(data), cursor + len(data)
    return cursor
