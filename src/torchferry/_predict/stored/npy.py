"""A `.npy` file whose rows are written in any order, and whose length is set at the end."""

import io
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt

from torchferry._base.files import fsync
from torchferry._batch.index import Index
from torchferry._convert.arrays import Array

HEADER_BYTES = 4096


def open_raw(path: Path) -> io.FileIO:
    return io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+")


def write_at(file: io.FileIO, offset: int, data: bytes | Array) -> None:
    """Write with `pwrite`: a full disk then raises OSError, where a memory map gets SIGBUS."""
    if isinstance(data, np.ndarray):
        left = np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
    else:
        left = memoryview(data)
    while left:
        written = os.pwrite(file.fileno(), left, offset)
        left, offset = left[written:], offset + written


def runs(positions: Array) -> Iterator[tuple[int, int]]:
    """The start and stop, within `positions`, of each run of consecutive integers."""
    cuts = [0, *(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)]
    return itertools.pairwise(cuts) if len(positions) else iter(())


class NpyFile:
    """An open `.npy` file that takes rows at any position, and gets its header last."""

    def __init__(self, path: Path, dtype: npt.DTypeLike, shape: tuple[int, ...] = ()) -> None:
        self.dtype, self.shape = np.dtype(dtype), shape
        self._row_bytes = self.dtype.itemsize * math.prod(shape)
        self.file = open_raw(path)

    def write(self, index: Index, rows: Array) -> None:
        rows = rows.astype(self.dtype, copy=False)
        if isinstance(index, slice):
            write_at(self.file, HEADER_BYTES + index.start * self._row_bytes, rows)
            return
        for start, stop in runs(index):
            write_at(
                self.file, HEADER_BYTES + int(index[start]) * self._row_bytes, rows[start:stop]
            )

    def read(self, start: int, stop: int) -> Array:
        size = (stop - start) * self._row_bytes
        data = os.pread(self.file.fileno(), size, HEADER_BYTES + start * self._row_bytes)
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape)

    def has_rows(self, rows: int) -> bool:
        size = rows * self._row_bytes
        return not size or os.fstat(self.file.fileno()).st_size >= HEADER_BYTES + size

    def finalize(self, rows: int) -> None:
        """Write the header. Until then NumPy rejects the file, so no one reads a partial result."""
        header = {
            "descr": np.lib.format.dtype_to_descr(self.dtype),
            "fortran_order": False,
            "shape": tuple(int(size) for size in (rows, *self.shape)),
        }
        magic = np.lib.format.magic(1, 0)
        room = HEADER_BYTES - len(magic) - 2
        text = repr(header).ljust(room - 1) + "\n"
        write_at(self.file, 0, magic + room.to_bytes(2, "little") + text.encode("latin1"))
        self.file.truncate(HEADER_BYTES + rows * self._row_bytes)
        fsync(self.file.fileno())
