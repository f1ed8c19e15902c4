"""A `.npy` file whose rows are written in any order, and whose length is set at the end."""

import io
import itertools
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import numpy.typing as npt

from torchferry._base.files import fsync
from torchferry._batch.index import Index
from torchferry._convert.arrays import Array

HEADER_BYTES = 4096
MAX_OPEN = 64
"""The most leaves whose files stay open. A process often has only 256 or 1,024 descriptors."""
_PAGE_BYTES = 65536  # The largest in common use.


def open_raw(path: Path) -> io.FileIO:
    return io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+")


class RawFile:
    """A file that stays open with `keep`, and is otherwise opened for each use.

    `shared` says that other processes write it too. NFS writes whole pages back, over what another
    machine has put there, unless a lock makes it read them afresh and flush them.
    """

    def __init__(self, path: Path, keep: bool = True, shared: bool = False) -> None:
        self._path, self._shared, self._file = path, shared, open_raw(path)
        self._guard = threading.Lock()  # Closing any descriptor of a file drops its locks.
        if not keep:
            self._file.close()

    @contextmanager
    def opened(self, start: int = 0, stop: int = 0) -> Iterator[io.FileIO]:
        """The open file. If it is shared, the pages that hold these bytes are locked."""
        is_kept = not self._file.closed
        with (
            nullcontext() if is_kept else self._guard,
            nullcontext(self._file) if is_kept else io.FileIO(self._path, "r+") as file,
        ):
            if not self._shared or start == stop:
                yield file
                return
            import fcntl

            start, stop = start - start % _PAGE_BYTES, stop + -stop % _PAGE_BYTES
            fcntl.lockf(file, fcntl.LOCK_EX, stop - start, start)
            try:
                yield file
            finally:
                fcntl.lockf(file, fcntl.LOCK_UN, stop - start, start)

    def sync(self) -> None:
        with self.opened() as file:
            fsync(file.fileno())

    def close(self) -> None:
        self._file.close()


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

    def __init__(self, file: RawFile, dtype: npt.DTypeLike, shape: tuple[int, ...] = ()) -> None:
        self.file, self.dtype, self.shape = file, np.dtype(dtype), shape
        self._row_bytes = self.dtype.itemsize * math.prod(shape)

    def _at(self, row: int) -> int:
        return HEADER_BYTES + int(row) * self._row_bytes

    def write(self, index: Index, rows: Array) -> None:
        rows = rows.astype(self.dtype, copy=False)
        if isinstance(index, slice):
            with self.file.opened(self._at(index.start), self._at(index.stop)) as file:
                write_at(file, self._at(index.start), rows)
            return
        with self.file.opened(self._at(index.min()), self._at(index.max() + 1)) as file:
            for start, stop in runs(index):
                write_at(file, self._at(index[start]), rows[start:stop])

    def read(self, start: int, stop: int) -> Array:
        with self.file.opened(self._at(start), self._at(stop)) as file:
            data = os.pread(file.fileno(), (stop - start) * self._row_bytes, self._at(start))
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape)

    def has_rows(self, rows: int) -> bool:
        with self.file.opened() as file:
            return not rows * self._row_bytes or os.fstat(file.fileno()).st_size >= self._at(rows)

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
        with self.file.opened(0, self._at(rows)) as file:
            write_at(file, 0, magic + room.to_bytes(2, "little") + text.encode("latin1"))
            file.truncate(self._at(rows))
            fsync(file.fileno())
