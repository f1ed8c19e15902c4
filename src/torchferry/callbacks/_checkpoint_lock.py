"""The lock that keeps a checkpoint folder to one run."""

import errno
import os
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

# A POSIX lock dies with its process and is not inherited by loader workers, which may outlive a
# killed run. But it does not exclude its own process, so this does.
_held: dict[tuple[int, Path], tuple[object, int]] = {}
_guard = threading.Lock()


def acquire(folder: Path, run: object) -> OSError | None:
    """Raise if another run has the folder. If it cannot be written to, return the error."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.resolve() / ".torchferry.lock"
    key = os.getpid(), path
    with _guard:
        try:
            tempfile.TemporaryFile(dir=folder, prefix=".").close()
        except OSError as error:
            reason = f"Checkpoint cannot write to its folder ({error.strerror}). Give it another"
            return OSError(error.errno, reason, str(folder))
        if key not in _held and (descriptor := _open_locked(path)) is not None:
            _held[key] = run, descriptor
        if key not in _held or _held[key][0] is not run:
            raise RuntimeError(
                f"Another run is saving checkpoints in {folder}. Wait for it, or use a new folder."
            )
    return None


def release(run: object) -> None:
    with _guard:
        for key in [key for key, held in _held.items() if held[0] is run and key[0] == os.getpid()]:
            with suppress(OSError):  # Windows cannot remove an open file.
                key[1].unlink()
            os.close(_held.pop(key)[1])
            if sys.platform == "win32":
                with suppress(OSError):
                    key[1].unlink()


def _open_locked(path: Path) -> int | None:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return descriptor  # This file system has no locks.
            os.close(descriptor)
            return None
        if path.exists() and os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)  # The run that held it has just removed it.


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        with suppress(ImportError):
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
