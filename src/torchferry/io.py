"""Compressed arrays in HDF5 files that fastai and PyTables share. Needs the `hdf5` extra."""

import errno
import itertools
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import EllipsisType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from torchferry._base.files import PathLike, atomic_write
from torchferry._base.options import check_integer, require
from torchferry._convert.values import ArrayLike

if TYPE_CHECKING:
    from h5py import Dataset, File

__all__ = ["StoredArray", "load_array", "open_array", "save_array"]

_CODECS = ("lz4", "lz4hc", "blosclz", "zlib", "zstd")
_KINDS = "biufcS"  # Bools, numbers and bytes of a fixed width.
_CHUNK_BYTES = 64 << 10  # Reading one row decompresses a whole chunk.
_CHUNKS_PER_WRITE = 256


def save_array(
    path: PathLike, array: ArrayLike, *, compression: str | None = "lz4", level: int = 3
) -> None:
    """Write an array or tensor to `/data` in an HDF5 file, atomically.

    `compression` is a Blosc codec (lz4, lz4hc, blosclz, zlib or zstd) or `None`, and `level` is
    from 0 to 9. A bfloat16 or float8 tensor is stored as float32.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_array(f"{folder}/ids.h5", np.arange(4, dtype="int16"))
    ...     load_array(f"{folder}/ids.h5")
    array([0, 1, 2, 3], dtype=int16)
    """
    h5py, hdf5plugin = _libraries()
    if compression is not None and compression not in _CODECS:
        raise ValueError(f"compression must be None or one of {_CODECS}, not {compression!r}.")
    if check_integer("level", level, least=0) > 9:
        raise ValueError(f"level must be at most 9, not {level}.")
    array = _storable(array)
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    options: dict[str, Any] = {}
    if array.shape and all(array.shape):  # HDF5 cannot cut a 0-d or empty array into chunks.
        options = {"chunks": _chunk_shape(array.shape, array.dtype.itemsize), "fletcher32": True}
        if compression is not None:
            options.update(hdf5plugin.Blosc(compression, level))
    # PyTables knows bools as bit fields, and would take h5py's own for integers.
    stored = h5py.Datatype(h5py.h5t.STD_B8LE.copy()) if array.dtype == bool else array.dtype
    # HDF5 crashes if the disk turns out to be full while a dataset closes. So a dataset must hold
    # nothing back: chunks are not cached, and a file without chunks is built in memory.
    access = {"rdcc_nbytes": 0} if options else {"driver": "core"}
    with (
        _errors_with_path(path),
        atomic_write(path) as temporary,
        h5py.File(temporary, "x", **access) as file,
    ):
        dataset = file.create_dataset("data", array.shape, stored, **options)
        for where in _slabs(array.shape, dataset.chunks):
            slab = np.asarray(array[where])
            dataset[where] = slab.view(np.uint8) if slab.dtype == bool else slab


def load_array(path: PathLike) -> NDArray[Any]:
    """Read the whole array from a file written by `save_array`, fastai or PyTables."""
    with open_array(path) as stored:
        return np.asarray(stored)


def open_array(path: PathLike) -> "StoredArray":
    """Open such a file without reading it, as a column for `predict` or `Batches`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_array(f"{folder}/rows.h5", np.eye(3, dtype=bool))
    ...     with open_array(f"{folder}/rows.h5") as rows:
    ...         rows.shape, rows[2].tolist()
    ((3, 3), [False, False, True])
    """
    return StoredArray(path)


