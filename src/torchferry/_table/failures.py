"""`Failures`: the rows that have no result, and how many of them are too many."""

import numbers
import warnings

from torchferry._base.messages import add_note
from torchferry._strategy import Strategy

_HOPELESS_ROWS = 1000


class Failures:
    """Counts this run's failed rows. A resume tries them again, so all are counted at the end."""

    def __init__(self, max_errors: float) -> None:
        is_count = isinstance(max_errors, numbers.Integral) and not isinstance(max_errors, bool)
        is_fraction = isinstance(max_errors, float) and max_errors < 1
        if not (is_count or is_fraction) or max_errors < 0:
            raise ValueError(
                f"max_errors must be a count of rows, or a fraction below 1, not {max_errors!r}."
            )
        self._max_errors, self._is_fraction = max_errors, is_fraction
        self.total: int | None = None  # Of all rows, once that is known.
        self.are_allowed = max_errors > 0
        self.count = self._in_vain = 0
        self._first: tuple[int, Exception] | None = None

    def add(self, place: int, error: Exception, rows: int = 1) -> str:
        """The message for rows from `place` on. If they are too many, it raises the first error."""
        if self._first is None or place < self._first[0]:
            self._first = place, error
        self.count += rows
        if self.count > self._limit():
            failed = "1 row has" if self.count == 1 else f"{self.count:,} rows have"
            raise self._first_error(f"{failed} failed, and max_errors={self._max_errors}")
        return _message(error)

    def note_no_result(self) -> None:
        """Count a row that was tried and failed before any has succeeded."""
        self._in_vain += 1
        if self._in_vain >= _HOPELESS_ROWS:
            raise self._first_error(f"The first {_HOPELESS_ROWS:,} rows that were tried all failed")

    def settle(self, total: int, strategy: Strategy) -> None:
        """Raise, on every rank, if the ranks together have too many. Otherwise warn of any."""
        first = self._first and (self._first[0], _message(self._first[1]))
        found = strategy.all_gather_object((self.count, first))
        self.total, self.count = total, sum(count for count, _ in found)
        if not self.count:
            return
        place, message = min(first for _, first in found if first)
        if self.count > self._limit():
            reason = f"{self.count:,} of {total:,} rows failed, and max_errors={self._max_errors}"
            if self._first is None:
                raise RuntimeError(f"{reason}. The first was row {place}: {message}")
            raise self._first_error(reason)
        if strategy.rank == 0:
            warnings.warn(
                f"{self.count:,} of {total:,} rows failed, and have their message in the column "
                f"'error'. The first was row {place}: {message:.200}",
                RuntimeWarning,
                stacklevel=7,
            )

    def _limit(self) -> float:
        if not self._is_fraction or not self.are_allowed:
            return self._max_errors
        # The margin keeps 0.29 of 100 rows from being 28.999.
        return float("inf") if self.total is None else self._max_errors * self.total + 1e-9

    def _first_error(self, reason: str) -> Exception:
        assert self._first is not None
        place, error = self._first
        add_note(error, f"{reason}. This is the error of row {place}.")
        error.__suppress_context__ = True
        return error


def _message(error: Exception) -> str:
    return storable(f"{type(error).__name__}: {error}")


def storable(text: str) -> str:
    """A file's name need not be UTF-8, as a table's text must be."""
    return text.encode("utf-8", "backslashreplace").decode()
