"""`Builder`: builds a scheduler from a function, on every resume as it did the first time."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from torchferry._train.optimizer import groups_of, learning_rates, update_group
from torchferry._train.settings import Settings, warn_overridden

_RATES = ("lr", "initial_lr")
# For each optimizer, the rates from which a built scheduler started, and those that it set last.
_found: WeakKeyDictionary[Optimizer, list[dict[str, float]]] = WeakKeyDictionary()
_left: WeakKeyDictionary[Optimizer, list[float]] = WeakKeyDictionary()


def is_scheduler(value: object) -> bool:
    return hasattr(value, "step") and hasattr(value, "state_dict") and not isinstance(value, type)


class Builder:
    """Calls the function of a `Schedule`, always with the rates that the optimizer first had."""

    _optimizer: Optimizer

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make
        self.number: int | None = None  # Of the optimizer, among the run's.
        self._rates: list[dict[str, float]] = []

    def build(self, total: int, optimizers: Sequence[Optimizer]) -> Any:
        if self.number is not None:
            groups = optimizers[self.number].param_groups
            for group, rates in zip(groups, self._rates, strict=False):
                group.pop("initial_lr", None)
                update_group(group, rates)
        before = [list(map(_rates_of, optimizer.param_groups)) for optimizer in optimizers]
        scheduler = self._make(max(total, 1))  # Many schedulers divide by it.
        if not is_scheduler(scheduler):
            raise TypeError(
                f"The function of Schedule returned a {type(scheduler).__name__}. It takes the "
                "number of steps and returns a scheduler."
            )
        self.number = number_of(scheduler, optimizers)
        if self.number is None:
            raise ValueError(
                f"The {type(scheduler).__name__} of Schedule is not on one of this run's "
                "optimizers. Build it on the one that trains, and in a Recipe put that in parts=."
            )
        self._rates = before[self.number]
        self._optimizer = optimizers[self.number]
        _found.setdefault(self._optimizer, self._rates)
        _check_ratios(self._rates, self._optimizer, scheduler)
        return scheduler

    def note_rates(self) -> None:
        """Remember the rates that the scheduler has just set."""
        _left[self._optimizer] = learning_rates([self._optimizer])

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.number, "rates": self._rates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.number = state["optimizer"]
        self._rates = state["rates"]


def rewind(optimizer: Optimizer) -> None:
    """Take back what an earlier run's schedule did to the rates, but keep any set since then."""
    rates = zip(_found.pop(optimizer, ()), _left.pop(optimizer, ()), strict=False)
    for group, (found, left) in zip(optimizer.param_groups, rates, strict=False):
        group.pop("initial_lr", None)
        if float(group["lr"]) == left:
            update_group(group, found)


def _check_ratios(before: list[dict[str, float]], optimizer: Optimizer, scheduler: object) -> None:
    rates = [group.get("initial_lr", group.get("lr")) for group in before]
    if len(set(rates)) > 1 and len(set(_initial_rates(optimizer.param_groups).values())) == 1:
        warnings.warn(
            f"The optimizer's groups have the rates {rates}, but {type(scheduler).__name__} gives "
            "them all the same one. Give it a list with a rate for each, as in max_lr=[...].",
            RuntimeWarning,
            stacklevel=2,
        )


def number_of(scheduler: object, optimizers: Sequence[Optimizer]) -> int | None:
    """Return the index of the scheduler's optimizer, or of one that shares its groups."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    return next((n for n, each in enumerate(optimizers) if each.param_groups is groups), None)


@contextmanager
def keeping_groups(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Put back the rates, momenta and other settings of all groups."""
    groups = groups_of(optimizers)
    saved = [group | _rates_of(group, ["lr"]) for group in groups]
    loaded = _initial_rates(groups)
    try:
        yield
        warn_overridden(_initial_rates(groups), loaded, loaded)
    finally:
        for group, settings in zip(groups, saved, strict=True):
            update_group(group, settings)


def _initial_rates(groups: Sequence[Mapping[str, Any]]) -> Settings:
    return {
        f"param_groups[{number}].initial_lr": float(group["initial_lr"])
        for number, group in enumerate(groups)
        if "initial_lr" in group
    }


def _rates_of(group: Mapping[str, Any], keys: Sequence[str] = _RATES) -> dict[str, float]:
    return {key: float(group[key]) for key in keys if group.get(key) is not None}
