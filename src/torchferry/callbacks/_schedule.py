"""Step a learning-rate scheduler."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from torchferry._train.hooks import BuiltIn
from torchferry._train.optimizer import groups_of, initial_rates, learning_rates, update_group
from torchferry._train.settings import changed_settings, copy_group, replaying, settings_of
from torchferry._train.state import Run, State, run_of
from torchferry.callbacks._monitor import Monitor

Rates = Sequence[Mapping[str, float]]
"""The `lr`, and any `initial_lr`, of each parameter group."""

# For each optimizer, the rates that the last run's function found, and those that the run left.
_last_run: WeakKeyDictionary[Optimizer, tuple[Rates, list[float]]] = WeakKeyDictionary()


class Schedule(BuiltIn):
    """Step `scheduler` after `every` "step" or "epoch". An update that was skipped is no step.

    `scheduler` is one of torch's or timm's, or a function that builds one. The function is called
    when the run starts, with the number of times that its scheduler will be stepped, and `every`
    is then "step" by default. A resumed run of another length goes on as if it had always had it.

    `monitor` names the metric that a plateau scheduler is given. With `every="step"` it is then
    stepped whenever that metric has a new value.
    """

    _count = 0  # How often the scheduler has been stepped.
    # These are for a function, which is called anew in each run.
    _make: Callable[[int], Any] | None = None
    _span: tuple[int, int] | None = None  # The steps or epochs between which its scheduler runs.
    _number: int | None = None  # Of its optimizer, among the run's.
    _rates: Rates = ()  # Those that it first saw.
    _loaded: Mapping[str, Any] | None = None  # The state that its next scheduler goes on from.

    def __init__(
        self, scheduler: Any, *, every: str | None = None, monitor: str | None = None
    ) -> None:
        self.scheduler: Any = None
        if not _is_scheduler(scheduler):
            if isinstance(scheduler, type) or not callable(scheduler):
                raise TypeError(
                    f"Schedule takes a scheduler, not a {type(scheduler).__name__}. Or give a "
                    "function that builds one: lambda total_steps: ..."
                )
            self._make = scheduler
            every = "step" if every is None else every
        if every is None:
            raise TypeError('Say when to step this scheduler: every="step" or every="epoch".')
        if every not in ("step", "epoch"):
            raise ValueError(f'every must be "step" or "epoch", not {every!r}.')
        self._each_step = every == "step"
        self._monitor = None if monitor is None else Monitor(monitor)
        if self._make is None:
            _check_scheduler(scheduler, every, monitor)
            self.scheduler = scheduler

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if builder := vars(self).pop("_builder", None):  # Pickled by an earlier release.
            vars(self).update(_make=builder._make, _number=builder.number, _rates=builder._rates)

    @property
    def _every(self) -> str:
        return "step" if self._each_step else "epoch"

    def _before_resume(self, state: State) -> None:
        if self._make is None:
            return
        if state.steps_done:  # A recipe goes on.
            self._loaded = self.state_dict() if self._span else None
            return
        self._count = 0
        self._span = self._loaded = self._number = None
        for optimizer in run_of(state).parts.optimizers:
            _rewind(optimizer)
        if self._monitor is not None:
            self._monitor.last_step = None

    def _build_anew(self, has_new_rates: bool) -> None:
        """Forget the loaded scheduler, which is of another function or of other rates."""
        self._loaded = None
        if has_new_rates:
            self._rates = ()

    def on_run_start(self, state: State) -> None:
        if self._monitor is not None:
            self._monitor.check(state)
        if self._make is not None:
            run_of(state).after_start.append(self._build)

    def _build(self, state: State) -> None:
        """Build the scheduler, and bring it to where the run is: by its state, or step by step."""
        run = run_of(state)
        start, end = span = self._plan(state)
        is_unchanged = self._loaded is not None and span == self._span
        # A plateau scheduler cannot be stepped again without the values that it was given.
        if self._span and (is_unchanged or self._monitor is not None):
            groups = groups_of(run.parts.optimizers)
            reached = list(map(copy_group, groups))
            self._call_function(end - start, run)
            for group, settings in zip(groups, reached, strict=True):
                update_group(group, settings)
            if self._loaded is not None:
                self._check_earlier_settings(self._loaded.get("settings") or {})
                self._load_scheduler(self._loaded)
        else:
            if self._number is not None and len(schedules_of(self._number, run)) > 1:
                raise ValueError(
                    "This run has another length or schedule than before, which cannot be rebuilt, "
                    "since another Schedule changes the same optimizer. Keep them, or use one "
                    "Schedule with a SequentialLR or ChainedScheduler."
                )
            self._call_function(end - start, run)
            with replaying():
                for count in range(1, self._count + 1):
                    self._step_scheduler(count)
        self._span = span
        self._loaded = None

    def _plan(self, state: State) -> tuple[int, int]:
        """Return the steps or epochs between which the scheduler is to run."""
        run = run_of(state)
        totals = run.epochs.totals(run.limits, state.epoch, state.steps_done)
        now = state.steps_done if self._each_step else state.epoch
        total = totals.steps if self._each_step else totals.epochs
        if total == math.inf:
            raise ValueError(
                f"Schedule cannot tell how many {self._every}s this run will have, since the "
                f"number of batches in an epoch is unknown. Limit the run by {self._every}s= "
                "alone, or pass columns or a Dataset."
            )
        start, end = self._span or (now, int(total))
        return start, int(total) if total > now else end  # With no step to come, nothing changes.

    def _call_function(self, total: int, run: Run) -> None:
        """Make a new scheduler, from the rates that the function first saw."""
        assert self._make is not None
        optimizers = run.parts.optimizers
        if self._number is not None:
            groups = optimizers[self._number].param_groups
            for group, rates in zip(groups, self._rates, strict=False):
                group.pop("initial_lr", None)
                update_group(group, rates)
        before = [list(map(_rates_of, optimizer.param_groups)) for optimizer in optimizers]
        scheduler = self._make(max(total, 1))  # Many schedulers divide by it.
        if not _is_scheduler(scheduler):
            raise TypeError(
                f"The function of Schedule returned a {type(scheduler).__name__}. It takes the "
                "number of steps and returns a scheduler."
            )
        self._number = _number_of(scheduler, optimizers)
        if self._number is None:
            raise ValueError(
                f"The {type(scheduler).__name__} of Schedule is not on one of this run's "
                "optimizers. Build it on the one that trains, and in a Recipe put that in parts=."
            )
        self._rates = before[self._number]
        run.cleanup.callback(_note_last_run, optimizers[self._number], self._rates)
        _check_ratios(self._rates, optimizers[self._number], scheduler)
        _check_scheduler(scheduler, self._every, self._monitor.name if self._monitor else None)
        self.scheduler = scheduler

    def _check_earlier_settings(self, first: dict[str, Any]) -> None:
        """Checkpoints of earlier releases know a function only by its scheduler's settings."""
        now = settings_of(self.scheduler.state_dict(), type(self.scheduler).__name__)
        if self._monitor is None and (names := changed_settings(now, first, {})):
            raise ValueError(
                f"The checkpoint is from another experiment, with a change in: {', '.join(names)}. "
                "Give Checkpoint a new folder, or build the scheduler as before."
            )

    def on_batch_end(self, state: State) -> None:
        if not self._each_step:
            return
        if self._monitor is not None:
            if (value := self._monitor.poll(state)) is not None:
                self._advance(value)
        elif not run_of(state).last_step.is_skipped:
            self._advance()

    def on_epoch_end(self, state: State) -> None:
        if self._monitor is not None:
            value = self._monitor.poll(state, is_epoch_end=True, accept_old=not self._each_step)
            if value is not None:
                self._advance(value)
        elif not self._each_step:
            self._advance()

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
        self._step_scheduler(self._count, *metric)

    def _step_scheduler(self, count: int, *metric: float) -> None:
        """Make step number `count`, from 1. torch's schedulers count, and timm's are told."""
        if not _is_timm(self.scheduler):
            self.scheduler.step(*metric)
        elif self._each_step:
            self.scheduler.step_update(count, *metric)
        else:
            self.scheduler.step(count, *metric)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return dict(self._loaded)
        state: dict[str, Any] = {"count": self._count}
        state["last_step"] = self._monitor and self._monitor.last_step
        if self._make is not None:
            state |= {"span": self._span, "optimizer": self._number, "rates": list(self._rates)}
        if self.scheduler is not None:
            state["scheduler"] = self.scheduler.state_dict()
        if (inner := _inner_plateau(self.scheduler)) is not None:
            state["plateau"] = inner.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._make is not None and "span" not in state:
            raise ValueError(
                "The checkpoint's Schedule was given a scheduler, and this one a function. Give "
                "Checkpoint a new folder, or build the scheduler as before."
            )
        self._count = state.get("count", 0)
        if self._monitor is not None:
            self._monitor.last_step = state["last_step"]
        if self._make is None:
            self._load_scheduler(state)
        else:
            self._span = state["span"]
            self._number = state["optimizer"]
            self._rates = state["rates"]
            self._loaded = state

    def _load_scheduler(self, state: Mapping[str, Any]) -> None:
        self.scheduler.load_state_dict(state["scheduler"])
        if (inner := _inner_plateau(self.scheduler)) is not None and "plateau" in state:
            inner.load_state_dict(state["plateau"])

    def _optimizer_number(self, run: Run) -> int | None:
        return self._number if self._make else _number_of(self.scheduler, run.parts.optimizers)


