"""Step a learning-rate scheduler."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from torchferry._train.hooks import BuiltIn
from torchferry._train.settings import Settings, settings_of, warn_overridden
from torchferry._train.state import Run, State, run_of
from torchferry.callbacks import _schedulers
from torchferry.callbacks._monitor import Monitor
from torchferry.callbacks._schedule_builder import Builder, keeping_groups, number_of, rewind


class Schedule(BuiltIn):
    """Step `scheduler` after `every` "step" or "epoch". An update that was skipped is no step.

    `scheduler` is one of torch's or timm's, or a function that builds one. The function is called
    when the run starts, with the number of times that its scheduler will be stepped, and `every`
    is then "step" by default. A resumed run of another length goes on as if it had always had it.

    `monitor` names the metric that a plateau scheduler is given. With `every="step"` it is then
    stepped whenever that metric has a new value.
    """

    _script: Settings | None = None  # The scheduler's settings as it was given,
    _first: Settings | None = None  # and as the saved run began.
    _builder: Builder | None = None
    _count = 0  # How often the scheduler has been stepped.
    _span: tuple[int, int] | None = None  # The steps or epochs between which a built one runs.
    _loaded: Mapping[str, Any] | None = None  # A checkpoint's state, until there is a scheduler.

    def __init__(
        self, scheduler: Any, *, every: str | None = None, monitor: str | None = None
    ) -> None:
        self.scheduler: Any = None
        if not _schedulers.is_scheduler(scheduler):
            if isinstance(scheduler, type) or not callable(scheduler):
                raise TypeError(
                    f"Schedule takes a scheduler, not a {type(scheduler).__name__}. Or give a "
                    "function that builds one: lambda total_steps: ..."
                )
            self._builder, every = Builder(scheduler), "step" if every is None else every
        if every is None:
            raise TypeError('Say when to step this scheduler: every="step" or every="epoch".')
        if every not in ("step", "epoch"):
            raise ValueError(f'every must be "step" or "epoch", not {every!r}.')
        self._each_step = every == "step"
        self._monitor = None if monitor is None else Monitor(monitor)
        if self._builder is None:
            self._adopt(scheduler)

    @property
    def _every(self) -> str:
        return "step" if self._each_step else "epoch"

    def _adopt(self, scheduler: Any) -> None:
        monitor = None if self._monitor is None else self._monitor.name
        _schedulers.check_scheduler(scheduler, self._every, monitor)
        self.scheduler = scheduler
        self._script = self._first = self._settings()

    def _settings(self) -> Settings:
        return settings_of(self.scheduler.state_dict(), type(self.scheduler).__name__)

    def _on_setup(self, state: State) -> None:
        if self._builder is None:
            return
        if state.steps_done:  # A recipe goes on.
            self._loaded = self.state_dict() if self._span else None
            return
        self._count, self._span, self._loaded = 0, None, None
        self._builder.number = None
        for optimizer in run_of(state).parts.optimizers:
            rewind(optimizer)
        if self._monitor is not None:
            self._monitor.last_step = None

    def on_run_start(self, state: State) -> None:
        if self._monitor is not None:
            self._monitor.check(state)

    def _on_ready(self, state: State) -> None:
        if self._builder is None:
            return
        run, optimizers = run_of(state), run_of(state).parts.optimizers
        now, end = state.steps_done if self._each_step else state.epoch, self._end(run)
        start, old_end = self._span or (now, end)
        end = end if end > now else old_end  # With no step to come, nothing changes.
        if self._loaded is None:
            self._adopt(self._builder.build(end - start, optimizers))
        elif end == old_end or self._monitor is not None:
            with keeping_groups(optimizers):
                self._adopt(self._builder.build(end - start, optimizers))
            self._load_scheduler(self._loaded)
        else:
            self._replay(self._builder, end - start, run)
        self._builder.note_rates()
        self._span, self._loaded = (start, end), None

    def _end(self, run: Run) -> int:
        end = run.totals().steps if self._each_step else run.totals().epochs
        if end is None:
            raise ValueError(
                f"Schedule cannot tell how many {self._every}s this run will have, since the "
                f"number of batches in an epoch is unknown. Limit the run by {self._every}s= "
                "alone, or pass columns or a Dataset."
            )
        return end

    def _replay(self, builder: Builder, total: int, run: Run) -> None:
        optimizers = run.parts.optimizers
        if builder.number is not None and len(schedules_of(optimizers[builder.number], run)) > 1:
            raise ValueError(
                "This run has another length than before, but its schedule cannot be rebuilt, "
                "since another Schedule changes the same optimizer. Keep the length, or use one "
                "Schedule with a SequentialLR or ChainedScheduler."
            )
        self._adopt(builder.build(total, optimizers))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for count in range(1, self._count + 1):
                _schedulers.advance(self.scheduler, self._every, count)

    def on_batch_end(self, state: State) -> None:
        if not self._each_step:
            return
        if self._monitor is not None:
            self._feed(self._monitor.poll(state))
        elif not run_of(state).is_skipped:
            self._advance()

    def on_epoch_end(self, state: State) -> None:
        is_due = not self._each_step
        if self._monitor is not None:
            self._feed(self._monitor.poll(state, is_epoch_end=True, accept_old=is_due))
        elif is_due:
            self._advance()

    def _feed(self, value: float | None) -> None:
        if value is not None:
            self._advance(value)

    def _advance(self, *metric: float) -> None:
        if self._span and not metric and self._count >= self._span[1] - self._span[0]:
            warnings.warn(
                "The data has more batches than its length says, so the schedule has ended before "
                "the run and stays at its last rate. Correct the length, or give only steps=.",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        self._count += 1
        _schedulers.advance(self.scheduler, self._every, self._count, *metric)
        if self._builder is not None:
            self._builder.note_rates()

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return dict(self._loaded)
        last_step = self._monitor and self._monitor.last_step
        state: dict[str, Any] = {
            "last_step": last_step,
            "settings": self._first,
            "count": self._count,
        }
        if self._builder is not None:
            state |= {"span": self._span, **self._builder.state_dict()}
        return (
            state if self.scheduler is None else state | _schedulers.scheduler_state(self.scheduler)
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._builder is not None and "span" not in state:
            raise ValueError(
                "The checkpoint's Schedule was given a scheduler, and this one a function. Give "
                "Checkpoint a new folder, or build the scheduler as before."
            )
        self._count = state.get("count", 0)
        if self._monitor is not None:
            self._monitor.last_step = state["last_step"]
        if self._builder is None:
            self._load_scheduler(state)
        else:
            self._builder.load_state_dict(state)
            self._span, self._loaded = state["span"], state

    def _load_scheduler(self, state: Mapping[str, Any]) -> None:
        _schedulers.load_scheduler_state(self.scheduler, state)
        warn_overridden(self._script or {}, state.get("settings") or {}, self._settings())
        self._first = state.get("settings") or self._first

    def _optimizer_number(self, run: Run) -> int | None:
        if self._builder is not None:
            return self._builder.number
        return number_of(self.scheduler, run.parts.optimizers)


def schedules_of(optimizer: Optimizer, run: Run) -> list[Schedule]:
    """Those that are known to change this optimizer: a function's only once it has been called."""
    number = run.parts.optimizers.index(optimizer)
    schedules = [callback for callback in run.callbacks if isinstance(callback, Schedule)]
    return [schedule for schedule in schedules if schedule._optimizer_number(run) == number]
