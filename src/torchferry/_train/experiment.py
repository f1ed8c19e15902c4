"""`Experiment`: what a run is asked to do, which must be what its checkpoint was asked."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import xxhash
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from torchferry._batch.rows import Rows
from torchferry._convert import frames
from torchferry._data.batches import Batches, BatchesSource
from torchferry._data.cache import CachedDataset
from torchferry._data.iterable import Windows
from torchferry._data.resume import Cycle
from torchferry._model.discovery import find_instances
from torchferry._model.identity import changes, identity_of
from torchferry._store.keys import row_keys
from torchferry._strategy import choose_strategy
from torchferry._train.hooks import EVENTS, BuiltIn, runs_user_code, stateful
from torchferry._train.loop import Loop
from torchferry._train.optimizer import update_group
from torchferry._train.settings import ScriptSchedulers, changed_settings, copy_group, settings_of
from torchferry._train.state import State, run_of

Description = dict[str, dict[str, Any]]
"""Digests or plain settings, by topic and by name. Only a topic that both runs have is compared."""

_DIGESTS = ("run", "valid", "schedule")
_OF_THE_LENGTH = ("schedule", "schedulers")  # These may change along with the limits.
_HASHED_ROWS = 4096


class Experiment:
    """Describes a run as it starts, before any checkpoint is loaded. Every rank must use it."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._run = run = run_of(state)
        self._goes_on = state.steps_done > 0  # A recipe's later run may differ from its first.
        self._stand_in = _DataStandIns()
        named = stateful(run.callbacks).items()
        self._schedules = {name: each for name, each in named if hasattr(each, "_build_anew")}
        self._schedulers = {k: v for k, v in run.parts.bare.items() if isinstance(v, LRScheduler)}
        for name, schedule in self._schedules.items():
            if schedule._make is None:
                self._schedulers[f"{name}.{type(schedule.scheduler).__name__}"] = schedule.scheduler
        self._unlisted = self._find_unlisted_schedulers()
        self._schedulers |= {f"scheduler_{n}": each for n, each in enumerate(self._unlisted)}
        self._script_schedulers = ScriptSchedulers(self._schedulers.values())
        self._script_groups = {
            name: list(map(copy_group, optimizer.param_groups))
            for name, optimizer in run.parts.named_optimizers.items()
        }
        self._script = self._first = self._settings() | self._digests()

    def _find_unlisted_schedulers(self) -> list[LRScheduler]:
        """Return the run's schedulers that only the user's callbacks, step or model refer to."""
        run = self._run
        own = filter(runs_user_code, run.callbacks)
        code = [getattr(callback, name, None) for callback in own for name in (*EVENTS, "_fn")]
        found = find_instances(LRScheduler, *code, run.options, *map(vars, run.parts.modules))
        unlisted = [each for each in found if each not in self._schedulers.values()]
        return [each for each in unlisted if each.optimizer in run.parts.optimizers]

    def _settings(self) -> Description:
        run = self._run
        source = run.epochs.source
        data = {"data": run.epochs.fingerprint, "the batches in an epoch": source.traits.length}
        if not isinstance(source, BatchesSource):  # Each rank adds a batch to the step.
            data["the number of processes"] = run.strategy.world_size
        found: Description = {"data": data, "optimizers": {}, "schedulers": {}}
        for name, optimizer in run.parts.named_optimizers.items():
            found["optimizers"] |= settings_of(optimizer.param_groups, f"{name}.param_groups")
        for name, scheduler in self._schedulers.items():
            found["schedulers"] |= settings_of(scheduler.state_dict(), name)
        return found

    def _digests(self) -> Description:
        """Hash the data and the user's code on rank 0, which takes as long as reading the data."""
        run = self._run
        makers = [each._make for each in self._schedules.values() if each._make]
        made = [(type(s).__name__, getattr(s, "lr_lambdas", 0)) for s in self._schedulers.values()]
        topics = {"run": run.options | _loader_parts(getattr(run.epochs.source, "loader", None))}
        topics["schedule"] = {"the schedule": [*makers, *made]}
        if run.valid is not None:
            topics["valid"] = {"valid": _loader_parts(run.valid)["data"]}
        layers = [layer for module in run.parts.modules for layer in module.modules()]
        changing = [
            *(layer for layer in layers if next(layer.parameters(), None) is not None),
            *(part for name, part in run.parts.bare.items() if name not in run.parts.named_modules),
            *(callback for callback in run.callbacks if isinstance(callback, BuiltIn)),
            *(*run.parts.weights(), *run.parts.optimized(), *self._unlisted),
        ]
        return choose_strategy(is_patient=True).on_rank_zero(
            lambda: {
                topic: identity_of(parts, opaque=changing, stand_in=self._stand_in)
                for topic, parts in topics.items()
            }
        )

    def state_dict(self) -> dict[str, Any]:
        run = self._run
        latest = self._settings()
        # A new process matches the first digests. The latest serve a rerun in this one.
        if self._state._stopping or run.signals.received or run.limits.are_reached(self._state):
            latest |= self._digests()
        schedulers = [scheduler.state_dict() for scheduler in self._unlisted]
        limits = list(run.limits)
        return {"first": self._first, "latest": latest, "limits": limits, "schedulers": schedulers}

    def check(self, saved: Mapping[str, Any], path: Path, is_forced: bool) -> dict[str, list[str]]:
        """Return what differs from a checkpoint, by topic. Raise if that is another experiment."""
        run = self._run
        stored = saved["experiment"]
        changed = {}
        for topic in self._script.keys() & stored["first"].keys():
            now, first = self._script[topic], stored["first"][topic]
            latest = stored["latest"].get(topic, first)
            compare = changes if topic in _DIGESTS else changed_settings
            changed[topic] = compare(now, latest if self._goes_on else first, latest)
        if self._lacks_a_scheduler(saved):
            changed["lost"] = ["the state of a scheduler, which must be given to Schedule"]
        allowed: tuple[str, ...] = ()
        has_work = saved["steps_done"] < run.limits.steps and saved["epoch"] < run.limits.epochs
        if has_work and stored["limits"] != list(run.limits):
            # On an optimizer that has trained, a new scheduler starts from the old one's last rate.
            is_used = any(hasattr(each, "_opt_called") for each in run.parts.optimizers)
            allowed = _OF_THE_LENGTH[:1] if is_used else _OF_THE_LENGTH
        names = sorted(
            {name for topic in changed if topic not in allowed for name in changed[topic]}
        )
        names = run.strategy.on_rank_zero(list, names)
        if names and not (is_forced or self._goes_on):
            is_data = any(word in name for name in names for word in ("data", "valid", "sampler"))
            raise ValueError(
                f"{path} is from another experiment, with a change in: {', '.join(names)}. "
                + ("If the data is split or drawn at random, seed that. " if is_data else "")
                + 'Give Checkpoint a new folder, or resume="force" to go on under the new settings.'
            )
        return changed

    def _lacks_a_scheduler(self, saved: Mapping[str, Any]) -> bool:
        """Whether the rate is set by a scheduler whose state the checkpoint cannot give back."""
        callbacks = stateful(self._run.callbacks).values()
        if any(map(runs_user_code, callbacks)):  # That one may hold it.
            return False
        if len(self._unlisted) > len(saved["experiment"]["schedulers"]):
            return saved["experiment"]["limits"] is None
        # A scheduler marks its groups. One that the run itself makes would start afresh.
        return not self._schedules and any(
            "initial_lr" in old and "initial_lr" not in new
            for name, groups in self._script_groups.items()
            for old, new in zip(saved["parts"][name]["param_groups"], groups, strict=False)
        )

    def adopt(self, saved: Mapping[str, Any], changed: Mapping[str, list[str]]) -> None:
        """Once the checkpoint is loaded, put the script's new settings in place of its own."""
        stored = saved["experiment"]
        for scheduler, state in zip(self._unlisted, stored["schedulers"], strict=False):
            scheduler.load_state_dict(state)
        names = changed.get("optimizers", [])
        has_new_rates = any(name.endswith(".lr") for name in names)
        for name, optimizer in self._run.parts.named_optimizers.items():
            pairs = zip(optimizer.param_groups, self._script_groups[name], strict=False)
            for number, (group, script) in enumerate(pairs):
                keys = [key for key in script if f"{name}.param_groups[{number}].{key}" in names]
                if has_new_rates:
                    group.pop("initial_lr", None)
                    keys += script.keys() & {"lr", "initial_lr"}
                update_group(group, {key: script[key] for key in keys})
        if has_new_rates or any(map(changed.get, _OF_THE_LENGTH)):
            self._script_schedulers.catch_up()
            for schedule in self._schedules.values():
                schedule._build_anew(has_new_rates)
        # A rerun of the script must match, and that starts as a recipe's first run did.
        kept = [topic for topic in stored["first"] if self._goes_on or not changed.get(topic)]
        self._first = self._script | {topic: stored["first"][topic] for topic in kept}