def schedules_of(number: int, run: Run) -> list[Schedule]:
    """Return the schedules of the run's optimizer `number`. A function counts once it is called."""
    schedules = [callback for callback in run.callbacks if isinstance(callback, Schedule)]
    return [schedule for schedule in schedules if schedule._optimizer_number(run) == number]


def _check_scheduler(scheduler: Any, every: str, monitor: str | None) -> None:
    name = type(scheduler).__name__
    library = type(scheduler).__module__.partition(".")[0]
    is_plateau = isinstance(scheduler, ReduceLROnPlateau) or _inner_plateau(scheduler) is not None
    if is_plateau and not monitor:
        raise ValueError('A plateau scheduler needs a metric, as in monitor="valid_loss".')
    if monitor and not is_plateau and library in ("torch", "timm"):
        raise ValueError(f"{name} takes no metric. Drop monitor=.")
    if (inner := _inner_plateau(scheduler)) is not None:
        if inner.mode == "max" and monitor and monitor.endswith("loss"):
            raise ValueError(f'This {name} waits for {monitor} to rise. Build it with mode="min".')
        if every == "step":
            raise ValueError(f'{name} counts in epochs only. Use every="epoch".')
    if _is_timm(scheduler) and hasattr(scheduler, "t_in_epochs"):
        unit = "epoch" if scheduler.t_in_epochs else "step"
        if every != unit:
            raise ValueError(
                f"This {name} has t_in_epochs={scheduler.t_in_epochs}, so it would ignore "
                f'every="{every}". Use every="{unit}", or change t_in_epochs.'
            )


