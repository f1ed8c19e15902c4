"""`Failures`: the rows that have no result, and how many of them are too many."""

import numbers
import warnings

from torchferry._base.messages import add_note, option

MAX_INITIAL_FAILURES = 1000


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
        self._count = self._failures_before_first_success = 0
        self._first: tuple[int, Exception] | None = None

    def add(self, row: int, error: Exception, rows: int = 1) -> None:
        """Count rows from this one on. If they are too many, raise the first error."""
        if self._first is None or row < self._first[0]:
            self._first = row, error
        self._count += rows
        if self._count > self._limit():
            failed = "1 row has" if self._count == 1 else f"{self._count:,} rows have"
            raise self._first_error(f"{failed} failed, and {self._limit_in_words()}")

    def add_initial_failure(self) -> None:
        """Count a row that was tried and failed before any has succeeded."""
        self._failures_before_first_success += 1
        if self._failures_before_first_success >= MAX_INITIAL_FAILURES:
            reason = f"The first {MAX_INITIAL_FAILURES:,} rows that were tried all failed"
            raise self._first_error(reason)

    def settle(self, total: int, failed: int, first_row: int, message: str, *, warns: bool) -> None:
        """Raise if the failed rows of all ranks together are too many. Otherwise warn of them."""
        self.total = total
        if failed > self._limit():
            reason = f"{failed:,} of {total:,} rows failed, and {self._limit_in_words()}"
            if self._first is None:
                raise RuntimeError(f"{reason}. The first was row {first_row}: {message}")
            raise self._first_error(reason)
        if warns:
            warnings.warn(
                f"{failed:,} of {total:,} rows failed, and have their message in the last column. "
                f"The first was row {first_row}: {message:.200}",
                RuntimeWarning,
                stacklevel=5,
            )

    def _limit_in_words(self) -> str:
        return f"the limit is {option('max_errors', self._max_errors)}"

    def _limit(self) -> float:
        if not self._is_fraction or not self.are_allowed:
            return self._max_errors
        # The margin keeps 0.29 of 100 rows from being 28.999.
        return float("inf") if self.total is None else self._max_errors * self.total + 1e-9

    def _first_error(self, reason: str) -> Exception:
        assert self._first is not None
        row, error = self._first
        add_note(error, f"{reason}. This is the error of row {row}, counting from 0.")
        error.__suppress_context__ = True
        return error


def message_of(error: Exception) -> str:
    return storable(f"{type(error).__name__}: {error}")


def storable(text: str) -> str:
    """A file's name need not be UTF-8, as a table's text must be."""
    return text.encode("utf-8", "backslashreplace").decode()
