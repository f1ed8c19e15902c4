"""Watch one metric, and notice each new value of it once."""

import difflib
import math
import warnings
from collections.abc import Iterable

from torchferry._train.hooks import runs_user_code
from torchferry._train.means import is_number
from torchferry._train.periodic import Periodic
from torchferry._train.state import State, run_of
from torchferry._train.supervised import is_torch_loss


class Monitor:
    """A metric from evaluation is new whenever that runs. Any other is new at each epoch's end."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f'Name the metric to watch, as in "valid_loss", not {name!r}.')
        self.name = name
        self.last_step: int | None = None

    def check(self, state: State) -> None:
        """Raise before the first step, if the run is known not to have this metric."""
        run = run_of(state)
        added = [None if runs_user_code(each) else each._added_metrics() for each in run.callbacks]
        if run.loss is None or None in added:
            return
        names = ["loss", *(name for each in added for name in each or ())]
        # A metric that gives a mapping has its keys appended to its name.
        if any(f"{self.name}_".startswith(f"{name}_") for name in names):
            return
        # A loss of the user's may have named parts, but none is taken to be a validation metric.
        slips = ("val_",) if "valid_loss" in names else ("val_", "valid_")
        if is_torch_loss(run.loss) or self.name.startswith(slips):
            raise self._unknown(names)

    def poll(
        self,
        state: State,
        *,
        is_epoch_end: bool = False,
        is_run_end: bool = False,
        accept_old: bool = False,
    ) -> float | None:
        """Return the value, if it is new. It is rank 0's, so that all ranks act alike on it.

        With `accept_old`, a value from earlier in the epoch counts, if it has not been seen.
        """
        run = run_of(state)
        evaluated = run.evaluations.steps
        step = evaluated.get(self.name, state.steps_done)
        if self.name in evaluated:
            is_new = accept_old or step == state.steps_done
        else:
            # Part of an epoch is too noisy to compete with whole ones, but is better than nothing.
            is_new = is_epoch_end or (is_run_end and not state.epoch)
        if self.name not in state.metrics:
            has_evaluated = self.name.startswith("valid_") and step in evaluated.values()
            may_come = any(isinstance(c, Periodic) and c._last is None for c in run.callbacks)
            if (is_epoch_end or has_evaluated or (is_run_end and step)) and not may_come:
                raise self._unknown(state.metrics)
            return None
        if not is_new or self.last_step == step:
            return None
        self.last_step = step
        value = state.metrics[self.name]
        if not is_number(value):
            raise TypeError(f"The metric {self.name!r} is not one number, so it cannot be watched.")
        number = run.strategy.on_rank_zero(float, value)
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
        self._sign = 1 if mode == "min" else -1
        self._margin = margin
        self.value: float | None = None

    def is_beaten_by(self, value: float) -> bool:
        if math.isnan(value) or self.value is None:
            return not math.isnan(value)
        return self._sign * value < self._sign * self.value - self._margin
