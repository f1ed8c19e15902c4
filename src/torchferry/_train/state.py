"""`State`, which every callback gets, and `Run`, through which ours reach the loop."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torchferry._data.pipeline import InputPipeline
from torchferry._data.source import Stateful
from torchferry._strategy import Strategy, choose_strategy
from torchferry._train.evaluations import Evaluations
from torchferry._train.limits import Totals
from torchferry._train.optimizer_modes import OptimizerModes
from torchferry._train.parts import Parts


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
            training loss since the one before.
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
        vars(self).update({"evaluations": [], **state})  # Older pickles have none.

    def stop(self) -> None:
        """End the run once the current step has finished."""
        self._stopping = True

    def __repr__(self) -> str:
        return f"State(epoch={self.epoch}, steps_done={self.steps_done}, metrics={self.metrics})"


class ExpectedMetrics(NamedTuple):
    """The metrics that a run will have. A loss that is a mapping adds names at its first call."""

    names: list[str]
    loss_may_add: bool


class Run(Stateful, Protocol):
    """All that a callback can know or ask of the loop. Its `state_dict` is a whole checkpoint."""

    strategy: Strategy
    parts: Parts
    optimizer_modes: OptimizerModes
    pipeline: InputPipeline
    progress: bool | None
    callbacks: list[Any]
    evaluations: Evaluations
    expected_metrics: ExpectedMetrics | None
    rows: int  # This rank's rows in the last step.
    weight: float  # What that step counts for in means: its rows, unless the step says otherwise.
    is_skipped: bool  # Whether it made no update: for an overflow, or for want of any label.
    evaluated: dict[str, int]  # The step at which an evaluation last set each metric.
    epoch_metrics: list[str]  # Those that callbacks compute over an epoch's training batches.
    wants_grad_norm: bool  # A callback sets it, and each step then sets the next two.
    learning_rates: list[float]  # Each parameter group's, as the last step began.
    grad_norm: float | None  # Of all the last step's gradients together, before clipping.
    # Each is called with the detached output and the target of each batch or piece: by the step of
    # `fit`, or by the loop with what a user's step returns.
    output_listeners: list[Callable[[Any, Any], None]]
    pending_event: str | None  # One that a signal cut short, and that a resume must repeat.

    @property
    def is_mid_epoch(self) -> bool:
        """Whether an epoch has started and not ended."""

    def epoch_means(self) -> list[str]:
        """The metrics that sum up an epoch: the means of the step's output, and `epoch_metrics`."""

    def totals(self) -> Totals:
        """How long the run will be."""

    def has_evaluated(self) -> bool:
        """Whether each evaluation has run at least once."""

    def observing(self, fn: object) -> AbstractContextManager[object]:
        """Eval mode for the run's modules and those of `fn`, no gradients, and a forked RNG."""

    def evaluate(
        self,
        step: Callable[..., Mapping[str, Any] | None],
        loader: Iterable[Any],
        pipeline: InputPipeline,
        callbacks: list[Any],
    ) -> dict[str, Any]:
        """The means over one epoch of another loader, and what the callbacks add to them."""

    def check_weights(self) -> None:
        """Raise if the run is in a state that no checkpoint should hold."""


class _NoRun:
    """Stands in for the loop, where a user calls a callback's methods from a loop of their own."""

    def __init__(self) -> None:
        self.rows, self.weight, self.is_skipped = 0, 0.0, False
        self.strategy = choose_strategy()
        self.evaluated: dict[str, int] = {}
        self.epoch_metrics: list[str] = []
        self.optimizer_modes = OptimizerModes(())

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("This callback works only inside fit or Recipe.run.")


def run_of(state: State) -> Run:
    return state._running or _NoRun()
