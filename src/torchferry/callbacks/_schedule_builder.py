"""`Builder`: builds a scheduler from a function, on every resume as it did the first time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchferry.callbacks._schedulers import is_scheduler

_RATES = ("lr", "initial_lr")


class Builder:
    """Schedulers start from their optimizer's rates and then change them, so it keeps the first."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make
        self.number: int | None = None  # Of the optimizer, among the run's.
        self._rates: list[dict[str, float]] = []

    def build(self, total: int, optimizers: Sequence[Optimizer]) -> Any:
        if self.number is not None:
            groups = optimizers[self.number].param_groups
            for group, rates in zip(groups, self._rates, strict=False):
                group.pop("initial_lr", None)
                _update(group, rates)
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
        return scheduler

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.number, "rates": self._rates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.number, self._rates = state["optimizer"], state["rates"]


def number_of(scheduler: object, optimizers: Sequence[Optimizer]) -> int | None:
    """By its groups, which an optimizer's wrapper shares."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    return next((n for n, each in enumerate(optimizers) if each.param_groups is groups), None)


@contextmanager
def keeping_groups(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Put back the rates, momenta and other settings of all groups."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    saved = [group | _rates_of(group, ["lr"]) for group in groups]
    try:
        yield
    finally:
        for group, settings in zip(groups, saved, strict=True):
            _update(group, settings)


def _rates_of(group: Mapping[str, Any], keys: Sequence[str] = _RATES) -> dict[str, float]:
    return {key: float(group[key]) for key in keys if group.get(key) is not None}


def _update(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if key == "lr" and isinstance(group[key], Tensor):  # A compiled step may hold it.
            group[key].fill_(value)
        else:
            group[key] = value
