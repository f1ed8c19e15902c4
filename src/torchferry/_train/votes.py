"""How the ranks of a run agree to stop, and draw different random numbers."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchferry import rng
from torchferry._strategy.group import combine, common_seed, rank
from torchferry._train.signals import Signals
from torchferry._train.state import State

_VOTE_SECONDS = 0.1
_LONGEST_GAP = 64


class Ranks:
    """Where only a signal can stop one rank alone, quick steps vote about ten times a second."""

    def __init__(self, every_step: bool) -> None:
        self._every_step = every_step
        self._random: dict[str, Any] | None = None
        self._gap, self._waited, self._since = 1, 0, time.monotonic()

    def vote(self, state: State, signals: Signals, *, now: bool) -> bool:
        """Share stops and signals, if a vote is due. Return whether all ranks have a signal."""
        self._waited += 1
        if not (now or self._every_step or state._stopping or self._waited >= self._gap):
            return False
        pace = (time.monotonic() - self._since) / self._waited
        stop, number, pace = combine([state._stopping, signals.received, pace], largest=True)
        state._stopping, signals.received = bool(stop), signals.received or int(number)
        affordable = int(_VOTE_SECONDS / max(pace, 1e-6))
        self._gap = max(min(affordable, 2 * self._gap, _LONGEST_GAP), 1)
        self._waited, self._since = 0, time.monotonic()
        return bool(number)

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Give each rank its own stream for the run. Afterwards, what was alike is alike again."""
        seed = common_seed()
        with rng.fork():
            if self._random is None:
                rng.seed(seed + rank())
            else:
                rng.restore(self._random)
            try:
                yield
            finally:
                self._random = rng.state()
