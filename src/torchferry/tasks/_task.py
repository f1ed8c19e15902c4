"""`Task`, which is all that a prediction knows of a model, and the task of a plain module."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import nn

from torchferry._convert.arrays import Array
from torchferry._data.open import open_source
from torchferry._data.source import IndexedSource, Reading, StreamSource
from torchferry._model.caller import Call, modules_of, spread


class Task:
    """A model, with the steps that turn a batch of rows into their results."""

    modules: list[nn.Module]
    """All that has weights. A prediction moves these, and runs them in eval mode."""
    takes_raw_rows = False
    """Whether rows stay the values that they are, and are not made into tensors."""
    needs_probes = True
    """Whether only running it can show that each row gets a result of its own."""
    is_self_contained = False
    """Whether its results are known to depend on nothing but its identity and the row."""
    needs_watching = False
    """Whether it may run modules that are not among `modules`."""
    cpu_shortest_fraction = 0.9
    """How much shorter than its longest a batch's rows may be. A CPU pays in full for padding."""
    default_inputs: Any = None
    """What `inputs=` of `predict_table` is if it is not given, such as a prompt's columns."""

    @functools.cached_property
    def counts(self) -> Counter[str]:
        """How many rows did something that the user should hear of, by a phrase for that."""
        return Counter()

    def identity(self) -> dict[str, object]:
        """All that a row's result depends on besides the row, by name."""
        raise NotImplementedError

    def content(self, batch: Any) -> Any:
        """What the keys of a batch's rows are hashed from, such as a file for its path."""
        return batch

    def takes_text(self, column: str) -> bool:
        """Whether it takes a column of a file without types as written, even if that is numbers."""
        return False

    def open(self, data: Any, reading: Reading) -> IndexedSource | StreamSource:
        return open_source(data, reading)

    def moved_to(self, device: torch.device) -> None:
        """Called once `modules` are on this device."""

    def lengths(self, batch: Any) -> Array | None:
        """The length of each row of a batch as it was read, if it knows better than the source."""
        return None

    def batch_size(self, length: int | None = None) -> int | None:
        """How many rows of this length make a batch. With `None`, probe calls find that out."""
        return None

    def prepare(self, batch: Any) -> Any:
        """Turn a batch into the model's inputs, on the host. Tensors are then cast and moved."""
        return batch

    def __call__(self, inputs: Any) -> Any:
        raise NotImplementedError


class ModelTask(Task):
    """A module or any function of tensors, and the user's own way to call it."""

    def __init__(self, model: Any, call: Call | None) -> None:
        self._model, self._call = model, call
        self.modules = modules_of(model, call)
        self.needs_watching = call is not None or not isinstance(model, nn.Module)

    def identity(self) -> dict[str, object]:
        return {"model": self._model, "call": self._call}

    def __call__(self, inputs: Any) -> Any:
        return (self._call or spread)(self._model, inputs)
