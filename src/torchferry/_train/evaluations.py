"""`Evaluations`: keeps `State.evaluations`, and the mean training loss between them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchferry._strategy import Strategy
from torchferry._train.means import Means, recordable

Row = dict[str, Any]
_OWN_KEYS = ("step", "epoch", "loss")


class Evaluations:
    """One row for each step at which an evaluation gave numbers, the same on all ranks."""

    def __init__(self, strategy: Strategy) -> None:
        self.rows: list[Row] = []
        self._strategy, self._loss = strategy, Means()
        # While the last row is provisional: the earlier row of its step, if there was one.
        self._undo: list[Row] | None = None

    def add_step(self, output: Mapping[str, Any], weight: float, steps_before: int) -> None:
        # Not reset sooner: the step may be evaluated again, or its evaluation forgotten.
        if self._has_row_at(steps_before):
            self._loss, self._undo = Means(), None
        if "loss" in output:
            self._loss.add({"loss": output["loss"]}, weight)

    def record(self, results: Mapping[str, Any], step: int, epoch: int, provisional: bool) -> None:
        """Every rank calls this. A provisional evaluation is one that only a run's end made."""
        found = self._strategy.broadcast(lambda: recordable(results))
        if not found:
            return
        if not provisional:
            self.forget_provisional()
        earlier = [self.rows.pop()] if self._has_row_at(step) else []
        if provisional and self._undo is None:
            self._undo = earlier
        row = earlier[0] if earlier else {"step": step, "epoch": epoch}
        metrics = {f"metric_{k}" if k in _OWN_KEYS else k: v for k, v in found.items()}
        self.rows.append(row | self._loss.values(self._strategy) | metrics)

    def forget_provisional(self) -> None:
        if self._undo is not None:
            self.rows[-1:], self._undo = self._undo, None

    def _has_row_at(self, step: int) -> bool:
        return bool(self.rows) and self.rows[-1]["step"] == step

    def own_state(self) -> dict[str, Any]:
        return {"since_evaluation": self._loss.state_dict()}

    def common_state(self) -> dict[str, Any]:
        return {"evaluations": self.rows, "evaluations_undo": self._undo}

    def load_state(self, common: Mapping[str, Any], ranks: Sequence[Mapping[str, Any]]) -> None:
        """`ranks` are the states of the saved ranks whose sums this one takes over."""
        self.rows[:], self._undo = common.get("evaluations", []), common.get("evaluations_undo")
        self._loss = Means(own.get("since_evaluation") or _epochs_loss(own) for own in ranks)


def _epochs_loss(own: Mapping[str, Any]) -> dict[str, Any]:
    """What stands in for the sums, in a checkpoint that has none."""
    is_known = own["loader"]["is_open"] and "loss" in own["means"]
    return {"loss": own["means"]["loss"]} if is_known else {}
