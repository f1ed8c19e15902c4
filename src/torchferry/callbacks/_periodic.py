"""Evaluation: one pass of the loop that changes nothing, alone or now and then in a run."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchferry import rng
from torchferry._base.options import check_callable, optional_number
from torchferry._batch.placing import Placer
from torchferry._convert.move import detach
from torchferry._data import generators
from torchferry._data.open import check_loader
from torchferry._data.pipeline import Feed, Step
from torchferry._model.caller import Prepare, read_prepare
from torchferry._model.discovery import find_modules
from torchferry._model.modes import EvalMode
from torchferry._train.hooks import EVALUATION, Hooks
from torchferry._train.means import recordable
from torchferry._train.parts import Parts
from torchferry._train.recipe import Recipe
from torchferry._train.signals import Interrupted, Signals
from torchferry._train.state import State
from torchferry.dist._wrap import apart


class _Pass(Recipe):
    """Ranks may have unequally many batches here, so they meet only at the end."""

    def __init__(
        self, step: Step, feed: Feed, callbacks: Iterable[Any], progress: bool | None
    ) -> None:
        self._assemble(step, feed, Parts(None, None), Hooks(callbacks), None, progress)

    def _label(self) -> str:
        return "evaluating"


class _LeaveOnSignal:
    def __init__(self, signals: Signals) -> None:
        self._signals = signals

    def on_batch_end(self, state: State) -> None:
        if self._signals.received:
            raise Interrupted


@contextmanager
def observing(modules: Sequence[nn.Module], shared: bool, loader: Any = None) -> Iterator[None]:
    """Eval mode, no gradients, and no trace in any generator that training might draw from."""
    own = [(found, generators.get_state(found)) for found in generators.find_generators(loader)]
    try:
        with rng.fork(), EvalMode(modules), torch.no_grad(), apart(modules if shared else ()):
            yield
    finally:
        for found, state in own:
            generators.set_state(found, state)


def run_pass(
    step: Step, feed: Feed, callbacks: Iterable[Any], progress: bool | None
) -> dict[str, Any]:
    """The means over one pass, and whatever the callbacks add to them."""
    return _Pass(step, feed, callbacks, progress).run(1).metrics


class _Periodic:
    """Runs each epoch, or each `every_steps`, and once more if the run ends in between."""

    _turn = EVALUATION

    def __init__(self, every_steps: int | None) -> None:
        self._every_steps = optional_number("every_steps", every_steps)
        self._last: int | None = None
        self._names: list[str] = []
        self._undo: dict[str, Any] | None = None

    def on_run_start(self, state: State) -> None:
        if not state.steps_done and not state._evaluated:  # This callback may have served before.
            self._last, self._names, self._undo = None, [], None

    def on_batch_start(self, state: State) -> None:
        """A run that goes on forgets the evaluation that only its earlier end called for."""
        if self._undo is not None:
            for name in self._names:
                state.metrics.pop(name, None)
                state._evaluated.pop(name, None)
            self._last, self._names = self._undo["last"], self._undo["names"]
            state.metrics.update(self._undo["metrics"])
            state._evaluated.update(dict.fromkeys(self._names, self._last or 0))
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
        results = self._results(state)
        for name in results:
            if name not in self._names and state._evaluated.get(name) is not None:
                raise ValueError(f"Two callbacks both report {name!r}. Give one another prefix.")
        state.metrics.update(results)
        state._evaluated.update(dict.fromkeys(results, state.steps_done))
        self._last, self._names = state.steps_done, list(dict.fromkeys([*self._names, *results]))

    def _results(self, state: State) -> Mapping[str, Any]:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"last": self._last, "names": self._names, "undo": self._undo}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last, self._names, self._undo = state["last"], state["names"], state["undo"]


def _modules_of(recipe: Recipe, fn: Any) -> list[nn.Module]:
    return [*recipe._parts.modules, *recipe._wrappers(), *find_modules(fn)]


class Evaluate(_Periodic):
    """Run `step(batch)` over `loader`, in eval mode and without gradients.

    The numbers that it returns are averaged over rows, and land in `metrics` with `prefix`.
    `callbacks` see a state of their own. `prepare` is the run's, unless another is given.
    """

    def __init__(
        self,
        step: Step,
        loader: Iterable[Any],
        *,
        every_steps: int | None = None,
        callbacks: Iterable[Any] = (),
        prepare: Prepare | None = None,
        prefix: str = "valid_",
    ) -> None:
        super().__init__(every_steps)
        check_callable(step=step)
        check_loader(loader)
        if isinstance(loader, Iterator):
            raise TypeError(
                "The validation data is an iterator, which will be spent after one evaluation. "
                "Pass something that can be opened again, such as a DataLoader."
            )
        self._step, self._loader, self._prefix = step, loader, prefix
        self._callbacks, self._prepare = Hooks(callbacks).callbacks, read_prepare(prepare)

    def _open_feed(self, training: Feed) -> Feed:
        place = Placer(training.place.device, for_model=False)
        prepare = self._prepare or training.prepare
        return Feed(self._loader, prepare, place, shared=training.shared, in_step=False)

    def _results(self, state: State) -> Mapping[str, Any]:
        recipe = state._recipe
        signals, shared = recipe._signals, recipe._feed.shared
        # One rank alone may not leave, as the others would wait for it.
        callbacks = self._callbacks if shared else [*self._callbacks, _LeaveOnSignal(signals)]
        progress = False if recipe._show is False else None
        try:
            with observing(_modules_of(recipe, self._step), shared, self._loader):
                results = run_pass(self._step, self._open_feed(recipe._feed), callbacks, progress)
        except Exception as error:
            if not shared and signals.explain(error):
                raise Interrupted from None
            raise
        return {f"{self._prefix}{name}": value for name, value in results.items()}


class Call(_Periodic):
    """Call `fn()` in eval mode and without gradients. A dict that it returns lands in `metrics`.

    If `fn` requires an argument, it gets a copy of the state. Every rank calls it.
    """

    def __init__(self, fn: Callable[..., Any], *, every_steps: int | None = None) -> None:
        super().__init__(every_steps)
        check_callable(fn=fn)
        self._fn = fn

    def _results(self, state: State) -> Mapping[str, Any]:
        own = copy.copy(state)
        own.metrics, own.history = dict(state.metrics), [dict(row) for row in state.history]
        with observing(_modules_of(state._recipe, self._fn), state._recipe._feed.shared):
            results = self._fn(own) if _requires_argument(self._fn) else self._fn()
        state._stopping |= own._stopping
        return detach(dict(results)) if isinstance(results, Mapping) else {}


def _requires_argument(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind()
    except TypeError:
        return True
    except ValueError:  # A built-in function with no signature.
        return False
    return False
