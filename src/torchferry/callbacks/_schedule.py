"""Step a learning-rate scheduler."""

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from torchferry._train.hooks import BuiltIn
from torchferry._train.settings import Settings, settings_of, warn_overridden
from torchferry._train.state import State, run_of
from torchferry.callbacks._monitor import Monitor


class Schedule(BuiltIn):
    """Step `scheduler` after `every` "step" or "epoch". An update that was skipped is no step.

    `monitor` names the metric that a plateau scheduler is given. With `every="step"` it is then
    stepped whenever that metric has a new value.
    """

    _script: Settings | None = None  # The scheduler's settings as it was given,
    _first: Settings | None = None  # and as the saved run began.

    def __init__(self, scheduler: Any, *, every: str, monitor: str | None = None) -> None:
        if not hasattr(scheduler, "step") or not hasattr(scheduler, "state_dict"):
            raise TypeError(f"Schedule takes a scheduler, not a {type(scheduler).__name__}.")
        if every not in ("step", "epoch"):
            raise ValueError(f'every must be "step" or "epoch", not {every!r}.')
        is_plateau = isinstance(scheduler, ReduceLROnPlateau)
        if is_plateau and monitor is None:
            raise ValueError('A plateau scheduler needs a metric, as in monitor="valid_loss".')
        if (
            monitor is not None
            and not is_plateau
            and type(scheduler).__module__.startswith("torch.")
        ):
            raise ValueError(f"{type(scheduler).__name__} takes no metric. Drop monitor=.")
        self.scheduler, self._each_step = scheduler, every == "step"
        self._monitor = None if monitor is None else Monitor(monitor)
        self._script = self._first = self._settings()

    def _settings(self) -> Settings:
        return settings_of(self.scheduler.state_dict(), type(self.scheduler).__name__)

    def on_run_start(self, state: State) -> None:
        if self._monitor is not None:
            self._monitor.check(state)

    def on_batch_end(self, state: State) -> None:
        if not self._each_step:
            return
        if self._monitor is not None:
            self._feed(self._monitor.poll(state))
        elif not run_of(state).is_skipped:
            self.scheduler.step()

    def on_epoch_end(self, state: State) -> None:
        if self._monitor is not None:
            self._feed(self._monitor.poll(state, is_epoch_end=True, accept_old=not self._each_step))
        elif not self._each_step:
            self.scheduler.step()

    def _feed(self, value: float | None) -> None:
        if value is not None:
            self.scheduler.step(value)

    def state_dict(self) -> dict[str, Any]:
        last_step = self._monitor and self._monitor.last_step
        scheduler = self.scheduler.state_dict()
        return {"scheduler": scheduler, "last_step": last_step, "settings": self._first}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scheduler.load_state_dict(state["scheduler"])
        warn_overridden(self._script or {}, state.get("settings") or {}, self._settings())
        self._first = state.get("settings") or self._first
        if self._monitor is not None:
            self._monitor.last_step = state["last_step"]
