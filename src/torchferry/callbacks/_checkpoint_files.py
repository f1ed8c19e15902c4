"""Write a checkpoint whole or not at all, and read one only if it is whole."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from torchferry._base.files import atomic_write
from torchferry._train.checkpoint import FORMAT, TRAINABLE_ONLY_FORMAT, VERSION
from torchferry._train.saving import save

BEST = "best.pt"
_FORMATS = (FORMAT, TRAINABLE_ONLY_FORMAT)
_NAME = re.compile(r"step-(\d{9,})\.pt")
_DRAFT = re.compile(rf"\.({_NAME.pattern}|best\.pt)\.[0-9a-f]{{8}}\.draft")


def name_for(step: int) -> str:
    return f"step-{step:09d}.pt"


def write(path: Path, checkpoint: dict[str, Any]) -> None:
    with atomic_write(path) as draft, draft.open("wb") as file:
        was_checksummed = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(True)
        try:
            save(checkpoint, file)
        except RuntimeError as error:  # Closing its archive, torch hides a full disk.
            if isinstance(cause := error.__context__, OSError):
                raise OSError(cause.errno, cause.strerror, str(path)) from None
            raise
        finally:
            torch.serialization.set_crc32_options(was_checksummed)


def read(path: Path) -> dict[str, Any] | None:
    """The checkpoint, or `None` if the file is damaged."""
    with path.open("rb") as file:  # A file that we may not open is not a damaged one.
        try:
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None:  # torch itself checks no checksum.
                    return None
            file.seek(0)
            with torch.sparse.check_sparse_tensor_invariants():  # Or torch 2.11 warns.
                checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except (MemoryError, Warning):  # A filter can turn a warning into an error.
            raise
        except Exception:  # Damage shows as errors of many kinds.
            return None
    if not isinstance(checkpoint, dict) or checkpoint.get("format") not in _FORMATS:
        raise ValueError(f"{path} is not a torchferry checkpoint. Move it, or use another folder.")
    if checkpoint["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {checkpoint['version']}, and this release reads up to "
            f"{VERSION}. Upgrade torchferry."
        )
    return checkpoint


def remove_drafts(folder: Path) -> None:
    """Clear away what a killed run left. Only the run that holds the folder may."""
    for path in folder.iterdir():
        if _DRAFT.fullmatch(path.name):
            path.unlink()


def newest(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """The newest whole checkpoint."""
    steps = {path: int(m[1]) for path in folder.iterdir() if (m := _NAME.fullmatch(path.name))}
    for path in sorted(steps, key=steps.__getitem__, reverse=True):
        try:
            checkpoint = read(path)
        except FileNotFoundError:
            if path.is_symlink():
                raise
            return newest(folder)  # A run has pruned it, and so has written a newer one.
        if checkpoint is not None:
            return path, checkpoint
        warnings.warn(f"{path} is damaged, and is passed over.", RuntimeWarning, stacklevel=2)
    if steps:
        raise ValueError(
            f"Every checkpoint in {folder} is damaged. Restore one, or remove them to start again."
        )
    return None


def remove(folder: Path, names: list[str]) -> None:
    for name in filter(_NAME.fullmatch, names):
        (folder / name).unlink(missing_ok=True)
