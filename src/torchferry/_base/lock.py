"""A file lock that keeps a folder or a result to one job at a time."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torchferry._base.files import PathLike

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
