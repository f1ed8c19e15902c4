"""Weighted means of the numbers that steps return."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._convert.devices import supported
from torchferry._strategy import ALONE, Strategy

Sums = dict[str, list[Any]]


def is_number(value: object) -> bool:
    if isinstance(value, (Tensor, np.ndarray)):
        is_real = (
            not value.is_complex() if isinstance(value, Tensor) else value.dtype.kind in "biuf"
        )
        return value.ndim == 0 and is_real
    return isinstance(value, (float, int, np.floating, np.integer, np.bool_))


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """The entries that are one number each, as floats."""
    return {name: float(value) for name, value in values.items() if is_number(value)}


def recordable(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers, and the lists that a metric for each class or a confusion matrix gives."""
    return numbers(metrics) | {name: value for name, value in metrics.items() if _is_table(value)}


def _is_table(value: object) -> bool:
    return type(value) is list and all(is_number(item) or _is_table(item) for item in value)


class Means:
    """Running means, by name. A value on a GPU is added up there, so that no step waits for it."""

    def __init__(self, saved: Iterable[Sums] = ()) -> None:
        self._sums = _merged(saved)

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        for name, value in values.items():
            if type(value) is not float:
                if not is_number(value):
                    continue
                if isinstance(value, Tensor) and not value.is_cpu:
                    value = value.to(supported(torch.float64, value.device))
                else:
                    value = float(value)
            total, before = self._sums.get(name, (0.0, 0))
            self._sums[name] = [total + value * weight if weight else total, before + weight]

    def names(self) -> list[str]:
        return list(self._sums)

    def values(self, strategy: Strategy = ALONE) -> dict[str, float]:
        sums = _merged(strategy.all_gather_object(self.state_dict()))
        return {
            name: total / weight if weight else math.nan for name, (total, weight) in sums.items()
        }

    def state_dict(self) -> Sums:
        return {name: [float(total), weight] for name, (total, weight) in self._sums.items()}


def _merged(parts: Iterable[Sums]) -> Sums:
    sums: Sums = {}
    for part in parts:
        for name, (total, weight) in part.items():
            before = sums.get(name, (0.0, 0))
            sums[name] = [before[0] + total, before[1] + weight]
    return sums
