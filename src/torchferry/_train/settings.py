"""The settings of optimizers and schedulers, and how to go on under new ones."""

import copy
import warnings
from collections.abc import Callable, Mapping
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


def step_again(step: Callable[[int], object], count: int) -> None:
    """Call `step(1)` to `step(count)`, without torch's warning that the optimizer made no step."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for number in range(1, count + 1):
            step(number)


class ScriptScheduler:
    """A scheduler with the state and the rates that the script gave it, before a resume."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._state = copy.deepcopy(scheduler.state_dict())
        is_torch = isinstance(scheduler, LRScheduler)
        self._counts_steps = is_torch and not isinstance(scheduler, ReduceLROnPlateau)
        groups = scheduler.optimizer.param_groups if self._counts_steps else ()
        self._groups = list(map(copy_group, groups))

    def catch_up(self) -> None:
        """Replace the loaded state by the script's, stepped as often as the loaded one was."""
        scheduler = self._scheduler
        loaded = scheduler.state_dict()
        scheduler.load_state_dict(self._state)
        if self._counts_steps:
            for group, script in zip(scheduler.optimizer.param_groups, self._groups, strict=False):
                update_group(group, script)
            step_again(lambda _: scheduler.step(), _steps_in(loaded) - _steps_in(self._state))


def _steps_in(state: Mapping[str, Any]) -> int:
    steps: int = (
        state["last_epoch"] if "last_epoch" in state else _steps_in(state["_schedulers"][0])
    )
    return steps
