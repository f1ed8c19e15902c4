"""The callbacks that evaluate now and then: `Evaluate`, `Call`, and their base."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchferry import rng
from torchferry._base.options import check_callable, optional_integer
from torchferry._batch.fields import Prepare
from torchferry._batch.placing import Placer
from torchferry._convert.move import detach
from torchferry._data.generators import preserving_generators
from torchferry._data.open import open_loader
from torchferry._data.pipeline import InputPipeline
from torchferry._data.source import Shard
from torchferry._model.caller import parse_prepare
from torchferry._model.discovery import find_modules
from torchferry._model.modes import EvalMode
from torchferry._model.optimized import check_optimized_weights
from torchferry._strategy.ddp import Replica
from torchferry._train.epochs import Epochs, Limits
from torchferry._train.hooks import BuiltIn, Callback, check_callbacks
from torchferry._train.loop import Loop, Step, UserStep, user_step
from torchferry._train.means import recordable
from torchferry._train.metrics import Metric, Metrics
from torchferry._train.state import Run, State, run_of


class Periodic(BuiltIn):
    """Evaluates each epoch, or each `every_steps`, and once more if the run ends in between."""

    _stage = "evaluations"

    def __init__(self, every_steps: int | None) -> None:
        self._every_steps = optional_integer("every_steps", every_steps)
        self._reset()

    def _reset(self) -> None:
        self._last: int | None = None  # The step of the last evaluation.
        self._names: list[str] = []  # The metrics that it has reported.
        self._undo: dict[str, Any] | None = None  # What a provisional evaluation has replaced.

    def on_run_start(self, state: State) -> None:
        if not state.steps_done and not run_of(state).evaluations.steps:
            self._reset()  # This callback may have served before.

    def on_batch_start(self, state: State) -> None:
        # A run that goes on forgets the evaluation that only its earlier end called for.
        if self._undo is None:
            return
        evaluations = run_of(state).evaluations
        for name in self._names:
            state.metrics.pop(name, None)
            evaluations.steps.pop(name, None)
        self._last = self._undo["last"]
        self._names = self._undo["names"]
        state.metrics.update(self._undo["metrics"])
        evaluations.steps.update(dict.fromkeys(self._names, self._last or 0))
        evaluations.forget_provisional(state.evaluations)
        self._undo = None

    def on_batch_end(self, state: State) -> None:
        if self._every_steps and state.steps_done % self._every_steps == 0:
            self._report(state)

    def on_epoch_end(self, state: State) -> None:
        self.on_batch_start(state)
        if self._every_steps is None:
            self._report(state)

    def on_run_end(self, state: State) -> None:
        if self._undo is None and self._last != state.steps_done:
            metrics = recordable({name: state.metrics.get(name) for name in self._names})
            self._undo = {"last": self._last, "names": self._names, "metrics": metrics}
        self._report(state)

    def _report(self, state: State) -> None:
        """Evaluate, unless that is done for this step, and record the results in the state."""
        if self._last == state.steps_done:
            return
        run = run_of(state)
        results = self._evaluate(state)
        for name in results:
            if name not in self._names and name in run.evaluations.steps:
                raise ValueError(f"Two callbacks both report {name!r}. Give one another prefix.")
        state.metrics.update(results)
        run.evaluations.steps.update(dict.fromkeys(results, state.steps_done))
        if found := run.strategy.on_rank_zero(recordable, results):
            row: dict[str, Any] = {
                "step": state.steps_done,
                "epoch": state.epoch + run.is_mid_epoch,
            }
            row |= run.evaluations.loss.values(run.strategy)
            for name, value in found.items():
                row[f"metric_{name}" if name in ("step", "epoch", "loss") else name] = value
            run.evaluations.add_row(state.evaluations, row, is_provisional=self._undo is not None)
        self._last = state.steps_done
        self._names = list(dict.fromkeys([*self._names, *results]))

    def _evaluate(self, state: State) -> Mapping[str, Any]:
        raise NotImplementedError

    def _added_metrics(self) -> list[str] | None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"last": self._last, "names": self._names, "undo": self._undo}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last = state["last"]
        self._names = state["names"]
        self._undo = state["undo"]


@contextmanager
def inference(modules: Sequence[nn.Module], replica: Replica) -> Iterator[None]:
    """Run these modules in eval mode, without gradients, and on each rank as often as it needs."""
    check_optimized_weights(modules)
    with EvalMode(modules), torch.no_grad(), replica.evaluating(modules):
        yield


@contextmanager
def between_steps(run: Run, fn: object) -> Iterator[None]:
    """Evaluate the run's modules and those of `fn` without changing what training does next."""
    modules = [*run.parts.modules, *find_modules(fn)]
    with rng.fork(), run.parts.optimizer_modes.evaluating(), inference(modules, run.replica):
        yield


