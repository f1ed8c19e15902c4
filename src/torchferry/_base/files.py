"""Atomic, durable file writes."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

PathLike = str | os.PathLike[str]


def sync(path: Path) -> None:
    """Flush a file's contents, or a directory's entries, to disk."""
    is_folder = path.is_dir()
    if is_folder and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        fsync(descriptor)
    except OSError as error:
        if not (is_folder and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # Some cannot.
            raise
    finally:
        os.close(descriptor)


def fsync(descriptor: int) -> None:
    """`os.fsync`, which on macOS leaves the drive free to reorder or lose the writes."""
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # Network file systems have only the ordinary call.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file's path, and rename it to `path` if the block succeeds."""
    final = Path(os.path.realpath(path))  # Write through a link, as `open` does.
    temporary = final.with_name(f".{final.name[:100]}.{os.urandom(4).hex()}.draft")
    try:
        yield temporary
        sync(temporary)
        if final.is_file():
            shutil.copymode(final, temporary)
        os.replace(temporary, final)
        sync(final.parent)
    finally:
        temporary.unlink(missing_ok=True)


def file_digest(path: PathLike) -> str:
    """A hash of a file's bytes."""
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while data := file.read(2**18):
            digest.update(data)
    return digest.hexdigest()


class FileContent:
    """Stands for the bytes of a file, whatever its name, in a row that is hashed."""

    def __init__(self, path: PathLike) -> None:
        self._path = path

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (file_digest(self._path),)
