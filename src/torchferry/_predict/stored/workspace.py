"""The staging directory of an unfinished result, and its lock."""

import errno
import json
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchferry._base.files import PathLike, atomic_write, sync
from torchferry._predict.stored.reading import read_manifest
from torchferry._predict.stored.schema import MANIFEST, stored_nodes, version_of

# A POSIX lock dies with its process and is not inherited by loader workers, which may outlive a
# killed run. But it does not exclude its own process, so this set does.
_held: set[Path] = set()
_held_guard = threading.Lock()

_OTHER_FORMATS = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".npz", ".h5", ".pt", ".pkl")


class Workspace:
    """The staging directory `<out>.partial/`: `lock`, `run.json`, `result/` and `scratch/`."""

    def __init__(self, out: PathLike, is_table: bool = False) -> None:
        if os.name != "posix":
            raise NotImplementedError("out= needs POSIX file locks. On Windows, use predict_iter.")
        self.is_file, self.is_table = is_table or Path(out).suffix == ".npy", is_table
        if not is_table and Path(out).suffix.lower() in _OTHER_FORMATS and not Path(out).is_dir():
            raise ValueError(
                f"out={os.fspath(out)!r} names a format that predict does not write. Give a .npy "
                "file for one array, or a folder. For a table, use predict_table."
            )
        self.out = Path(os.path.realpath(out))
        self.folder = self.out.with_name(f"{self.out.name}.partial")
        self.result, self.scratch = self.folder / "result", self.folder / "scratch"
        self._run, self._lock_path = self.folder / "run.json", self.folder / "lock"
        self.unpublished = self.result / ("table" if is_table else "output.npy")
        self._lock: int | None = None

    def acquire(self) -> None:
        import fcntl

        self._check_out()
        with _held_guard:
            busy = self.folder in _held
            while not busy and self._lock is None:
                self.folder.mkdir(parents=True, exist_ok=True)
                names = os.listdir(self.folder)
                if names and "lock" not in names:
                    raise FileExistsError(f"{self.folder} is in the way. Move it, or change out.")
                try:
                    lock = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o666)
                except FileNotFoundError:
                    continue
                try:
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if os.fstat(lock).st_nlink:  # Or the run that held it has just removed it.
                        self._lock = lock
                        _held.add(self.folder)
                except OSError as error:
                    if not (busy := error.errno in (errno.EACCES, errno.EAGAIN)):
                        raise
                finally:
                    if self._lock is None:
                        os.close(lock)
        if busy:
            raise RuntimeError(f"Another run is writing {self.out}. Wait for it, or change out.")

    def release(self) -> None:
        if self._lock is None:
            return
        if not self._run.exists():  # There is nothing to resume.
            with suppress(OSError):
                self.clear()
                self._lock_path.unlink()
                self.folder.rmdir()
        with _held_guard:
            os.close(self._lock)
            _held.discard(self.folder)
        self._lock = None

    def _check_out(self) -> None:
        """Raise if `out` holds anything but an earlier result."""
        if not self.out.exists() or (self.is_file and self.out.is_file()):
            return
        if self.is_table:
            raise FileExistsError(f"{self.out} is in the way: out is one file.")
        if self.is_file or not self.out.is_dir():
            raise FileExistsError(
                f"{self.out} is in the way: out is a .npy file for one array, or else a folder."
            )
        names = set(os.listdir(self.out))
        if MANIFEST in names:
            parts = ("", ".values", ".offsets", ".shapes")
            nodes = stored_nodes(read_manifest(self.out / MANIFEST)["tree"])
            names -= {MANIFEST, *(f"{node['name']}{part}.npy" for node in nodes for part in parts)}
        if names:
            raise FileExistsError(
                f"{self.out} holds {min(names)!r}, which is not part of a result and would be "
                "lost. Give out a new or empty folder."
            )

    def unfinished_run(self) -> dict[str, Any] | None:
        """What an unfinished run was computing. One killed after its last rename left none."""
        unpublished = self.unpublished if self.is_file else self.result
        return read_manifest(self._run) if self._run.exists() and unpublished.exists() else None

    def clear(self) -> None:
        self._run.unlink(missing_ok=True)
        sync(self.folder)
        for folder in (self.result, self.scratch):
            if folder.exists():
                shutil.rmtree(folder)

    def begin(self, run: dict[str, Any]) -> None:
        self.result.mkdir()
        self.scratch.mkdir()
        if self.is_table:
            self.unpublished.touch()
        self.write_run(run)
        sync(self.folder.parent)

    def write_run(self, run: dict[str, Any]) -> None:
        content = {"version": version_of(run["tree"]), **run}
        with atomic_write(self._run) as temporary:
            temporary.write_text(json.dumps(content), encoding="utf-8")

    def publish_file(self) -> None:
        """Rename a finished table to `out`."""
        sync(self.unpublished)
        os.replace(self.unpublished, self.out)
        sync(self.out.parent)
        self._run.unlink()

    def publish(self, tree: dict[str, Any], rows: int) -> None:
        """Rename the finished result to `out`. An earlier folder of that name is moved first."""
        self._check_out()
        if self.is_file:
            os.replace(self.result / f"{tree['name']}.npy", self.out)
        else:
            manifest = self.result / MANIFEST
            content = {"version": version_of(tree), "rows": rows, "tree": tree}
            manifest.write_text(json.dumps(content, indent=1), encoding="utf-8")
            sync(manifest)
            sync(self.result)
            if self.out.exists():
                shutil.rmtree(self.scratch / "replaced", ignore_errors=True)
                os.replace(self.out, self.scratch / "replaced")
            os.replace(self.result, self.out)
        sync(self.out.parent)
        self._run.unlink()
