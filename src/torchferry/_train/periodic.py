"""The callbacks that evaluate now and then: `Evaluate` and `Call`."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchferry._base.options import check_callable, optional_integer
from torchferry._batch.fields import Prepare
from torchferry._batch.placing import Placer
from torchferry._convert.move import detach
from torchferry._data.open import open_loader
from torchferry._data.pipeline import InputPipeline
from torchferry._model.caller import read_prepare
from torchferry._strategy import ALONE
from torchferry._train.hooks import BuiltIn, Callback, Priority, check_callbacks
from torchferry._train.means import recordable
from torchferry._train.metrics import Metric, Metrics
from torchferry._train.state import State, run_of

UserStep = Callable[[Any], Any]


class Periodic(BuiltIn):
    """Runs each epoch, or each `every_steps`, and once more if the run ends in between."""

    _priority = Priority.EVALUATION

    def __init__(self, every_steps: int | None) -> None:
        self._every_steps = optional_integer("every_steps", every_steps)
        self._last: int | None = None
        self._names: list[str] = []
        self._undo: dict[str, Any] | None = None

    def on_run_start(self, state: State) -> None:
        # This callback may have served before.
        if not state.steps_done and not run_of(state).evaluated:
            self._last, self._names, self._undo = None, [], None

    def on_batch_start(self, state: State) -> None:
        """A run that goes on forgets the evaluation that only its earlier end called for."""
        if self._undo is not None:
            for name in self._names:
                state.metrics.pop(name, None)
                run_of(state).evaluated.pop(name, None)
            self._last, self._names = self._undo["last"], self._undo["names"]
            state.metrics.update(self._undo["metrics"])
            run_of(state).evaluated.update(dict.fromkeys(self._names, self._last or 0))
            run_of(state).evaluations.forget_provisional()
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
        if self._last == state.steps_done:
            return
        run, results = run_of(state), self._results(state)
        for name in results:
            if name not in self._names and run.evaluated.get(name) is not None:
                raise ValueError(f"Two callbacks both report {name!r}. Give one another prefix.")
        state.metrics.update(results)
        run.evaluated.update(dict.fromkeys(results, state.steps_done))
        epoch, is_provisional = state.epoch + run.is_mid_epoch, self._undo is not None
        run.evaluations.record(results, state.steps_done, epoch, is_provisional)
        self._last, self._names = state.steps_done, list(dict.fromkeys([*self._names, *results]))

    def _results(self, state: State) -> Mapping[str, Any]:
        raise NotImplementedError

    def _added_metrics(self) -> list[str] | None:
        return None

    def _has_run(self) -> bool:
        return self._last is not None

    def state_dict(self) -> dict[str, Any]:
        return {"last": self._last, "names": self._names, "undo": self._undo}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last, self._names, self._undo = state["last"], state["names"], state["undo"]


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

    _metrics: Mapping[str, Metric] | None = None  # For older pickles.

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
        self._step, self._loader, self._prefix = step, loader, prefix
        self._callbacks, self._prepare = check_callbacks(callbacks), read_prepare(prepare)
        self._metrics = Metrics(metrics, None, ALONE).named

    def _results(self, state: State) -> Mapping[str, Any]:
        run = run_of(state)
        prepare, device = self._prepare or run.pipeline.prepare, run.pipeline.device
        pipeline = InputPipeline(prepare, Placer(device, for_model=False), device, for_model=False)
        tracked = Metrics(self._metrics, device, run.strategy)

        def step(batches: object, own: State) -> Any:
            return tracked.update_from(self._step(own.device_batch), run_of(own).rows)

        with run.observing(self._step):
            results = run.evaluate(step, self._loader, pipeline, [tracked, *self._callbacks])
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

    def _results(self, state: State) -> Mapping[str, Any]:
        own = copy.copy(state)
        own.stop = state.stop  # type: ignore[method-assign]
        own.metrics, own.history = dict(state.metrics), [dict(row) for row in state.history]
        own.evaluations = [dict(row) for row in state.evaluations]
        with run_of(state).observing(self._fn):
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
