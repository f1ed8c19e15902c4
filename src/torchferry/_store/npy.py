"""A `.npy` file whose rows are written in any order, and whose length is set at the end."""

import io
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt

from torchferry._batch.index import Index, count
from torchferry._convert.arrays import Array

HEADER_BYTES = 4096
_PAGE_BYTES = 65536  # The largest in common use.


class NpyFile:
    """It is opened for each use, since a result may have more leaves than a process has files.

    `is_shared` says that other processes write it too. NFS writes whole pages back, over what
    another machine has put there, unless a lock makes it read them afresh and flush them.
    """

    def __init__(
        self, path: Path, dtype: npt.DTypeLike, shape: tuple[int, ...] = (), is_shared: bool = False
    ) -> None:
        self.path, self.dtype, self.shape = path, np.dtype(dtype), tuple(shape)
        self._is_shared = is_shared
        self._row_bytes = self.dtype.itemsize * math.prod(shape)

    def write(self, index: Index, rows: Array) -> None:
        """Not through a memory map, for which a full disk is a signal and not an OSError."""
        rows = np.ascontiguousarray(rows, self.dtype)
        with self._opened() as file:
            for first, start, stop in _runs(index):
                if self._is_shared:
                    self._lock(file, self._at(first), self._at(first + stop - start))
                file.seek(self._at(first))
                file.write(as_bytes(rows[start:stop]).data)
                file.flush()

    def read(self, index: Index) -> Array:
        """The rows. What was never written reads as zeros."""
        rows = np.zeros((count(index), *self.shape), self.dtype)
        with self._opened() as file:
            for first, start, stop in _runs(index):
                file.seek(self._at(first))
                file.readinto(as_bytes(rows[start:stop]).data)
        return rows

    def has_rows(self, rows: int) -> bool:
        return not rows * self._row_bytes or self.path.stat().st_size >= self._at(rows)

    def finish(self, rows: int) -> None:
        """Write the header. Until then NumPy rejects the file, so no one reads a partial result."""
        header = {
            "descr": np.lib.format.dtype_to_descr(self.dtype),
            "fortran_order": False,
            "shape": tuple(int(size) for size in (rows, *self.shape)),
        }
        magic = np.lib.format.magic(1, 0)
        room = HEADER_BYTES - len(magic) - 2
        text = repr(header).ljust(room - 1) + "\n"
        with self._opened() as file:
            file.write(magic + room.to_bytes(2, "little") + text.encode("latin1"))
            file.truncate(self._at(rows))

    def _opened(self) -> io.BufferedRandom:
        return open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")

    def _at(self, row: int) -> int:
        return HEADER_BYTES + int(row) * self._row_bytes

    @staticmethod
    def _lock(file: io.BufferedRandom, start: int, stop: int) -> None:
        """Hold the pages of these bytes, and no others, so that no two ranks wait on each other."""
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_UN)
        start, stop = start - start % _PAGE_BYTES, stop + -stop % _PAGE_BYTES
        fcntl.lockf(file, fcntl.LOCK_EX, stop - start, start)


def as_bytes(array: Array) -> Array:
    """A flat view of an array's bytes, if it is contiguous, and else a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _runs(index: Index) -> Iterator[tuple[int, int, int]]:
    """Each run of consecutive rows: its first row, and its start and stop within `index`."""
    if isinstance(index, slice):
        yield index.start, 0, count(index)
    elif len(index):
        cuts = [0, *(np.flatnonzero(np.diff(index) != 1) + 1).tolist(), len(index)]
        for start, stop in itertools.pairwise(cuts):
            yield int(index[start]), start, stop
