"""Watch one metric, and notice each new value of it once."""

import difflib
import math
import warnings
from collections.abc import Iterable

from torchferry._train.means import is_number
from torchferry._train.state import State, run_of


class Monitor:
    """A metric from evaluation is new whenever that runs. Any other is new at each epoch's end."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f'Name the metric to watch, as in "valid_loss", not {name!r}.')
        self.name = name
        self.last_step: int | None = None

    def check(self, state: State) -> None:
        """Refuse before the run a name that looks like a slip."""
        expected = run_of(state).expected_metrics
        if expected is None or any(f"{self.name}_".startswith(f"{n}_") for n in expected.names):
            return
        is_part = expected.loss_may_add and not self.name.startswith("val_")
        if not is_part or (self.name.startswith("valid_") and "valid_loss" not in expected.names):
            raise self._unknown(expected.names)

    def poll(
        self,
        state: State,
        *,
        is_epoch_end: bool = False,
        is_run_end: bool = False,
        accept_old: bool = False,
    ) -> float | None:
        """The value, if it is new. It is rank 0's, so that all ranks act alike on it.

        With `accept_old`, a value from earlier in the epoch counts, if it has not been seen.
        """
        run, step = run_of(state), state.steps_done
        if self.name in run.evaluated:
            is_new = accept_old or run.evaluated[self.name] == step
            step = run.evaluated[self.name]
        else:
            # Part of an epoch is too noisy to compete with whole ones, but is better than nothing.
            is_new = is_epoch_end or (is_run_end and not state.epoch)
        if self.name not in state.metrics:
            has_evaluated = self.name.startswith("valid_") and step in run.evaluated.values()
            if (is_epoch_end or has_evaluated or (is_run_end and step)) and run.has_evaluated():
                raise self._unknown(state.metrics)
            return None
        if not is_new or self.last_step == step:
            return None
        self.last_step = step
        value = state.metrics[self.name]
        if not is_number(value):
            raise TypeError(f"The metric {self.name!r} is not one number, so it cannot be watched.")
        number = run.strategy.broadcast(lambda: float(value))
        if math.isnan(number):
            warnings.warn(
                f"The watched metric {self.name!r} is NaN, which never counts as an improvement. "
                "Look for NaN in the data that it is computed on.",
                RuntimeWarning,
                stacklevel=2,
            )
        return number

    def _unknown(self, names: Iterable[str]) -> ValueError:
        names = list(names)
        close = difflib.get_close_matches(self.name, names, n=1)
        fix = f"Did you mean {close[0]!r}?" if close else "Watch one of those."
        if self.name.startswith("valid_") and not any(name.startswith("valid_") for name in names):
            fix = "Give valid= to fit, or add an Evaluate callback."
        return ValueError(f"There is no metric {self.name!r}; this run has {names}. {fix}")


class Best:
    """The best value so far. NaN is never the best."""

    def __init__(self, name: str, mode: str | None, margin: float = 0.0) -> None:
        if mode is None and name.endswith("loss"):
            mode = "min"
        if mode not in ("min", "max"):
            raise ValueError(
                f'Say which {name!r} is better: mode="min" or mode="max", not {mode!r}.'
            )
        self._sign, self._margin = (1 if mode == "min" else -1), margin
        self.value: float | None = None

    def is_beaten_by(self, value: float) -> bool:
        if math.isnan(value) or self.value is None:
            return not math.isnan(value)
        return self._sign * value < self._sign * self.value - self._margin