def _is_timm(scheduler: object) -> bool:
    return hasattr(scheduler, "step_update")


def _inner_plateau(scheduler: object) -> ReduceLROnPlateau | None:
    """Return torch's plateau scheduler within timm's, whose own state leaves it out."""
    inner = getattr(scheduler, "lr_scheduler", None)
    return inner if _is_timm(scheduler) and isinstance(inner, ReduceLROnPlateau) else None


def _is_scheduler(value: object) -> bool:
    return hasattr(value, "step") and hasattr(value, "state_dict") and not isinstance(value, type)


def _note_last_run(optimizer: Optimizer, found: Rates) -> None:
    _last_run[optimizer] = found, learning_rates([optimizer])


def _rewind(optimizer: Optimizer) -> None:
    """Take back what the last run's schedule did to the rates, but keep any set since then."""
    rates = _last_run.pop(optimizer, ((), ()))
    for group, found, left in zip(optimizer.param_groups, *rates, strict=False):
        group.pop("initial_lr", None)
        if float(group["lr"]) == left:
            update_group(group, found)


def _check_ratios(before: Rates, optimizer: Optimizer, scheduler: object) -> None:
    rates = [group.get("initial_lr", group.get("lr")) for group in before]
    if len(set(rates)) > 1 and len(set(initial_rates([optimizer]))) == 1:
        raise ValueError(
            f"The optimizer's groups have the rates {rates}, but {type(scheduler).__name__} gives "
            "them all the same one. Give it a list with a rate for each, as in max_lr=[...]."
        )


def _number_of(scheduler: object, optimizers: Sequence[Optimizer]) -> int | None:
    """Return the index of the scheduler's optimizer, or of one that shares its groups."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    return next((n for n, each in enumerate(optimizers) if each.param_groups is groups), None)


def _rates_of(group: Mapping[str, Any]) -> dict[str, float]:
    return {key: float(group[key]) for key in ("lr", "initial_lr") if group.get(key) is not None}
