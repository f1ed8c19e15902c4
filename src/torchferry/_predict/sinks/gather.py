"""`GatherSink`: the whole result in the memory of every rank."""

from typing import Any

import numpy as np

from torchferry._batch.index import Index, count, positions
from torchferry._convert.arrays import Array
from torchferry._predict.sinks.memory import MemorySink
from torchferry._predict.sinks.sink import Sink
from torchferry._predict.spec import OutputSpec
from torchferry._strategy import Strategy


class GatherSink(Sink):
    """Keeps this rank's rows, and exchanges them with the other ranks at the end."""

    def __init__(self, strategy: Strategy, total: int | None, tensors: bool) -> None:
        self._strategy = strategy
        self._mine, self._whole = MemorySink(None, tensors=True), MemorySink(total, tensors)
        self._places: list[Array] = []

    def open(self, spec: OutputSpec, example: list[Any]) -> None:
        self._spec = spec
        self._mine.open(spec, example)
        self._whole.open(spec, example)

    def write(self, places: Index, leaves: list[Any]) -> None:
        self._mine.write(slice(self._mine.rows, self._mine.rows + count(places)), leaves)
        self._places.append(positions(places))

    def finish(self) -> Any:
        everyone = self._strategy.all_gather((np.concatenate(self._places), self._mine.leaves()))
        for places, leaves in [part for part in everyone if len(part[0])] or everyone[:1]:
            self._whole.write(places, self._spec.checked(leaves, len(places)))
        return self._whole.finish()
