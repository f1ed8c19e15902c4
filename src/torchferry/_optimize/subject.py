"""What is optimized: a module on a batch of tensors, or another library's model on raw rows."""

import copy
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from torchferry import models, tree
from torchferry._batch.rows import Rows
from torchferry._convert.move import detach, to_device
from torchferry._convert.tensors import to_tensor
from torchferry._model.caller import Caller, spread
from torchferry._model.copying import frozen_copy
from torchferry._model.optimized import unwrapped
from torchferry._optimize.runner import Runner
from torchferry._optimize.steps import Steps
from torchferry._optimize.wrapper import Optimized, OwnForward
from torchferry.tasks import _rows as raw
from torchferry.tasks._library import LibraryTask, library_bases, library_task

_NO_ROWS = "example has no rows. Pass a batch like those that the model will get."


def subject_of(model: Any, example: Any) -> "Subject":
    foreign = library_task(model)
    if getattr(foreign, "generates", False):
        raise TypeError("A task that generates text cannot be optimized. Run it as it is.")
    if foreign is not None and not (foreign.takes_tensors and raw.holds_tensors(example)):
        return LibrarySubject(unwrapped(model), foreign, example)
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not a {type(model).__name__}. "
            "Put a function's work in the forward method of a module."
        )
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy layers with no weights yet. Call it once first.")
    return Subject(models.unwrap(model), example)


class Subject:
    """The user's `model`, the `module` that has its weights, and an `example` for it."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self.model: Any = model
        self.module = model
        caller = Caller(model)
        self.device = caller.device
        self.floats = caller.floats
        (self.example,) = to_device(detach(to_tensor((example,))), self.device, dtype=self.floats)

    def batches(self) -> list[Any]:
        """Return the example and a batch of another size. The first has one row."""
        rows = next((len(leaf) for leaf in tree.leaves(self.example) if _has_rows(leaf)), None)
        if rows is None:
            return [self.example]
        if rows == 0:
            raise ValueError(_NO_ROWS)
        picks = [0, 0] if rows == 1 else [0]
        other = tree.map(lambda x: x[picks] if _has_rows(x) and len(x) == rows else x, self.example)
        return [self.example, other] if rows == 1 else [other, self.example]

    def copy(self, model: Any) -> Any:
        return frozen_copy(model)

    def network(self, model: Any) -> nn.Module:
        """Return the part of a copy that the steps apply to."""
        return model  # type: ignore[no-any-return]

    def optimized(self, model: Any, steps: Steps, limit: float) -> Optimized:
        return Optimized(model, Runner(model, steps, limit))

    def activate(self, model: Optimized) -> None:
        """Make calls to a candidate run its steps. Those to a plain module's always do."""

    def caller(self, model: Any) -> Callable[[Any], Any]:
        """Return the original or a candidate, as a function of a batch."""
        return lambda batch: spread(model, batch)


def _has_rows(leaf: object) -> TypeGuard[Tensor]:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.dim() > 0


class LibrarySubject(Subject):
    """An encoder or a pipeline, with a list of raw rows as its example."""

    def __init__(self, model: Any, foreign: LibraryTask, example: Any) -> None:
        self.model = model
        self.module = foreign.module
        caller = Caller(foreign.module)
        self.device = caller.device
        self.floats = caller.floats
        self.example = list(example) if isinstance(example, list | Rows) else raw.rows_of(example)
        if self.example is None:
            raise TypeError(f"example must be a list of rows, not {example!r:.200}.")

    def batches(self) -> list[Any]:
        if not self.example:
            raise ValueError(_NO_ROWS)
        if len(self.example) == 1:
            return [self.example, self.example * 2]
        return [self.example[:1], self.example]

    def copy(self, model: Any) -> Any:
        module = _foreign(model).module
        clone = copy.deepcopy(model, {id(module): frozen_copy(module)})
        vars(self.network(clone)).pop("forward", None)  # It may have been optimized before.
        return clone

    def network(self, model: Any) -> nn.Module:
        for layer in (module := _foreign(model).module).modules():
            cls: type = type(layer)
            if "PreTrainedModel" in library_bases(cls):
                return layer  # type: ignore[no-any-return]
        return module  # type: ignore[no-any-return]

    def optimized(self, model: Any, steps: Steps, limit: float) -> Optimized:
        foreign = _foreign(model)
        runner = Runner(OwnForward(self.network(model)), steps, limit)
        optimized = Optimized(foreign.owner, runner, library_model=model)
        if foreign.owner is not foreign.module:  # So that a pipeline's weights are ours too.
            optimized.add_module("_network", foreign.module)
        return optimized

    def activate(self, model: Optimized) -> None:
        vars(model._runner.module.network)["forward"] = model._runner

    def caller(self, model: Any) -> Callable[[Any], Any]:
        foreign = _foreign(unwrapped(model))

        def call(rows: list[Any]) -> Any:
            if isinstance(model, Optimized):  # Candidates share a copy, and take turns on it.
                self.activate(model)
            output = foreign(rows)
            return list(output) if isinstance(output, Rows) else output

        return call


def _foreign(model: Any) -> LibraryTask:
    foreign = library_task(model)
    assert foreign is not None
    return foreign