def run_evaluation(
    run: Run, step: Step, loader: Iterable[Any], pipeline: InputPipeline, callbacks: list[Callback]
) -> dict[str, Any]:
    """Return the metrics of one epoch of `step` over another loader, within `run`."""
    shard = Shard(run.strategy, has_target=pipeline.for_model)
    with preserving_generators(loader):
        epochs = Epochs(open_loader(loader), pipeline, shard)
        inner = Run(epochs, callbacks, progress=False if run.progress is False else None)
        if (
            run.strategy.world_size == 1
        ):  # A signal ends it. Of several ranks, none may leave alone.
            inner.signals = run.signals
        return Loop(step, inner).run(Limits(epochs=1)).metrics


def check_reusable(loader: Iterable[Any]) -> None:
    if open_loader(loader).traits.is_iterator:
        raise TypeError(
            "The validation data is an iterator, which will be spent after one evaluation. "
            "Pass something that can be opened again, such as a DataLoader."
        )


class Evaluate(Periodic):
    """Run `step(batch)` over `loader`, in eval mode and without gradients.

    The numbers that it returns are averaged over rows, and land in `metrics` with `prefix`.
    Its "output" and "target" feed `metrics`, which are as in `fit`. `callbacks` see a state of
    their own. `prepare` is the run's, unless another is given.
    """

    _metrics: Mapping[str, Metric] | None = None

    def __init__(
        self,
        step: UserStep,
        loader: Iterable[Any],
        *,
        every_steps: int | None = None,
        callbacks: Iterable[Callback] = (),
        prepare: Prepare | None = None,
        prefix: str = "valid_",
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        super().__init__(every_steps)
        check_callable(step=step)
        check_reusable(loader)
        self._step = step
        self._loader = loader
        self._prefix = prefix
        self._callbacks = check_callbacks(callbacks)
        self._prepare = parse_prepare(prepare)
        self._metrics = Metrics(metrics).named

    def _evaluate(self, state: State) -> Mapping[str, Any]:
        run = run_of(state)
        device = run.epochs.pipeline.device
        prepare = self._prepare or run.epochs.pipeline.prepare
        pipeline = InputPipeline(prepare, Placer(device, for_model=False), device, for_model=False)
        metrics = Metrics(self._metrics, device, run.strategy)
        step = user_step(self._step, metrics)
        with between_steps(run, self._step):
            results = run_evaluation(run, step, self._loader, pipeline, [metrics, *self._callbacks])
        return {f"{self._prefix}{name}": value for name, value in results.items()}


class Call(Periodic):
    """Call `fn()` in eval mode and without gradients. A dict that it returns lands in `metrics`.

    If `fn` requires an argument, it gets a copy of the state. Every rank calls it.
    """

    _runs_user_code = True

    def __init__(self, fn: Callable[..., Any], *, every_steps: int | None = None) -> None:
        super().__init__(every_steps)
        check_callable(fn=fn)
        self._fn = fn

    def _evaluate(self, state: State) -> Mapping[str, Any]:
        own = copy.copy(state)
        own.stop = state.stop  # type: ignore[method-assign]
        own.metrics = dict(state.metrics)
        own.history = [dict(row) for row in state.history]
        own.evaluations = [dict(row) for row in state.evaluations]
        with between_steps(run_of(state), self._fn):
            results = self._fn(own) if _requires_argument(self._fn) else self._fn()
        return detach(dict(results)) if isinstance(results, Mapping) else {}


def _requires_argument(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind()
    except TypeError:
        return True
    except ValueError:  # A built-in function with no signature.
        return False
    return False