def _loader_parts(loader: Any) -> dict[str, object]:
    """Return, by name, what decides the batches of a loader."""
    if isinstance(loader, Cycle):
        return _loader_parts(loader._loader)
    if isinstance(loader, Batches):
        names = ["batch_size", "shuffle", "drop_last"]
        data = getattr(loader._rows, "data", loader._rows)
    elif isinstance(loader, DataLoader):
        names = ["batch_size", "drop_last", "collate_fn"]
        names.append("sampler" if loader.batch_size else "batch_sampler")
        data = loader.dataset
    else:
        return {"data": loader}
    return {"data": data} | {name: getattr(loader, name) for name in names}


class _DataStandIns:
    """Gives `identity_of` what counts of data: its rows, and not where or how they are loaded.

    It reads each table and each file once.
    """

    def __init__(self) -> None:
        self._digests: dict[int, tuple[object, object]] = {}  # Holding a value reserves its id.

    def __call__(self, value: Any) -> object:
        if isinstance(value, str | PurePath):  # A folder may move.
            return os.path.basename(value) if os.path.isabs(value) else value
        if isinstance(value, Loop | State):  # A step may refer to its own recipe.
            return None
        if isinstance(value, Batches | DataLoader | Cycle):
            return _loader_parts(value)
        if isinstance(value, CachedDataset):
            return value.dataset, value.transform
        if isinstance(value, np.memmap):  # It may be far larger than a run reads.
            return value.shape
        if isinstance(value, Rows):
            items = value._items if value._decode is None else self._digest(value)
            return items, value._options()
        if type(value) is getattr(sys.modules.get("datasets"), "Dataset", None):
            return self._digest(value), value.format
        if isinstance(value, Windows) or frames.is_tabular(value):
            return self._digest(value)
        return value

    def _digest(self, data: Any) -> object:
        if id(data) not in self._digests:
            digest = xxhash.xxh3_128()
            for table in _tables(data):
                digest.update(row_keys(table, slice(0, len(table))).tobytes())
            self._digests[id(data)] = data, digest.hexdigest()
        return self._digests[id(data)][1]


def _tables(data: Any) -> Iterable[Any]:
    """Yield the rows of a frame, of files or of a Hugging Face Dataset, a few at a time."""
    if isinstance(data, Rows):
        return [list(map(data._content, data._items))] if len(data) else []
    if isinstance(data, Windows):
        windows: Iterable[Any] = data.windows(None)
        return (window.data for window in windows)
    starts = range(0, len(data), _HASHED_ROWS)
    if not frames.is_tabular(data):
        return (data.with_format("arrow")[start : start + _HASHED_ROWS] for start in starts)
    return (frames.wrap(data)[start : start + _HASHED_ROWS].to_native() for start in starts)
