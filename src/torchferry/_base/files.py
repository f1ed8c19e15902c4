"""Safe writes: whole or not at all, durable, and by one job at a time."""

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


# A POSIX lock dies with its process and is not inherited by loader workers, which may outlive a
# killed job. But it does not exclude its own process, so this table does. Its keys hold the process
# id, since a forked child gets a copy.
_holders: dict[tuple[int, str], object] = {}


@contextmanager
def exclusive_lock(path: PathLike) -> Iterator[None]:
    """Hold the lock file at `path`, which is created if need be. It is not reentrant.

    The holder may unlink the file before it leaves. Where the file system has no locks, only this
    process's own threads are excluded.

    Raises:
        BlockingIOError: Another process or thread holds the lock.
    """
    key = (os.getpid(), os.path.realpath(path))
    token = object()
    if _holders.setdefault(key, token) is not token:
        raise BlockingIOError(errno.EAGAIN, "The lock is held by this process", os.fspath(path))
    try:
        descriptor = _open_locked(path)
        try:
            yield
        finally:
            os.close(descriptor)
    finally:
        del _holders[key]


def _open_locked(path: PathLike) -> int:
    """Return a descriptor that holds the lock on the file that is now at `path`."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        if not _try_lock(descriptor):
            os.close(descriptor)
            raise BlockingIOError(errno.EAGAIN, "Another process holds the lock", os.fspath(path))
        # The last holder may have unlinked the file after we opened it. NFS then only renames it.
        if os.path.exists(path) and os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    """Lock the file, and return `False` if another process has it."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
