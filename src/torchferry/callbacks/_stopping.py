"""Stop when a metric no longer improves."""

from collections.abc import Mapping
from typing import Any

from torchferry._base.options import check_integer
from torchferry._train.hooks import BuiltIn
from torchferry._train.state import State, run_of
from torchferry.callbacks._best_weights import BestWeights
from torchferry.callbacks._monitor import Best, Monitor


class EarlyStopping(BuiltIn):
    """Stop once `patience` values of `monitor` in a row have not beaten the best by `min_delta`.

    With `restore`, the models have their best weights when the run ends, however it ends. The
    count is saved, so a rerun of a stopped run trains no further. Frozen weights are not copied
    until they are thawed.
    """

    def __init__(
        self,
        monitor: str = "valid_loss",
        *,
        patience: int,
        mode: str | None = None,
        restore: bool = True,
        min_delta: float = 0.0,
    ) -> None:
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be 0 or more, not {min_delta!r}.")
        self._monitor, self._best = Monitor(monitor), Best(monitor, mode, min_delta)
        self._patience = max(check_integer("patience", patience, least=0), 1)
        self._restore = restore
        self._misses = 0
        self._copy = BestWeights()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_copy" not in state:  # Pickled by the first release.
            state["_copy"] = BestWeights(state.pop("_weights"), state.pop("_loose"))
        vars(self).update(state)

    def on_run_start(self, state: State) -> None:
        self._monitor.check(state)
        if not state.steps_done:  # This callback may have served before.
            self._best.value = self._monitor.last_step = None
            self._misses, self._copy = 0, BestWeights()
        if self._restore:
            self._copy.open(run_of(state).parts)
        if self._misses >= self._patience:
            state.stop()

    def on_batch_start(self, state: State) -> None:
        self._copy.take_thawed()

    def on_batch_end(self, state: State) -> None:
        self._judge(state, self._monitor.poll(state))

    def on_epoch_end(self, state: State) -> None:
        self._judge(state, self._monitor.poll(state, is_epoch_end=True))

    def on_run_end(self, state: State) -> None:
        # An evaluation that only the end of the run called for may show that the last weights are
        # the best. It is not counted, since a longer run would not have made it.
        last_step = self._monitor.last_step
        final = self._monitor.poll(state, is_run_end=True)
        self._monitor.last_step = last_step
        if self._restore and (final is None or not self._best.is_beaten_by(final)):
            self._copy.restore(run_of(state).parts)
        self._copy.close()

    def _on_close(self, state: State) -> None:
        self._copy.close()

    def _judge(self, state: State, value: float | None) -> None:
        if value is None:
            return
        if self._best.is_beaten_by(value):
            self._best.value, self._misses = value, 0
            if self._restore:
                self._copy.take(run_of(state).parts)
        else:
            self._misses += 1
            if self._misses >= self._patience:
                state.stop()

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best.value,
            "misses": self._misses,
            "last_step": self._monitor.last_step,
            **self._copy.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best.value, self._misses = state["best"], state["misses"]
        self._monitor.last_step = state["last_step"]
        self._copy.load_state_dict(state)
