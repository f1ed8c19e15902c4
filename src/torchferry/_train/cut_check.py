"""`CutCheck`: a batch that we cut must give the outputs and the loss that it gives whole."""

import functools
from contextlib import suppress

import numpy as np
import torch

from torchferry import rng
from torchferry._batch.digest import digest
from torchferry._batch.placing import copied
from torchferry._data.pipeline import InputPipeline
from torchferry._data.source import BatchRef, IndexedSource, Traits
from torchferry._model.compare import agree, rounding_of
from torchferry._model.modes import EvalMode
from torchferry._model.probe import probe_context
from torchferry._model.row_check import Findings, RowCheck, last_rows
from torchferry._train.loss_weight import LossWeight, Scored, is_joined
from torchferry._train.micro_batches import count_loaded


class CutCheck(RowCheck):
    """A `RowCheck` that also compares the loss of two rows with that of each alone.

    With `minds_shapes`, an output that has room for padding counts as changed by it.
    """

    def __init__(
        self, weigh: LossWeight, pipeline: InputPipeline, minds_shapes: bool = False
    ) -> None:
        caller = weigh.supervised.caller
        tolerance = functools.cache(lambda: rounding_of(caller.modules, caller.autocast))
        super().__init__(pipeline, lambda source, rows, _: None, tolerance, Findings())
        self._weigh = weigh
        self._minds_shapes = minds_shapes

    def score(self, source: IndexedSource, rows: tuple[int, ...]) -> Scored:
        """Run these rows forward without changing the model."""
        loaded = self.pipeline.stages(BatchRef(source, np.array(rows)))
        batch = count_loaded(loaded, Traits(), True, self.pipeline.prepare is None)
        with EvalMode(self._weigh.modules), torch.no_grad():
            scored = self._weigh.score(batch)
        return scored._replace(output=copied(scored.output))

    def _differs(self, source: IndexedSource, rows: tuple[int, ...], tolerance: float) -> bool:
        with probe_context(), suppress(Exception):
            before = digest(rng.state())
            whole, *parts = (self.score(source, picked) for picked in (rows, rows[:1], rows[1:]))
            is_same = all(
                agree(together, alone, tolerance)
                for together, alone in last_rows(whole.output, parts[1].output, len(rows))
                if self._minds_shapes or _shape(together) == _shape(alone)
            )
            if is_same and "loss" in whole.losses:
                losses = [part.losses["loss"] for part in parts]
                weights = None if self._weigh.is_sum() else [part.weights["loss"] for part in parts]
                is_same = is_joined(whole.losses["loss"], losses, weights, tolerance)
            if is_same or digest(rng.state()) != before:  # What samples shows nothing.
                return False
            return agree(whole[:3], self.score(source, rows)[:3], 0)
        return False


def _shape(row: object) -> object:
    return getattr(row, "shape", None)
