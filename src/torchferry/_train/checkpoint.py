"""A run as one checkpoint, and its file. The format is in docs/reference/checkpoints.md."""

import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from torchferry import rng
from torchferry._base.files import atomic_write
from torchferry._convert.move import to_cpu
from torchferry._train.frozen import left_out
from torchferry._train.means import Means, numbers, recordable
from torchferry._train.settings import warn_unsaved
from torchferry._train.state import State, StepResult, run_of
from torchferry._train.storable import encode

BEST = "best.pt"
STEP_FILE = re.compile(r"step-(\d{9,})\.pt")

_VERSION = 1
_FORMAT = "torchferry checkpoint"
_TRAINABLE_ONLY_FORMAT = "torchferry trainable-only checkpoint"  # The first release must refuse it.
_STATE_KEYS = ("epoch", "epoch_batch", "steps_done", "metrics", "history", "evaluations")


def capture(state: State, stepped: Iterable[Optimizer]) -> dict[str, Any]:
    """Return the encoded checkpoint on rank 0, and an empty dict on the others, which must call it.

    `stepped` are the optimizers that the run is seen to use, which it should hold.
    """
    run = run_of(state)
    named = _stateful(run.callbacks)
    own = {
        "rng": rng.state(),
        "loader": run.epochs.state_dict(),
        "means": run.means.state_dict(),
        "since_evaluation": run.evaluations.loss.state_dict(),
        "output": numbers(state.output),
        "rows": run.last_step.rows,
        "weight": run.last_step.weight,
        "optimizer_stats": (list(run.last_step.learning_rates), run.last_step.grad_norm),
        "parts": run.parts.own_state(),
        "callbacks": {k: v._rank_state() for k, v in named.items() if hasattr(v, "_rank_state")},
    }
    ranks = run.strategy.gather_object(to_cpu({k: encode(v, k) for k, v in own.items()}))
    if run.strategy.rank:
        return {}
    common = {
        "format": _FORMAT if left_out.get() is None else _TRAINABLE_ONLY_FORMAT,
        "version": _VERSION,
        **{key: getattr(state, key) for key in _STATE_KEYS},
        "metrics": recordable(state.metrics),
        "evaluations_undo": run.evaluations.undo,
        "evaluated": run.evaluations.steps,
        "skipped": run.last_step.is_skipped,
        "owed": run.pending_event,
        **run.parts.common_state(left_out.get()),
        "callbacks": {name: callback.state_dict() for name, callback in named.items()},
    }
    warn_unsaved(stepped, run.parts.optimized(), [own["parts"], common["callbacks"]])
    return {key: encode(value, key) for key, value in common.items()} | {"ranks": ranks}


def restore(state: State, saved: Mapping[str, Any], path: Path) -> None:
    """Go on from a decoded checkpoint. One of another model raises before anything has changed."""
    run = run_of(state)
    rank = run.strategy.rank
    ranks = saved["ranks"]
    own = ranks[rank % len(ranks)]
    # If the number of ranks has changed, the old ones' sums are dealt out so that each counts once.
    inherited = ranks[rank :: run.strategy.world_size]

    run.parts.load_state(saved, own["parts"], path)
    for name, callback in _stateful(run.callbacks).items():
        if name in saved["callbacks"]:
            callback.load_state_dict(saved["callbacks"][name])
        if hasattr(callback, "_rank_state"):
            states = [old["callbacks"][name] for old in inherited if name in old["callbacks"]]
            callback._load_rank_states(states)
    for key in _STATE_KEYS:
        setattr(state, key, saved[key])
    state.output = own["output"]
    rates, norm = own["optimizer_stats"]
    run.last_step = StepResult(
        state.output, own["weight"], own["rows"], saved["skipped"], norm, rates
    )
    run.pending_event = saved["owed"]
    run.means = Means(old["means"] for old in inherited)
    run.evaluations.loss = Means(old["since_evaluation"] for old in inherited)
    run.evaluations.steps = saved["evaluated"]
    run.evaluations.undo = saved["evaluations_undo"]
    run.epochs.load_state_dict(own["loader"])
    if rank < len(ranks):
        rng.restore(own["rng"])
    if len(ranks) != run.strategy.world_size:
        warnings.warn(
            f"{path} was written by {len(ranks)} process(es) and there are now "
            f"{run.strategy.world_size}. The run goes on from step {state.steps_done}, but not bit "
            "for bit.",
            RuntimeWarning,
            stacklevel=2,
        )


def _stateful(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Name the callbacks that have state by class and number, so a new one displaces no other."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        if hasattr(callback, "state_dict"):
            name = type(callback).__name__
            named[f"{name}_{seen[name]}" if seen[name] else name] = callback
            seen[name] += 1
    return named


def upgrade(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint of any release with every key that the format has now."""
    ranks = []
    for own in checkpoint["ranks"]:
        # The loss of an unfinished epoch stands in for the loss since the last evaluation.
        is_known = own["loader"]["is_open"] and "loss" in own["means"]
        defaults = {
            "since_evaluation": {"loss": own["means"]["loss"]} if is_known else {},
            "weight": own["rows"],
            "optimizer_stats": ([], None),
            "callbacks": {},
        }
        ranks.append(defaults | own | {"loader": {"data": None} | own["loader"]})
    defaults = {
        "evaluations": [],
        "evaluations_undo": None,
        "rates": None,
        "settings": {},
        "groups": {},
        "modes": {"first": None, "now": [], "idle": []},
        "training_weights": [],
        "frozen": {},
    }
    return {**defaults, **checkpoint, "ranks": ranks}


def write(path: Path, checkpoint: dict[str, Any]) -> None:
    """Write the file whole or not at all, with checksums."""
    with atomic_write(path) as draft, draft.open("wb") as file:
        was_checksummed = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(True)
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # Closing its archive, torch hides a full disk.
            if isinstance(cause := error.__context__, OSError):
                raise OSError(cause.errno, cause.strerror, str(path)) from None
            raise
        finally:
            torch.serialization.set_crc32_options(was_checksummed)


def read(path: Path) -> dict[str, Any] | None:
    """Return the upgraded checkpoint, still encoded, or `None` if the file is damaged."""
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
    formats = (_FORMAT, _TRAINABLE_ONLY_FORMAT)
    if not isinstance(checkpoint, dict) or checkpoint.get("format") not in formats:
        raise ValueError(f"{path} is not a torchferry checkpoint. Move it, or use another folder.")
    if checkpoint["version"] > _VERSION:
        raise ValueError(
            f"{path} has format version {checkpoint['version']}, and this release reads up to "
            f"{_VERSION}. Upgrade torchferry."
        )
    return upgrade(checkpoint)


def read_newest(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the newest whole step file and its checkpoint, or `None` if there is no step file."""
    steps = {path: int(m[1]) for path in folder.iterdir() if (m := STEP_FILE.fullmatch(path.name))}
    for path in sorted(steps, key=steps.__getitem__, reverse=True):
        try:
            checkpoint = read(path)
        except FileNotFoundError:
            if path.is_symlink():
                raise
            return read_newest(folder)  # A run has pruned it, and so has written a newer one.
        if checkpoint is not None:
            return path, checkpoint
        warnings.warn(f"{path} is damaged, and is passed over.", RuntimeWarning, stacklevel=2)
    if steps:
        raise ValueError(
            f"Every checkpoint in {folder} is damaged. Restore one, or remove them to start again."
        )
    return None
