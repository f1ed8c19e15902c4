"""What is kept beside `out`: the folder of unfinished work, and the record of a finished result."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from torchferry._base.files import PathLike, exclusive_lock, file_digest, sync
from torchferry._base.messages import option
from torchferry._store import log
from torchferry._store.log import Part

VERSION = 3
_ABOUT_THE_JOB = ("identities", "input", "notes", "is_mixed", "is_trial")


class Stored(NamedTuple):
    """The record of the job that computed some rows, and their parts."""

    record: dict[str, Any]
    parts: list[Part]


class Workspace:
    """The private folder `<out>.partial`, and the hidden file `.<out>.torchferry`."""

    def __init__(self, out: PathLike) -> None:
        if os.name != "posix":
            raise NotImplementedError("out= needs POSIX file locks. On Windows, use predict_iter.")
        self.out = Path(os.path.realpath(out))
        self.sidecar = self.out.with_name(f".{self.out.name}.torchferry")
        self.folder = self.out.with_name(f"{self.out.name}.partial")
        self.logs = self.folder / "parts"
        self.in_place = self.folder / "result"
        self.scratch = self.folder / "attempt"  # What the next attempt does not need.
        self.draft = self.scratch / "out"
        self.draft_sidecar = self.scratch / "sidecar"
        self._record = self.folder / "job"
        self._lock = self.folder / "lock"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. In the end the folder is removed, unless it holds finished rows."""
        with ExitStack() as stack:
            self.out.parent.mkdir(parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            if (names := os.listdir(self.folder)) and self._lock.name not in names:
                raise FileExistsError(
                    f"{self.folder} is in the way. Move it, or change {option('out')}."
                )
            try:
                stack.enter_context(exclusive_lock(self._lock))
            except (BlockingIOError, FileNotFoundError):
                raise RuntimeError(
                    f"Another run is writing {self.out}. Wait for it, or change {option('out')}."
                ) from None
            self._finish_publishing()
            try:
                yield
            finally:
                if not any(self.logs.glob("*")) and not (self.folder / "run.json").exists():
                    with suppress(OSError):
                        self._finish_publishing()  # Ctrl-C may have come between the renames.
                        self.clear()
                        self._lock.unlink()
                        self.folder.rmdir()

    def clear(self) -> None:
        """Drop all unfinished work. The records go first, so that a kill leaves no half of it."""
        for record in (self._record, self.folder / "run.json"):
            record.unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)

    def begin(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        for folder in (self.scratch, self.logs, self.in_place):
            folder.mkdir(exist_ok=True)

    def write_record(self, record: dict[str, Any], path: Path | None = None) -> None:
        """Append the record twice, since no row can be used without it. The last one counts."""
        path = path or self._record
        for _ in range(2 if path == self._record else 1):
            log.append(path, {"record": record | {"version": VERSION}})
        sync(path)

    def unfinished(self) -> Stored | None:
        record = _read(self._record).record
        parts = [part for path in sorted(self.logs.glob("*")) for part in log.intact_parts(path)]
        return Stored(record, parts) if record else None

    def finished(self) -> Stored | None:
        """The rows of `out`, if we wrote it and nobody has changed it since."""
        stored = _read(self.sidecar)
        return stored if self._describes_out(stored.record) else None

    def records(self) -> list[dict[str, Any]]:
        """The records of the unfinished and the finished job, unchecked."""
        paths = [self._record, self.sidecar] if self.out.exists() else [self._record]
        return [record for path in paths if (record := _read(path).record)]

    def holds_real_work(self) -> bool:
        """Whether `out`, or unfinished work on it, is anything but a trial."""
        if (self.folder / "run.json").exists() or (self.out.exists() and not self.finished()):
            return True
        return not all(record["is_trial"] for record in self.records())

    def _describes_out(self, record: dict[str, Any]) -> bool:
        """Whether a record has the hash of `out`, or of each file in that folder."""
        names = os.listdir(self.out) if self.out.is_dir() else [""]
        found = ((n, file_digest(self.out / n)) for n in names if (self.out / n).is_file())
        return bool(record) and record["files"] == dict(found)

    def state_of_out(self) -> list[int] | None:
        """What tells whether `out` is still the same file."""
        if not self.out.exists():
            return None
        status = self.out.stat()
        return [status.st_size, status.st_mtime_ns]

    def publish(self) -> None:
        """Rename the drafts to `out` and its sidecar, with the permissions that `out` had."""
        files = list(self.draft.iterdir()) if self.draft.is_dir() else []
        for path in (*files, self.draft):
            sync(path)
        if self.out.exists():
            shutil.copymode(self.out, self.draft)
        if self.draft_sidecar.exists():
            self.draft_sidecar.chmod(self.draft.stat().st_mode & 0o666)
        if self.out.is_dir():
            os.replace(self.out, self.scratch / "replaced")
        os.replace(self.draft, self.out)
        if self.draft_sidecar.exists():
            os.replace(self.draft_sidecar, self.sidecar)
        else:
            self.sidecar.unlink(missing_ok=True)
        sync(self.out.parent)
        self.clear()

    def keep_out(self, record: dict[str, Any]) -> None:
        """End a run that has found `out` up to date."""
        before = _read(self.sidecar).record
        if any(record[key] != before[key] for key in _ABOUT_THE_JOB):
            self.write_record(record | {"files": before["files"]}, self.sidecar)
        with suppress(PermissionError):  # It may be another user's.
            self.sidecar.chmod(self.out.stat().st_mode & 0o666)
        self.clear()

    def _finish_publishing(self) -> None:
        """Make the renames that a kill has cut short."""
        if (self.scratch / "replaced").exists() and not self.out.exists():
            os.replace(self.draft, self.out)
        if not self.draft.exists() and self._describes_out(_read(self.draft_sidecar).record):
            os.replace(self.draft_sidecar, self.sidecar)
            self.clear()


def _read(path: Path) -> Stored:
    parts = list(log.intact_parts(path))
    records = [part.about["record"] for part in parts if "record" in part.about]
    if records and records[-1]["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {records[-1]['version']}, and this release reads up to "
            f"{VERSION}. Upgrade torchferry."
        )
    return Stored(records[-1] if records else {}, [p for p in parts if "record" not in p.about])