class StoredArray:
    """A read-only array on disk. Indexing reads the part that is asked for, as a NumPy array.

    It can be pickled, and so sent to workers, each of which opens the file again, and raises if it
    has changed. It takes integers and forward slices on any axes, or a list or mask of rows.
    """

    def __init__(self, path: PathLike) -> None:
        h5py, _ = _libraries()
        self._path = os.path.abspath(path)
        with _errors_with_path(self._path):
            self._version = _version(self._path)
            self._file = h5py.File(self._path, "r")
            try:
                self._dataset = _find_data(self._file, self._path)
                is_bool = self._dataset.id.get_type().get_class() == h5py.h5t.BITFIELD
            except BaseException:
                self._file.close()
                raise
        self.shape: tuple[int, ...] = self._dataset.shape
        self.dtype: np.dtype[Any] = self._dataset.dtype
        if is_bool and self.dtype.itemsize == 1:
            self.dtype = np.dtype(bool)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._path} holds a 0-d array, which has no rows.")
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """Take integers and forward slices on any axes, or one list or mask of rows."""
        if not self._file:
            raise ValueError(f"{self._path} has been closed. Call open_array again.")
        if isinstance(index, (tuple, slice, int, np.integer)) or index is Ellipsis:
            return self._read(index)
        wanted = self._row_numbers(np.asarray(index))
        return self._gather(wanted.ravel()).reshape(wanted.shape + self.shape[1:])

    def _gather(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Read the given rows, with one slice for each chunk that holds some."""
        # HDF5's own selection of rows is many times slower.
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        if result.size:
            chunk = self._dataset.chunks or _chunk_shape(self.shape, self.dtype.itemsize)
            order = np.argsort(rows)
            ordered = rows[order]
            cuts = np.flatnonzero(np.diff(ordered // chunk[0])) + 1
            for start, stop in itertools.pairwise([0, *cuts.tolist(), len(rows)]):
                first = int(ordered[start])
                last = int(ordered[stop - 1])
                span = self._read(slice(first, last + 1))
                result[order[start:stop]] = span[ordered[start:stop] - first]
        return result

    def _row_numbers(self, index: NDArray[Any]) -> NDArray[Any]:
        count = len(self)
        if index.dtype == bool and index.shape == (count,):
            return np.flatnonzero(index)
        if index.size == 0 and index.dtype != bool:
            return index.astype(np.int64)
        if index.dtype.kind not in "iu":
            raise IndexError(
                f"Pick rows with integers or a mask of {count} bools, "
                f"not {index.dtype} of shape {index.shape}."
            )
        for row in (int(index.min()), int(index.max())):
            if not -count <= row < count:
                raise IndexError(f"Row {row} is outside the {count} rows of {self._path}.")
        return index.astype(np.int64) % count

    def _read(self, index: Any) -> Any:
        with _errors_with_path(self._path):
            if self.dtype != bool:
                return self._dataset[index]
            # h5py cannot convert the one-bit fields of PyTables 3.12, so this converts nothing.
            h5py, _ = _libraries()
            part = h5py.VirtualSource(self._dataset)[index]
            values = np.empty(part.shape, np.uint8)
            space = h5py.h5s.create_simple(values.shape)
            self._dataset.id.read(space, part.sel.id, values, self._dataset.id.get_type())
            return values != 0

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("An array on disk cannot be used without reading a copy.")
        size = math.prod(self.shape) * self.dtype.itemsize
        memory = _memory_limit()
        if size > memory:
            raise MemoryError(
                f"{self._path} declares {self.shape} {self.dtype}, or {size / 1e9:,.1f} GB, but "
                f"memory holds {memory / 1e9:,.1f} GB. Read it in parts with open_array."
            )
        return np.asarray(self[...], dtype=dtype)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> "StoredArray":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._path, self._version)

    def __repr__(self) -> str:
        return f"StoredArray({self._path!r}, shape={self.shape}, dtype={self.dtype})"


def _libraries() -> tuple[ModuleType, ModuleType]:
    """Import h5py, and hdf5plugin, which lets it read Blosc."""
    return require("h5py", "hdf5"), require("hdf5plugin", "hdf5")


def _storable(array: ArrayLike) -> NDArray[Any] | StoredArray:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        from torchferry._convert.tensors import to_numpy

        array = to_numpy(array)
    if np.ma.is_masked(array):
        raise TypeError("The file cannot hold a mask. Save array.filled(value) instead.")
    result = array if isinstance(array, StoredArray) else np.asarray(array)
    if result.dtype.kind not in _KINDS:
        raise TypeError(
            f"An array of dtype {result.dtype} cannot be saved: the file holds numbers, bools or "
            "bytes of a fixed width. Convert it with astype, or np.char.encode for text."
        )
    return result


def _chunk_shape(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Return the shape of as many whole rows as fit in a chunk, or of an even part of a row."""
    room = _CHUNK_BYTES // itemsize
    lengths = []
    for length in reversed(shape):
        parts = math.ceil(length / max(room, 1))
        lengths.append(math.ceil(length / parts))
        room = room // length
    return tuple(reversed(lengths))


def _slabs(shape: tuple[int, ...], chunks: tuple[int, ...] | None) -> list[slice | EllipsisType]:
    """Return indices that cover the array in runs of whole chunks, to copy one at a time."""
    if chunks is None:
        return [] if shape else [...]
    per_row = math.prod(shape[1:]) // math.prod(chunks[1:])
    step = chunks[0] * max(1, _CHUNKS_PER_WRITE // per_row)
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def _find_data(file: "File", path: str) -> "Dataset":
    h5py, _ = _libraries()
    link = file.get("data", getlink=True)
    if link is None:
        raise ValueError(f"{path} has no /data, only {list(file)[:10]}. Read those with h5py.")
    dataset = file["data"] if isinstance(link, h5py.HardLink) else None
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        raise ValueError(f"/data in {path} is a link, a group or a placeholder, not an array.")
    if dataset.is_virtual or dataset.external:  # It could name any file on this machine.
        raise ValueError(f"/data in {path} points to other files. If you trust it, use h5py.")
    if dataset.dtype.kind not in _KINDS:
        raise TypeError(
            f"/data in {path} has dtype {dataset.dtype}, not numbers, bools or bytes of a fixed "
            "width. Read it with h5py."
        )
    return dataset


@contextmanager
def _errors_with_path(path: PathLike) -> Iterator[None]:
    """Reword HDF5's errors, which name no file or only the temporary file."""
    try:
        yield
    except (OSError, RuntimeError, KeyError) as error:
        quoted = re.search(r"errno = (\d+), error message", str(error))
        if number := getattr(error, "errno", None) or (quoted and int(quoted[1])):
            raise OSError(number, os.strerror(number), os.fspath(path)) from error
        raise OSError(
            f"{os.fspath(path)} is damaged, cut short or not an HDF5 file that can be read: "
            f"{error}. Fetch or save it again."
        ) from error


def _version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _reopen(path: str, version: tuple[int, int]) -> StoredArray:
    if _version(path) != version:
        raise OSError(f"{path} has changed since it was opened. Call open_array again.")
    return StoredArray(path)


def _memory_limit() -> int:
    """Return the bytes of memory in this machine, or in this container if that has less."""
    limits = [sys.maxsize]
    with suppress(AttributeError, OSError, ValueError):  # Windows rejects the allocation itself.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
