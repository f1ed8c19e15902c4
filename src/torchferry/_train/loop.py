"""`Loop`: the training loop shared by `fit`, `evaluate` and `Recipe`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from torchferry import rng
from torchferry._base.options import optional_integer
from torchferry._convert.move import detach
from torchferry._data.epochs import Batch, Epochs
from torchferry._data.generators import preserving_generators
from torchferry._data.open import open_loader
from torchferry._data.pipeline import InputPipeline
from torchferry._data.source import Shard
from torchferry._model.discovery import find_modules
from torchferry._model.modes import EvalMode
from torchferry._progress import Progress
from torchferry._strategy import Strategy
from torchferry._train import checkpoint
from torchferry._train.evaluations import Evaluations
from torchferry._train.hooks import Callback, Hooks
from torchferry._train.limits import Limits, Totals
from torchferry._train.means import Means, numbers, recordable
from torchferry._train.metrics import output_and_target
from torchferry._train.modes import Modes
from torchferry._train.parts import Parts
from torchferry._train.settings import learning_rates
from torchferry._train.signals import Interrupted, Signals
from torchferry._train.state import ExpectedMetrics, Run, State
from torchferry._train.unsaved import UnsavedOptimizers
from torchferry._train.votes import StopVote

Step = Callable[[list[Batch], State], Mapping[str, Any] | None]
"""Takes the batches of one step, and gives the numbers to average."""


class Loop(Run):
    """Runs a step over epochs of batches, and tells the callbacks.

    In lockstep the ranks agree on each step. In an evaluation they meet only at the end.
    `step_metrics` are the step's own, if they are known and nothing in it can stop a rank.
    """

    def __init__(
        self,
        step: Step,
        epochs: Epochs,
        parts: Parts,
        callbacks: Iterable[Callback],
        progress: bool | None,
        *,
        step_metrics: ExpectedMetrics | None = None,
        guards_weights: bool = False,
    ) -> None:
        self.state, self.parts, self.progress = State(), parts, progress
        self.strategy, self.pipeline = epochs.shard.strategy, epochs.pipeline
        self._step, self._epochs, self._hooks = step, epochs, Hooks(callbacks)
        self._is_training, self._guards_weights = epochs.shard.mode == "lockstep", guards_weights
        self._means, self._signals = Means(), Signals(enabled=False)
        self.rows, self.weight, self.is_skipped = 0, 0.0, False
        self.evaluated: dict[str, int] = {}
        self.callbacks, self.evaluations = self._hooks.callbacks, Evaluations(self.strategy)
        self.epoch_metrics: list[str] = []
        self.wants_grad_norm = False
        self.grad_norm: float | None = None
        self.learning_rates: list[float] = []
        self.output_listeners: list[Callable[[Any, Any], None]] = []
        self.pending_event: str | None = None
        self.expected_metrics: ExpectedMetrics | None = None
        if step_metrics and (added := self._hooks.added_metrics()) is not None:
            self.expected_metrics = step_metrics._replace(names=step_metrics.names + added)
        self.optimizer_modes = parts.optimizer_modes
        self._modes, self._unsaved = Modes(parts), UnsavedOptimizers()
        self._has_own_step = step_metrics is None
        self._runs_user_code = self._has_own_step or self._hooks.runs_user_code
        self._vote = None
        if self._is_training and self.strategy.world_size > 1:
            self._vote = StopVote(self.strategy, self._runs_user_code)

    def run(self, epochs: int | None = None, steps: int | None = None) -> State:
        """Run until `epochs` epochs or `steps` steps are done in all, counting earlier runs."""
        self._limits = Limits.checked(*read_limits(epochs, steps), self._epochs)
        state, emit = self.state, self._hooks.emit
        self.evaluations.rows = state.evaluations
        with ExitStack() as stack:
            self._signals = stack.enter_context(Signals(enabled=self._hooks.saves))
            if self._is_training:
                stack.enter_context(self._modes.training())
                stack.enter_context(self.optimizer_modes.training())
                stack.enter_context(self.strategy.own_randomness())
            if self._hooks.saves and self._has_own_step:
                stack.enter_context(self._unsaved.watching())
            state._stopping, state._running = False, self
            stack.callback(setattr, state, "_running", None)
            stack.callback(emit, "_on_close", state)
            emit("_on_setup", state)
            emit("_on_resume", state)
            with self.parts.starting():
                emit("on_run_start", state)
            emit("_on_ready", state)
            while not self._run_to_end():
                emit("_on_interrupt", state)
                if not self._signals.handle():
                    break
        self._signals.deliver()
        return state

    def _run_to_end(self) -> bool:
        """Whether the run got there before a signal came."""
        try:
            self.optimizer_modes.begin()
            with self._progress_bar() as progress:
                self._run_epochs(progress)
            self._end_run()
        except Interrupted:
            if not self._signals.received:  # This is the evaluation inside an interrupted run.
                raise
            return False
        except BaseException:
            self._epochs.rewind()
            raise
        return True

    def _run_epochs(self, progress: Progress) -> None:
        state, epochs, emit = self.state, self._epochs, self._hooks.emit
        if self.pending_event:
            self._emit_resumably(self.pending_event)
        while not self._is_done(now=True) or epochs.is_at_end:
            if not epochs.place.is_open:
                epochs.place.begin_epoch()
                state.epoch_batch, self._means = 0, Means()
                emit("on_epoch_start", state)
                continue
            progress.label = self._label()
            follows_modes = self._is_training and bool(self.parts.modules)
            while batches := self._fetch():
                emit("on_batch_start", state)
                self.weight = self.rows = sum([batch.rows for batch in batches])
                if follows_modes:
                    self._modes.follow()
                    follows_modes = self._runs_user_code  # Ours thaw only between epochs.
                if self.wants_grad_norm:
                    self.learning_rates = learning_rates(self.parts.optimizers)
                self._record(self._step(batches, state), batches)
                self._emit_resumably("on_batch_end")
                progress.advance()
                # After an epoch's last batch, the epoch is still closed.
                if self._is_done() and not epochs.is_at_end:
                    return
            self._check_epoch_had_batches()
            epochs.place.end_epoch()
            state.epoch += 1
            state.metrics.update(self._means.values(self.strategy))
            self._emit_resumably("on_epoch_end")

    def _fetch(self) -> list[Batch]:
        """Put the next step's batches into the state. There are none at the end of an epoch."""
        try:
            self._signals.begin_fetch()
            batches = self._epochs.next_step()
        except Exception as error:
            self._signals.end_fetch()
            if self._vote or not self._signals.explain(error):
                raise
            self._epochs.rewind()
            raise Interrupted from None
        self._signals.end_fetch(is_first=self.state.epoch_batch == 0)
        if batches and self._epochs.accumulate == 1:
            self.state.batch, self.state.device_batch = batches[0].raw, batches[0].inputs
        elif batches:
            self.state.batch = [batch.raw for batch in batches]
            self.state.device_batch = [batch.inputs for batch in batches]
        return batches

    def _record(self, output: object, batches: list[Batch]) -> None:
        state = self.state
        if type(output) is not dict and not isinstance(output, Mapping | None):
            raise TypeError(
                f"step returned a {type(output).__name__}. "
                'Return a dict, such as {"loss": loss}, or nothing.'
            )
        state.output = detach(dict(output or {}))
        if self.output_listeners and self._has_own_step and self.rows:
            for listener in self.output_listeners:
                listener(*output_and_target(state.output))
        self._means.add(state.output, self.weight)
        if self._hooks.evaluates:
            self.evaluations.add_step(state.output, self.weight, state.steps_done)
        state.steps_done += 1
        state.epoch_batch += len(batches)
        self._epochs.place.position += len(batches)

    def _emit_resumably(self, event: str) -> None:
        """A signal may cut an evaluation short, and the event then stays pending."""
        self.pending_event = event
        try:
            self._hooks.emit(event, self.state)
        except Exception:
            self.pending_event = None
            raise

    def _is_done(self, now: bool = False) -> bool:
        """Whether a limit or a stop has been reached. After a signal, it raises `Interrupted`."""
        state, signal = self.state, self._signals.received
        if self._vote:
            state._stopping, signal = self._vote(state._stopping, signal, now=now)
            self._signals.received = self._signals.received or signal
        if signal:
            raise Interrupted
        return (
            state._stopping
            or state.steps_done >= self._limits.steps
            or state.epoch >= self._limits.epochs
        )

    def _end_run(self) -> None:
        if self._epochs.place.is_open:
            self.state.metrics.update(self._means.values(self.strategy))
        if self._is_training:
            self.strategy.sync_buffers()
        self.optimizer_modes.finish()
        self._hooks.emit("on_run_end", self.state)

    def _check_epoch_had_batches(self) -> None:
        batches: float = self._epochs.place.position
        if not self._is_training:  # One rank may rightly have had none.
            (batches,) = self.strategy.all_reduce([batches])
        if not batches:
            raise ValueError(
                f"The data gave no batches in epoch {self.state.epoch + 1}. It may be empty, "
                "smaller than one batch with drop_last, or an iterator that is spent."
            )

    def _progress_bar(self) -> Progress:
        total = self._limits.steps if (steps := self.totals().steps) is None else steps

        def figures() -> dict[str, float]:
            metrics = numbers(self.state.metrics)
            evaluations = {name: metrics[name] for name in self.evaluated if name in metrics}
            return dict(list((self._means.values() | evaluations).items())[:4])

        return Progress(
            None if total == math.inf else max(int(total), self.state.steps_done),
            show=self.progress,
            label=self._label(),
            unit="step",
            done=self.state.steps_done,
            details=figures,
        )

    def _label(self) -> str:
        if not self._is_training:
            return "evaluating"
        if self._limits.epochs == math.inf:
            return f"epoch {self.state.epoch + 1}"
        return f"epoch {min(self.state.epoch + 1, self._limits.epochs)}/{self._limits.epochs}"

    # What callbacks can ask: see `Run`.

    @property
    def is_mid_epoch(self) -> bool:
        return self._epochs.place.is_open

    def epoch_means(self) -> list[str]:
        return [*self._means.names(), *self.epoch_metrics]

    def totals(self) -> Totals:
        return self._limits.totals(self._epochs, self.state.epoch, self.state.steps_done)

    def has_evaluated(self) -> bool:
        return self._hooks.have_all_run()

    @contextmanager
    def observing(self, fn: object) -> Iterator[None]:
        modules = [*self.parts.modules, *find_modules(fn)]
        with rng.fork(), self.optimizer_modes.evaluating(), observing(modules, self.strategy):
            yield

    def evaluate(
        self, step: Step, loader: Iterable[Any], pipeline: InputPipeline, callbacks: list[Callback]
    ) -> dict[str, Any]:
        is_alone = self.strategy.world_size == 1  # Of several ranks, one may not leave alone.
        if is_alone:
            callbacks = [*callbacks, _LeaveOnSignal(self._signals)]
        shard = Shard(self.strategy, has_target=pipeline.for_model)
        progress = False if self.progress is False else None
        try:
            with preserving_generators(loader):
                epochs = Epochs(open_loader(loader), pipeline, shard)
                return Loop(step, epochs, Parts(), callbacks, progress).run(1).metrics
        except Exception as error:
            if is_alone and self._signals.explain(error):
                raise Interrupted from None
            raise

    def check_weights(self) -> None:
        if self._guards_weights and not self.parts.are_finite():
            raise FloatingPointError(
                f"The optimizer made a weight infinite or NaN by step {self.state.steps_done}, so "
                "no checkpoint is written. Lower the learning rate."
            )

    def state_dict(self) -> dict[str, Any] | None:
        """Every rank calls this, and rank 0 gets the checkpoint. Its keys are a stored format."""
        state = self.state
        own = {
            "rng": rng.state(),
            "loader": self._epochs.state_dict(),
            "means": self._means.state_dict(),
            "output": numbers(state.output),
            "rows": self.rows,
            "weight": self.weight,
            "parts": self.parts.own_state(),
            "callbacks": self._hooks.own_state(),
            "optimizer_stats": (self.learning_rates, self.grad_norm),
            **self.evaluations.own_state(),
        }

        def common() -> dict[str, Any]:
            callbacks = self._hooks.state_dict()
            self._unsaved.check(self.parts, [own["parts"], callbacks])
            return {
                "epoch": state.epoch,
                "epoch_batch": state.epoch_batch,
                "steps_done": state.steps_done,
                "metrics": recordable(state.metrics),
                "history": state.history,
                **self.evaluations.common_state(),
                "evaluated": self.evaluated,
                "skipped": self.is_skipped,
                "owed": self.pending_event,
                **self.parts.common_state(),
                "modes": self._modes.state_dict(),
                "callbacks": callbacks,
            }

        return checkpoint.assemble(self.strategy, own, common)

    def load_state_dict(self, saved: Mapping[str, Any], /) -> None:
        """Go on from a checkpoint. One of another model raises before anything has changed."""
        state, ranks, rank = self.state, saved["ranks"], self.strategy.rank
        own, source = ranks[rank % len(ranks)], saved.get("path", "The checkpoint")
        self.parts.check_state(saved, source)
        if "modes" in saved:  # First, since a layer may change its weights with its mode.
            self._modes.load_state_dict(saved["modes"])
        self.parts.load_state(saved, own["parts"], source)
        self._hooks.load_state_dict(saved["callbacks"])
        state.epoch, state.epoch_batch = saved["epoch"], saved["epoch_batch"]
        state.steps_done, state.history = saved["steps_done"], saved["history"]
        state.metrics, state.output = saved["metrics"], own["output"]
        self.evaluated, self.pending_event = saved["evaluated"], saved["owed"]
        self.rows, self.is_skipped = own["rows"], saved["skipped"]
        self.weight = own.get("weight", self.rows)
        self.learning_rates, self.grad_norm = own.get("optimizer_stats", ([], None))
        self._epochs.load_state_dict(own["loader"])
        # The sums of the old ranks are dealt out to the new, so that each counts once.
        inherited = ranks[rank :: self.strategy.world_size]
        self._means = Means(old["means"] for old in inherited)
        self.evaluations.load_state(saved, inherited)
        self._hooks.load_own_state([old.get("callbacks", {}) for old in inherited])
        if rank < len(ranks):
            rng.restore(own["rng"])
        checkpoint.check_world_size(saved, self.strategy, source)


class _LeaveOnSignal:
    def __init__(self, signals: Signals) -> None:
        self._signals = signals

    def on_batch_end(self, state: State) -> None:
        if self._signals.received:
            raise Interrupted


@contextmanager
def observing(modules: Sequence[nn.Module], strategy: Strategy) -> Iterator[None]:
    """Eval mode and no gradients."""
    with EvalMode(modules), torch.no_grad(), strategy.evaluating(modules):
        yield


def read_limits(epochs: int | None, steps: int | None) -> tuple[int | None, int | None]:
    if epochs is None and steps is None:
        raise ValueError("Say how long to train: give epochs=, steps= or both.")
    return optional_integer("epochs", epochs, least=0), optional_integer("steps", steps, least=0)
