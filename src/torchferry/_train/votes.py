"""`StopVote`: all-reduces the stop flag, so that every rank exits on the same step."""

import time

from torchferry._strategy import Strategy

_VOTE_SECONDS = 0.1
_LONGEST_GAP = 64


class StopVote:
    """Without `every_step` only a signal can stop one rank, so quick steps vote less often."""

    def __init__(self, strategy: Strategy, every_step: bool) -> None:
        self._strategy, self._every_step = strategy, every_step
        self._gap, self._waited, self._since = 1, 0, time.monotonic()

    def __call__(self, is_stopping: bool, signal: int, *, now: bool) -> tuple[bool, int]:
        """The stop and the signal that all ranks have agreed on. Between votes there is none."""
        self._waited += 1
        if not (now or self._every_step or is_stopping or self._waited >= self._gap):
            return False, 0
        pace = (time.monotonic() - self._since) / self._waited
        stop, number, pace = self._strategy.all_reduce([is_stopping, signal, pace], largest=True)
        affordable = int(_VOTE_SECONDS / max(pace, 1e-6))
        self._gap = max(min(affordable, 2 * self._gap, _LONGEST_GAP), 1)
        self._waited, self._since = 0, time.monotonic()
        return bool(stop), int(number)
