"""The settings of optimizers and schedulers, and how to go on under new ones."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchferry._train.optimizer import update_group

Settings = dict[str, Any]

_LEFT_OUT = ("params", "param_names", "initial_lr", "train_mode", "base_lrs", "_last_lr")


def settings_of(state: object, name: str) -> Settings:
    """Return the numbers, flags and text in `state`, and lists of them, each under its path."""
    if isinstance(state, Mapping) and all(isinstance(key, str) for key in state):
        inner = {f"{name}.{key}": item for key, item in state.items() if key not in _LEFT_OUT}
        if "initial_lr" in state:  # The rate before a scheduler changed it.
            inner[f"{name}.lr"] = state["initial_lr"]
    elif isinstance(state, list | tuple) and any(isinstance(item, Mapping) for item in state):
        inner = {f"{name}[{number}]": item for number, item in enumerate(state)}
    else:
        return {name: _plain(state)}
    return {k: v for path, item in inner.items() for k, v in settings_of(item, path).items()}


def _plain(value: object) -> object:
    if type(value) in (bool, int, str):
        return value
    if isinstance(value, Real) or (isinstance(value, Tensor) and not value.ndim):
        return float(value)
    if isinstance(value, Mapping):
        return _plain(list(value.items()))
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else None


def changed_settings(now: Settings, first: Settings, latest: Settings) -> list[str]:
    """Return the names of the settings that are neither as a run began nor as it was saved.

    What the run itself changed is its state and no setting, except for a learning rate.
    """
    changed = []
    for name, value in now.items():
        old = first.get(name), latest.get(name, first.get(name))
        if old[0] is not None and value not in old and (old[0] == old[1] or name.endswith(".lr")):
            changed.append(name)
    return changed


def copy_group(group: Mapping[str, Any]) -> Settings:
    """Return the settings of a parameter group."""
    return copy.deepcopy({key: value for key, value in group.items() if key != "params"})


@contextmanager
def replaying() -> Iterator[None]:
    """Let schedulers be stepped without torch's warning that the optimizer made no step."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        yield


class ScriptSchedulers:
    """Schedulers with the states and the rates that the script gave them, before a resume."""

    def __init__(self, schedulers: Iterable[Any]) -> None:
        self._states = [(each, copy.deepcopy(each.state_dict())) for each in schedulers]
        optimizers = [each.optimizer for each, _ in self._states if _counts_steps(each)]
        self._groups = {each: list(map(copy_group, each.param_groups)) for each in optimizers}

    def catch_up(self) -> None:
        """Replace each loaded state by the script's, stepped as often as the loaded one was."""
        # Once for each optimizer, so that the effects of several schedulers add up.
        for optimizer, groups in self._groups.items():
            for group, script in zip(optimizer.param_groups, groups, strict=False):
                update_group(group, script)
        for scheduler, state in self._states:
            loaded = scheduler.state_dict()
            scheduler.load_state_dict(state)
            if _counts_steps(scheduler):
                with replaying():
                    for _ in range(_steps_in(loaded) - _steps_in(state)):
                        scheduler.step()


def _counts_steps(scheduler: object) -> bool:
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def _steps_in(state: Mapping[str, Any]) -> int:
    steps: int = (
        state["last_epoch"] if "last_epoch" in state else _steps_in(state["_schedulers"][0])
    )
    return steps
