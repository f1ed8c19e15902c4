"""The model's folder, which appears whole, and the work in progress beside it."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torchferry._base.files import PathLike, atomic_write, exclusive_lock, sync
from torchferry._base.messages import option
from torchferry._model.identity import Identity, changes

_RECORD = ".torchferry.json"  # The job, and in a finished folder the names of its files.
_PARTS = ["checkpoints", "model", "replaced"]


class Folder(ExitStack):
    """`out`, and `out.partial` with the checkpoints. Only rank 0 calls the methods."""

    def __init__(self, out: PathLike, overwrite: bool) -> None:
        super().__init__()
        self.out = Path(out).resolve()
        self._work = self.out.with_name(f"{self.out.name}.partial")
        self.checkpoints, self.draft, self._replaced = map(self._work.joinpath, _PARTS)
        self._overwrite = overwrite

    def check(self) -> None:
        """Refuse a folder with anything in it that training did not write."""
        if self.out.is_mount() or self.out == Path.cwd():
            raise FileExistsError(
                f"Training cannot replace {str(self.out)!r}. Name a folder in it."
            )
        for folder in filter(Path.exists, (self.out, self._work)):
            names = {path.name for path in folder.iterdir()} if folder.is_dir() else {folder.name}
            own = {_RECORD, f"{_RECORD}.lock", *_record(folder).get("files", ())}
            if others := sorted(name for name in names - own if not name.startswith(f".{_RECORD}")):
                raise FileExistsError(
                    f"Training did not write {others[0]!r}, and so does not replace "
                    f"{str(folder)!r}. Move that away, or name a new folder."
                )

    def begin(self, job: Identity) -> bool:
        """Claim the work for this job. Return `False` if `out` has its result already."""
        self._job = job
        earlier = self._work if _record(self._work) else self.out
        changed = changes(job, _record(earlier).get("job", job))
        if changed and not self._overwrite:
            raise FileExistsError(
                f"{str(earlier)!r} is from another run, with a change in: {', '.join(changed)}. "
                f"Name a new folder, or start afresh with {option('overwrite')}."
            )
        if earlier == self.out and _record(earlier) and not self._overwrite:
            return False
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(exclusive_lock(self._work / f"{_RECORD}.lock"))
        except BlockingIOError:
            raise RuntimeError(f"Another run is training {str(self.out)!r}. Wait for it.") from None
        self._clear(_PARTS if changed else _PARTS[1:])
        self._write_record(self._work, _PARTS)
        return True

    def publish(self) -> None:
        """Put the draft in the place of `out`, and remove the work."""
        for path in self.draft.iterdir():
            sync(path)
        self._write_record(self.draft, sorted(path.name for path in self.draft.iterdir()))
        self.check()
        if self.out.exists():
            shutil.copymode(self.out, self.draft)
            self.out.rename(self._replaced)
        self.draft.rename(self.out)
        sync(self.out.parent)
        self._clear(_PARTS)  # The record goes last, as it vouches for the rest.
        shutil.rmtree(self._work)

    def _clear(self, parts: list[str]) -> None:
        for folder in filter(Path.exists, map(self._work.joinpath, parts)):
            shutil.rmtree(folder)

    def _write_record(self, folder: Path, files: list[str]) -> None:
        with atomic_write(folder / _RECORD) as path:
            path.write_text(json.dumps({"job": self._job, "files": files}))


def _record(folder: Path) -> dict[str, Any]:
    path = folder / _RECORD
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
