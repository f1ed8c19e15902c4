"""The numbers that a run records: weighted means of the steps' outputs, and its evaluations."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._convert.devices import supported
from torchferry._strategy import ALONE, Strategy

Row = dict[str, Any]


def is_number(value: object) -> bool:
    """Whether this is one real number: of Python, of NumPy, or a 0-d tensor."""
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.is_complex()
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "biuf"
    return isinstance(value, (float, int, np.floating, np.integer, np.bool_))


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the entries that are one number each, as floats."""
    return {name: float(value) for name, value in values.items() if is_number(value)}


def recordable(metrics: Mapping[str, Any]) -> Row:
    """Return the numbers, and the nested lists of numbers, such as a confusion matrix."""
    return numbers(metrics) | {name: value for name, value in metrics.items() if _is_table(value)}


def _is_table(value: object) -> bool:
    return type(value) is list and all(is_number(item) or _is_table(item) for item in value)


class Means:
    """Running weighted means by name, which start from the sum of the `saved` states."""

    def __init__(self, saved: Iterable[Mapping[str, Any]] = ()) -> None:
        self.sums: dict[str, list[Any]] = {}  # The weighted sum, and the sum of the weights.
        for state in saved:
            for name, (total, weight) in state.items():
                before = self.sums.get(name, (0.0, 0))
                self.sums[name] = [before[0] + total, before[1] + weight]

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        """Take in the numbers among `values`."""
        for name, value in values.items():
            if type(value) is not float:
                if not is_number(value):
                    continue
                if isinstance(value, Tensor) and not value.is_cpu:  # Reading it would wait.
                    value = value.to(supported(torch.float64, value.device))
                else:
                    value = float(value)
            total, before = self.sums.get(name, (0.0, 0))
            self.sums[name] = [total + value * weight if weight else total, before + weight]

    def values(self, strategy: Strategy = ALONE) -> dict[str, float]:
        """Return the means over all ranks of `strategy`."""
        sums = Means(strategy.all_gather_object(self.state_dict())).sums.items()
        return {name: total / weight if weight else math.nan for name, (total, weight) in sums}

    def state_dict(self) -> dict[str, list[float]]:
        return {name: [float(total), weight] for name, (total, weight) in self.sums.items()}


class Evaluations:
    """Writes the rows of `State.evaluations`: one for each step at which an evaluation ran.

    An evaluation that only the end of a run called for is provisional, and is forgotten if the run
    goes on.
    """

    def __init__(self) -> None:
        self.steps: dict[str, int] = {}  # The step at which an evaluation last set each metric.
        self.loss = Means()  # The training loss since the last row.
        self.undo: list[Row] | None = None  # What a provisional last row has replaced.

    def add_step(self, rows: list[Row], steps_before: int, loss: object, weight: float) -> None:
        """Take in the loss of a training step."""
        # Not reset sooner: the step may be evaluated again, or its evaluation forgotten.
        if rows and rows[-1]["step"] == steps_before:
            self.loss = Means()
            self.undo = None
        self.loss.add({"loss": loss}, weight)

    def add_row(self, rows: list[Row], row: Row, is_provisional: bool) -> None:
        """Append `row`, or merge it into the last one if that is of the same step."""
        if not is_provisional:
            self.forget_provisional(rows)
        earlier = [rows.pop()] if rows and rows[-1]["step"] == row["step"] else []
        if is_provisional and self.undo is None:
            self.undo = earlier
        rows.append(earlier[0] | row | {"epoch": earlier[0]["epoch"]} if earlier else row)

    def forget_provisional(self, rows: list[Row]) -> None:
        if self.undo is not None:
            rows[-1:] = self.undo
            self.undo = None
