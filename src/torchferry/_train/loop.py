"""`Loop`: the one loop behind `fit`, `evaluate` and `Recipe`."""

import functools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from torchferry._convert.devices import is_accelerator
from torchferry._convert.move import detach
from torchferry._progress import Progress
from torchferry._train.epochs import Limits, MicroBatch
from torchferry._train.hooks import BuiltIn, Stages, runs_user_code
from torchferry._train.means import Means, numbers, recordable
from torchferry._train.metrics import Metrics, output_and_target
from torchferry._train.optimizer import learning_rates
from torchferry._train.signals import Interrupted, StopVote
from torchferry._train.state import Run, State, StepResult, run_of

Step = Callable[[list[MicroBatch], State], StepResult]
Batches = list[list[MicroBatch]]
UserStep = Callable[[Any], Any]


class Loop:
    """Runs a step over epochs of batches, and calls the callbacks around it.

    In training, the ranks agree on each step. In an evaluation they meet only at the end.
    """

    def __init__(self, step: Step, run: Run) -> None:
        self.state = State()
        self._step = step
        self._run = run
        self._stages = Stages.of(run.callbacks)
        self._callbacks = [callback for stage in self._stages for callback in stage]
        self._is_training = run.epochs.shard.mode == "lockstep"
        self._runs_user_code = run.loss is None or any(map(runs_user_code, run.callbacks))
        device = run.epochs.pipeline.device
        self._may_run_ahead = not self._runs_user_code and bool(device and is_accelerator(device))
        self._ahead: Future[Batches] | None = None  # The next step's, if they are loaded already.
        self._vote = None
        if self._is_training and run.strategy.world_size > 1:
            self._vote = StopVote(run.strategy, every_step=self._runs_user_code)

    def run(self, limits: Limits) -> State:
        """Run until a limit is reached or a callback stops the run. Earlier runs count."""
        state = self.state
        run = self._run
        run.epochs.check_limits(limits)
        run.limits = limits
        with run.cleanup as stack:
            if self._stages.checkpoints:
                stack.enter_context(run.signals.deferred())
            stack.enter_context(run.parts.modes.training())
            run.parts.optimizer_modes.begin_run()
            stack.callback(run.parts.optimizer_modes.end_run)
            stack.enter_context(run.replica.own_randomness())
            state._stopping = False
            state._running = run
            stack.callback(setattr, state, "_running", None)
            self._start()
            while not self._run_to_end():
                for checkpoint in self._stages.checkpoints:
                    checkpoint._save(state)
                if not run.signals.call_handler():
                    break
        return state

    def _start(self) -> None:
        for callback in self._callbacks:
            if isinstance(callback, BuiltIn):
                callback._before_resume(self.state)
        for checkpoint in self._stages.checkpoints:
            checkpoint._resume(self.state)
        self._run.after_start = []
        with self._run.parts.starting():
            self._emit("on_run_start", self._callbacks)
        for action in self._run.after_start:
            action(self.state)

    def _run_to_end(self) -> bool:
        """Run the remaining epochs, and return `False` if a signal came first."""
        try:
            self._run.parts.optimizer_modes.begin_run()
            with self._progress_bar() as progress, ExitStack() as stack:
                stack.callback(self._run.settle)
                self._run_epochs(progress)
            self._end_run()
        except Interrupted:
            if not self._stages.checkpoints:  # This is an evaluation within the interrupted run.
                raise
            return False
        except BaseException:
            self._run.epochs.rewind()
            raise
        return True

    def _run_epochs(self, progress: Progress) -> None:
        state = self.state
        run = self._run
        if run.pending_event == "on_batch_end":
            self._end_step()
        elif run.pending_event == "on_epoch_end":
            self._end_epoch()
        while not self._is_done(vote_now=True) or run.epochs.is_at_end:
            if not run.is_mid_epoch:
                run.epochs.cursor.begin_epoch()
                run.means = Means()
                state.epoch_batch = 0
                self._emit("on_epoch_start", self._callbacks)
                continue
            progress.label = self._label()
            may_have_thawed = True
            while batches := self._fetch():
                if self._callbacks:
                    self._emit("on_batch_start", self._callbacks)
                if may_have_thawed:
                    run.parts.follow_thawing()
                    may_have_thawed = self._runs_user_code  # Ours thaw only between epochs.
                is_quiet = self._may_run_ahead and self._plan_running_ahead()
                self._run_step(batches)
                if self._callbacks:
                    self._end_step()
                progress.advance()
                # After an epoch's last batch, the epoch is still closed.
                if not is_quiet and self._is_done(self._may_run_ahead) and not run.epochs.is_at_end:
                    return
            run.settle()
            run.epochs.end_epoch(state.epoch)
            state.epoch += 1
            state.metrics.update(run.means.values(run.strategy))
            self._end_epoch()

    def _plan_running_ahead(self) -> bool:
        """Let the host go on before the coming step has ended, and return whether it may.

        It may if the run cannot end or be saved there. Then all that draws random numbers keeps its
        order, and no checkpoint holds a generator that is ahead of its place in the data.
        """
        run = self._run
        step = self.state.steps_done + 1
        due = {c._stage for c in self._callbacks if c._every_steps and step % c._every_steps == 0}
        may_end = due & {"evaluations", "checkpoints"} or step >= run.limits.steps
        is_quiet = not (may_end or self._agreed_signal())
        run.read_ahead = self._read_ahead if is_quiet else lambda: None
        run.may_be_late = is_quiet and not due
        return is_quiet

    def _read_ahead(self) -> None:
        self._ahead = Future()
        try:
            self._ahead.set_result(self._load())
        except Exception as error:  # It is raised in its turn, once this step has finished.
            self._ahead.set_exception(error)

    def _load(self) -> Batches:
        is_first = not self.state.epoch_batch
        return self._run.signals.fetch(self._run.epochs.next_step, is_first)

    def _fetch(self) -> Batches:
        """Load the next step's batches into the state. There are none at the end of an epoch."""
        epochs = self._run.epochs
        signals = self._run.signals
        ahead = self._ahead
        self._ahead = None
        try:
            batches = self._load() if ahead is None else ahead.result()
        except Exception as error:
            if self._vote or not signals.has_caused(error):
                raise
            epochs.rewind()
            raise Interrupted from None
        if batches:
            self.state.batch, self.state.device_batch = epochs.for_callbacks(batches)
        return batches

    def _run_step(self, batches: Batches) -> None:
        """Run the step, and count and record its result."""
        state = self.state
        run = self._run
        rates = learning_rates(run.parts.optimizers) if run.needs_optimizer_stats else ()
        result = self._step([each for batch in batches for each in batch], state)
        result.learning_rates = rates
        for output, target in result.predictions:
            for listener in run.prediction_listeners:
                listener(output, target)
        result.predictions = ()  # Their memory is free for the next step.
        run.last_step = result
        if run.late:
            run.late.append(functools.partial(self._record, result, state.steps_done))
        else:
            self._record(result, state.steps_done)
        run.epochs.cursor.position += len(batches)
        state.output = result.output
        state.steps_done += 1
        state.epoch_batch += len(batches)

    def _record(self, result: StepResult, steps_before: int) -> None:
        run = self._run
        run.means.add(result.output, result.weight)
        if self._stages.evaluations:
            loss = result.output.get("loss")
            run.evaluations.add_step(self.state.evaluations, steps_before, loss, result.weight)

    def _end_step(self) -> None:
        first, evaluations, others, logs, checkpoints = self._stages
        self._run.pending_event = "on_batch_end"
        self._emit("on_batch_end", first + evaluations)
        self._run.pending_event = None
        self._emit("on_batch_end", others + logs + checkpoints)

    def _end_epoch(self) -> None:
        first, evaluations, others, logs, checkpoints = self._stages
        self._run.pending_event = "on_epoch_end"
        self._emit("on_epoch_end", first + evaluations)
        self._run.pending_event = None
        self.state.history.append(recordable(self.state.metrics))
        self._emit("on_epoch_end", others + logs)
        self.state.history[-1].update(recordable(self.state.metrics))
        self._emit("on_epoch_end", checkpoints)

    def _end_run(self) -> None:
        first, evaluations, others, logs, checkpoints = self._stages
        if self._run.is_mid_epoch:
            self.state.metrics.update(self._run.means.values(self._run.strategy))
        self._run.replica.sync_buffers()
        self._run.parts.optimizer_modes.end_run()
        # The last checkpoint must hold the run as it would go on, so it comes before callbacks
        # that tidy up, as early stopping does by putting the best weights back.
        self._emit("on_run_end", first + evaluations + logs + checkpoints + others)

    def _emit(self, event: str, callbacks: list[Any]) -> None:
        for callback in callbacks:
            if (method := getattr(callback, event, None)) is not None:
                method(self.state)

    def _is_done(self, vote_now: bool = False) -> bool:
        """Whether a limit or a stop has been reached. After a signal, it raises `Interrupted`."""
        if self._agreed_signal(vote_now):
            raise Interrupted
        return self.state._stopping or self._run.limits.are_reached(self.state)

    def _agreed_signal(self, vote_now: bool = False) -> int:
        """Return the signal that any rank has had, or 0. The ranks also agree on a stop."""
        signals = self._run.signals
        signal = signals.received
        if self._vote:
            self.state._stopping, signal = self._vote(self.state._stopping, signal, now=vote_now)
            signals.received = signals.received or signal
        return signal

    def _progress_bar(self) -> Progress:
        state = self.state
        run = self._run
        totals = run.epochs.totals(run.limits, state.epoch, state.steps_done)
        steps = min(totals.steps, run.limits.steps)

        def figures() -> dict[str, float]:
            evaluated = numbers({name: state.metrics.get(name) for name in run.evaluations.steps})
            return dict(list((run.means.values() | evaluated).items())[:4])

        return Progress(
            None if steps == math.inf else max(int(steps), state.steps_done),
            show=run.progress,
            label=self._label(),
            unit="step",
            done=state.steps_done,
            details=figures,
        )

    def _label(self) -> str:
        last = self._run.limits.epochs
        label = f"epoch {min(self.state.epoch + 1, last)}"
        if not self._is_training:
            return "evaluating"
        return label if last == math.inf else f"{label}/{last}"


def user_step(step: UserStep, metrics: Metrics | None = None) -> Step:
    """Adapt a user's `step(batch)` to the loop. Its "output" and "target" feed `metrics`."""

    def run_step(micro_batches: list[MicroBatch], state: State) -> StepResult:
        rows = micro_batches[0].rows
        output = step(state.device_batch)
        if metrics is not None and metrics.named:
            metrics.update(*output_and_target(output), micro_batches[0])
            output = {key: output[key] for key in output if key not in ("output", "target")}
        if not isinstance(output, Mapping | None):
            raise TypeError(
                f"step returned a {type(output).__name__}. "
                'Return a dict, such as {"loss": loss}, or nothing.'
            )
        result = StepResult(detach(dict(output or {})), rows, rows)
        if rows and run_of(state).prediction_listeners:
            result.predictions = [output_and_target(result.output)]
        return result

    return run_step
