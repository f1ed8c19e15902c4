"""What a run knows: `State` for every callback, and `Run` for the loop and our own callbacks."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torchferry._strategy import Strategy
from torchferry._strategy.ddp import Replica
from torchferry._train.epochs import Epochs, Limits
from torchferry._train.means import Evaluations, Means
from torchferry._train.parts import Parts
from torchferry._train.signals import Signals


class State:
    """The state of a run, which every callback gets. Counters count what has finished.

    Attributes:
        epoch: Finished epochs.
        epoch_batch: Finished batches of this epoch.
        steps_done: Finished steps. In `fit`, a step is one update.
        batch: The current batch, as the loader gave it. A list of them under accumulation.
        device_batch: The same, prepared and moved.
        output: What the last step returned, detached.
        metrics: The latest value of each metric. Callbacks may add their own.
        history: The numbers in `metrics` at the end of each finished epoch.
        evaluations: For each evaluation, its `step`, `epoch` and metrics, and as `loss` the mean
            training loss since the one before. There `epoch` counts from 1, and a metric with one
            of those three names becomes `metric_<name>`.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self.epoch_batch = 0
        self.steps_done = 0
        self.batch: Any = None
        self.device_batch: Any = None
        self.output: dict[str, Any] = {}
        self.metrics: dict[str, Any] = {}
        self.history: list[dict[str, Any]] = []
        self.evaluations: list[dict[str, Any]] = []
        self._stopping = False
        self._running: Run | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(State()) | state)

    def stop(self) -> None:
        """End the run once the current step has finished."""
        self._stopping = True

    def __repr__(self) -> str:
        return f"State(epoch={self.epoch}, steps_done={self.steps_done}, metrics={self.metrics})"


@dataclass(slots=True)
class StepResult:
    """What one step did on this rank."""

    output: dict[str, Any]  # Its numbers are averaged over the epoch,
    weight: float  # with this weight: the rows, or the denominator of the loss.
    rows: int
    is_skipped: bool = False  # No update was made, for an overflow or for want of any label.
    grad_norm: float | None = None  # Before clipping.
    learning_rates: Sequence[float] = ()  # Of each parameter group, as the step began.
    predictions: Sequence[tuple[Any, Any]] = ()  # The output and target of each micro-batch.


@dataclass
class Run:
    """What a loop works on, and its bookkeeping. With the `State`, it makes up a checkpoint."""

    epochs: Epochs
    callbacks: list[Any]
    progress: bool | None
    parts: Parts = field(default_factory=Parts)
    replica: Replica = field(default_factory=Replica)
    signals: Signals = field(default_factory=Signals)
    loss: Any = None  # That of `fit`. Without one, the step is the user's.
    options: dict[str, Any] = field(default_factory=dict)  # The user's, that shape the weights.
    valid: Any = None  # The loader of `fit`'s `valid`.

    # The loop keeps these.
    limits: Limits = field(default_factory=Limits)
    last_step: StepResult = field(default_factory=lambda: StepResult({}, 0.0, 0))
    means: Means = field(default_factory=Means)  # Of the steps' outputs, over this epoch.
    evaluations: Evaluations = field(default_factory=Evaluations)
    pending_event: str | None = None  # One whose evaluation was cut short, and must be repeated.
    may_be_late: bool = False  # Whether no callback needs the numbers of the step under way.
    read_ahead: Callable[[], None] = lambda: None  # Loads the next step's batches, if that is safe.
    late: list[Callable[[], None]] = field(default_factory=list)  # What waits for those numbers.

    # Callbacks set these.
    after_start: list[Callable[[State], None]] = field(default_factory=list)  # After on_run_start.
    cleanup: ExitStack = field(default_factory=ExitStack)  # Closed however the run ends.
    needs_optimizer_stats: bool = False  # Whether steps report `grad_norm` and `learning_rates`.
    prediction_listeners: list[Callable[[Any, Any], None]] = field(default_factory=list)
    training_metrics: list[str] = field(default_factory=list)  # What those listeners report.

    @functools.cached_property
    def strategy(self) -> Strategy:
        return self.epochs.shard.strategy

    @property
    def is_mid_epoch(self) -> bool:
        """Whether an epoch has started and not ended."""
        return self.epochs.cursor.is_open

    def settle(self) -> None:
        """Check and record a step whose numbers are late, if there is one."""
        late, self.late = self.late, []
        for action in late:
            action()


def run_of(state: State) -> Run:
    """Return the run that a callback was called by."""
    if state._running is None:
        raise RuntimeError("This callback works only inside fit or Recipe.run.")
    return state._running
