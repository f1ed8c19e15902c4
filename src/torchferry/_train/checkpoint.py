"""A run as one checkpoint, and its file. The format is in docs/formats.md."""

import re
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from torchferry import rng, tree
from torchferry._base.files import atomic_write
from torchferry._convert.move import to_cpu
from torchferry._train.experiment import Experiment
from torchferry._train.frozen import left_out
from torchferry._train.hooks import stateful
from torchferry._train.means import Means, numbers, recordable
from torchferry._train.optimizer import weights_of
from torchferry._train.state import State, StepResult, run_of
from torchferry._train.storable import encode

BEST = "best.pt"
STEP_FILE = re.compile(r"step-(\d{9,})\.pt")

_VERSION = 1
_FORMAT = "torchferry checkpoint"
_TRAINABLE_ONLY_FORMAT = "torchferry trainable-only checkpoint"  # The first release must refuse it.
_STATE_KEYS = ("epoch", "epoch_batch", "steps_done", "metrics", "history", "evaluations")


def capture(state: State, experiment: Experiment, stepped: Iterable[Optimizer]) -> dict[str, Any]:
    """Return the encoded checkpoint on rank 0, and an empty dict on the others, which must call it.

    `stepped` are the optimizers that the run is seen to use, which it should hold.
    """
    run = run_of(state)
    named = stateful(run.callbacks)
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
    described = experiment.state_dict()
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
        "experiment": described,
        **run.parts.common_state(left_out.get()),
        "callbacks": {name: callback.state_dict() for name, callback in named.items()},
    }
    _check_is_saved(stepped, run.parts.optimized(), [own["parts"], common["callbacks"]])
    return {key: encode(value, key) for key, value in common.items()} | {"ranks": ranks}


def _check_is_saved(stepped: Iterable[Optimizer], weights: list[Any], saved: object) -> None:
    """Raise for an optimizer that has other weights, and state that is nowhere in `saved`."""

    def tensor_ids(state: object) -> set[int]:
        return {id(leaf) for leaf in tree.leaves(state) if isinstance(leaf, torch.Tensor)}

    for optimizer in stepped:
        if set(map(id, weights)).issuperset(map(id, weights_of([optimizer]))):
            continue
        moments = tensor_ids(list(optimizer.state.values()))
        is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
        if moments.isdisjoint(tensor_ids(saved)) if moments else is_scheduled:
            raise ValueError(
                f"The run steps an optimizer, {type(optimizer).__name__}, that is not among its "
                "parts, so a resume would start it afresh. Add it to parts=."
            )


def restore(
    state: State, experiment: Experiment, saved: Mapping[str, Any], path: Path, is_forced: bool
) -> None:
    """Go on from a decoded checkpoint. One of another experiment raises before any change."""
    run = run_of(state)
    rank = run.strategy.rank
    ranks = saved["ranks"]
    own = ranks[rank % len(ranks)]
    # If the number of ranks has changed, the old ones' sums are dealt out so that each counts once.
    inherited = ranks[rank :: run.strategy.world_size]

    run.parts.check_state(saved, path)
    changed = experiment.check(saved, path, is_forced)
    run.parts.load_state(saved, own["parts"])
    for name, callback in stateful(run.callbacks).items():
        if name in saved["callbacks"]:
            callback.load_state_dict(saved["callbacks"][name])
        if hasattr(callback, "_rank_state"):
            states = [old["callbacks"][name] for old in inherited if name in old["callbacks"]]
            callback._load_rank_states(states)
    experiment.adopt(saved, changed)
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


def upgrade(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint of any release with every key that the format has now."""
    ranks = []
    for own in checkpoint["ranks"]:
        # The loss of an unfinished epoch stands in for the loss since the last evaluation.
        is_known = own["loader"]["is_open"] and "loss" in own["means"]
        unknown = {
            "since_evaluation": {"loss": own["means"]["loss"]} if is_known else {},
            "weight": own["rows"],
            "optimizer_stats": ([], None),
            "callbacks": {},
        }
        ranks.append(unknown | own)
    defaults: dict[str, Any] = {
        "evaluations": [],
        "evaluations_undo": None,
        "groups": {},
        "modes": {"first": None, "now": [], "idle": []},
        "training_weights": [],
        "frozen": {},
    }
    if "experiment" not in checkpoint:
        defaults["experiment"] = _earlier_experiment(checkpoint)
    return {**defaults, **checkpoint, "ranks": ranks}


def _earlier_experiment(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Gather the settings and the sample of the data that earlier releases kept here and there."""
    loader = checkpoint["ranks"][0]["loader"]
    data = {"data": loader.get("data"), "the batches in an epoch": loader["length"]}
    optimizers = dict(checkpoint.get("settings", {}))
    schedulers = {name: optimizers.pop(name) for name in [*optimizers] if ".param_gr" not in name}
    for name, state in checkpoint["callbacks"].items():
        if isinstance(state, dict) and "scheduler" in state:
            schedulers |= {f"{name}.{k}": v for k, v in (state.get("settings") or {}).items()}
    rates = iter(checkpoint.get("rates") or ())
    joined = checkpoint["callbacks"].get("Unfreeze", {}).get("lr")  # Of the first optimizer.
    for name, part in checkpoint["parts"].items():
        groups = checkpoint.get("groups", {}).get(name, {}).get("first", part.get("param_groups"))
        if groups is not None:
            for number, rate in enumerate([*(next(rates, None) for _ in groups), joined]):
                optimizers[f"{name}.param_groups[{number}].lr"] = rate or None
            joined = None
    first = {"data": data, "optimizers": optimizers, "schedulers": schedulers}
    return {"first": first, "latest": {}, "limits": None, "schedulers": []}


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
