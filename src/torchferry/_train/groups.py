"""`Groups`: the parameter groups that a run gives to its optimizer, so that a resume has them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


class Groups:
    """The groups of one optimizer. A weight is stored as its number among all of the run's."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._first = self.sizes()
        self._added_at_start = self._is_restored = False

    def sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]

    def state_dict(self, weights: Sequence[Tensor]) -> dict[str, Any]:
        numbers = {id(weight): number for number, weight in enumerate(weights)}
        now = [[numbers[id(w)] for w in group["params"]] for group in self._optimizer.param_groups]
        return {"first": self._first, "now": now, "added_at_start": self._added_at_start}

    def can_restore(self, state: Mapping[str, Any] | None) -> bool:
        """Whether the script starts from the groups that the saved run started from."""
        return state is not None and state["first"] == self._first

    def restore(self, state: Mapping[str, Any], weights: Sequence[Tensor]) -> None:
        """Only the weights: the optimizer's own state has each group's settings."""
        if self.sizes() != list(map(len, state["now"])):
            self._optimizer.param_groups[:] = [
                {**self._optimizer.defaults, "params": [weights[number] for number in numbers]}
                for numbers in state["now"]
            ]
            self._is_restored = True
        self._first, self._added_at_start = state["first"], state["added_at_start"]

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around `on_run_start`, which may add its groups again. Those saved take their place."""
        groups, saved = self._optimizer.param_groups, []
        if self._added_at_start and self._is_restored:
            saved, groups[len(self._first) :] = groups[len(self._first) :], []
        count, self._is_restored = len(groups), False
        try:
            yield
        finally:
            groups, held = self._optimizer.param_groups, {id(w) for g in saved for w in g["params"]}
            self._added_at_start |= len(groups) > count
            new = [g for g in groups[count:] if held.isdisjoint(map(id, g["params"]))]
            groups[count:] = saved + new
