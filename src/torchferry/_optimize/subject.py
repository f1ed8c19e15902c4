"""What is optimized: a module on a batch of tensors, or another library's model on raw rows."""

import copy
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from torchferry import models, tree
from torchferry._batch.rows import Rows
from torchferry._convert.devices import CPU
from torchferry._convert.move import detach, to_device
from torchferry._convert.tensors import to_tensor
from torchferry._model.caller import Caller, spread
from torchferry._model.modes import frozen_copy
from torchferry._model.optimized import Optimized, Steps, unwrapped
from torchferry._optimize.runner import OwnForward, Runner
from torchferry.tasks import _rows as raw
from torchferry.tasks._library import LibraryTask, library_bases, library_task

_NO_ROWS = "example has no rows. Pass a batch like those that the model will get."


def subject_of(model: Any, example: Any) -> "Subject":
    task = library_task(model)
    if getattr(task, "generates", False):
        raise TypeError("A task that generates text cannot be optimized. Run it as it is.")
    if task is not None and not (task.takes_tensors and raw.holds_tensors(example)):
        return LibrarySubject(unwrapped(model), task.module, example)
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not a {type(model).__name__}. "
            "Put a function's work in the forward method of a module."
        )
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy layers with no weights yet. Call it once first.")
    module = models.unwrap(model)
    return Subject(module, module, example)


class Subject:
    """The user's `model`, the `module` that has its weights, and an `example` for it."""

    def __init__(self, model: Any, module: nn.Module, example: Any) -> None:
        self.model = model
        self.module = module
        caller = Caller(module)
        self.device = caller.device or CPU
        self.floats = caller.floats
        self.example = self._converted(example, caller.device)

    def _converted(self, example: Any, device: torch.device | None) -> Any:
        return to_device(detach(to_tensor((example,))), device, dtype=self.floats)[0]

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

    def runner(self, model: Any, steps: Steps, limit: float) -> Runner:
        """Return what runs a copy with these steps."""
        return Runner(model, steps, limit)

    def call(self, model: Any, runner: Runner | None, batch: Any) -> Any:
        """Return the output of the original, or of a copy through its runner."""
        return spread(runner or model, batch)

    def optimized(self, model: Any, runner: Runner) -> Optimized:
        return Optimized(model, runner)


def _has_rows(leaf: object) -> TypeGuard[Tensor]:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.dim() > 0


class LibrarySubject(Subject):
    """An encoder or a pipeline, with a list of raw rows as its example."""

    def _converted(self, example: Any, device: torch.device | None) -> Any:
        rows = list(example) if isinstance(example, list | Rows) else raw.rows_of(example)
        if rows is None:
            raise TypeError(f"example must be a list of rows, not {example!r:.200}.")
        return rows

    def batches(self) -> list[Any]:
        if not self.example:
            raise ValueError(_NO_ROWS)
        if len(self.example) == 1:
            return [self.example, self.example * 2]
        return [self.example[:1], self.example]

    def copy(self, model: Any) -> Any:
        module = _task_of(model).module
        clone = copy.deepcopy(model, {id(module): frozen_copy(module)})
        vars(self.network(clone)).pop("forward", None)  # It may have been optimized before.
        return clone

    def network(self, model: Any) -> nn.Module:
        for layer in (module := _task_of(model).module).modules():
            cls: type = type(layer)
            if "PreTrainedModel" in library_bases(cls):
                return layer  # type: ignore[no-any-return]
        return module  # type: ignore[no-any-return]

    def runner(self, model: Any, steps: Steps, limit: float) -> Runner:
        return Runner(OwnForward(self.network(model)), steps, limit)

    def call(self, model: Any, runner: Runner | None, batch: Any) -> Any:
        if runner is not None:  # Candidates share a copy, and take turns on it.
            vars(runner.module.network)["forward"] = runner
        output = _task_of(model)(batch)
        return list(output) if isinstance(output, Rows) else output

    def optimized(self, model: Any, runner: Runner) -> Optimized:
        task = _task_of(model)
        vars(runner.module.network)["forward"] = runner
        optimized = Optimized(task.owner, runner, library_model=model)
        if task.owner is not task.module:  # So that a pipeline's weights are ours too.
            optimized.add_module("_network", task.module)
        return optimized


def _task_of(model: Any) -> LibraryTask:
    task = library_task(model)
    assert task is not None
    return task
