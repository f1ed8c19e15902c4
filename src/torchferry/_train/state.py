"""What a run has done so far."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchferry._train.recipe import Recipe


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
        self._stopping = False
        self._rows = 0  # This process's rows in the last step.
        self._skipped = False  # Whether loss scaling dropped the last update.
        self._evaluated: dict[str, int] = {}  # The step at which evaluation last set each metric.
        self._running: Recipe | None = None

    def stop(self) -> None:
        """End the run once the current step has finished."""
        self._stopping = True

    @property
    def _recipe(self) -> "Recipe":
        if self._running is None:
            raise RuntimeError("This callback works only inside fit or Recipe.run.")
        return self._running

    def __repr__(self) -> str:
        return f"State(epoch={self.epoch}, steps_done={self.steps_done}, metrics={self.metrics})"
