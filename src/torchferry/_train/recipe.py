"""The one loop."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchferry._base.options import optional_number
from torchferry._batch.placing import Placer
from torchferry._convert.devices import Device, as_device
from torchferry._convert.move import detach
from torchferry._data.pipeline import Feed, Piece, Step
from torchferry._data.resume import Cycle
from torchferry._model.caller import Prepare, read_prepare
from torchferry._progress import Progress
from torchferry._strategy.group import combine, world_size
from torchferry._train.hooks import CHECKPOINT, Hooks, turn_of
from torchferry._train.means import Means, numbers
from torchferry._train.parts import Parts
from torchferry._train.signals import Interrupted, Signals
from torchferry._train.state import State
from torchferry._train.votes import Ranks
from torchferry.dist._wrap import share_buffers, wrappers_in


class Recipe:
    """Run `step(batch)` over a loader, with callbacks and exact resume.

    The step owns backward and the optimizers, and returns a dict or nothing. Its numbers are
    averaged over each epoch's rows. `parts` names everything with a `state_dict`: models, which
    `device` moves, optimizers, and second loaders made with `cycle`.

    >>> Recipe(lambda batch: {"size": len(batch)}, [[1, 2, 3], [4]]).run(1).history
    [{'size': 2.5}]
    """

    def __init__(
        self,
        step: Step,
        loader: Iterable[Any],
        *,
        device: Device = None,
        prepare: Prepare | None = None,
        parts: Mapping[str, Any] | None = None,
        callbacks: Iterable[Any] = (),
        progress: bool | None = None,
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function of one batch, not a {type(step).__name__}.")
        hooks, target, shared = Hooks(callbacks), as_device(device), world_size() > 1
        held = Parts(parts, target)
        if shared:
            held.check_wrapped()
        feed = Feed(loader, read_prepare(prepare), Placer(target, for_model=False), shared=shared)
        self._assemble(
            step, feed, held, hooks, Ranks(every_step=True) if shared else None, progress
        )

    def _assemble(
        self,
        step: Step,
        feed: Feed,
        parts: Parts,
        hooks: Hooks,
        ranks: Ranks | None,
        progress: bool | None,
    ) -> None:
        self.state = State()
        self._step, self._feed, self._parts, self._hooks = step, feed, parts, hooks
        self._ranks, self._show = ranks, progress
        self._means = Means()
        self._signals = Signals(enabled=False)
        self._owed: str | None = None  # An event that a signal cut short in its evaluation.
        self._pieces: list[Piece] = []
        weakref.finalize(self, feed.close)

    @classmethod
    def from_model(
        cls,
        model: nn.Module,
        train: Iterable[Any],
        valid: Iterable[Any] | None = None,
        *,
        optimizer: Any,
        every_steps: int | None = None,
        device: Device = None,
        prepare: Prepare | None = None,
        parts: Mapping[str, Any] | None = None,
        callbacks: Iterable[Any] = (),
        progress: bool | None = None,
    ) -> "Recipe":
        """A recipe whose step is `model.train_step(batch, optimizer)`.

        Each epoch, or each `every_steps`, it runs `model.validation_step(batch)` over `valid`.
        Without `valid` it calls `model.after_train()`, if there is one.
        """
        from torchferry.callbacks._periodic import Call, Evaluate

        train_step = _method(model, "train_step")
        checks: list[Any] = []
        if valid is not None:
            checks.append(
                Evaluate(_method(model, "validation_step"), valid, every_steps=every_steps)
            )
        elif hasattr(model, "after_train"):
            checks.append(Call(_method(model, "after_train"), every_steps=every_steps))
        return cls(
            lambda batch: train_step(batch, optimizer),
            train,
            device=device,
            prepare=prepare,
            parts={"model": model, **_named_optimizers(optimizer), **(parts or {})},
            callbacks=[*checks, *callbacks],
            progress=progress,
        )

    def run(self, epochs: int | None = None, *, steps: int | None = None) -> State:
        """Run until `epochs` epochs or `steps` steps are done in all, counting earlier runs."""
        self._set_limits(epochs, steps)
        state, hooks = self.state, self._hooks
        state._stopping = False
        is_saved = any(turn_of(callback) == CHECKPOINT for callback in hooks.callbacks)
        with ExitStack() as stack:
            self._signals = stack.enter_context(Signals(enabled=is_saved))
            stack.enter_context(self._parts.training())
            if self._ranks:
                stack.enter_context(self._ranks.own_randomness())
            state._running = self
            stack.callback(setattr, state, "_running", None)
            stack.callback(hooks.tell, "_close", state)
            hooks.tell("_resume", state)
            hooks.emit("on_run_start", state)
            try:
                with self._progress() as display:
                    self._loop(display)
                self._end_run()
            except Interrupted:
                if not self._signals.received:  # This is the evaluation inside an interrupted run.
                    raise
                hooks.tell("_save", state)
            except BaseException:
                self._feed.rewind()
                raise
        self._signals.deliver()
        return state

    def _loop(self, display: Progress) -> None:
        state, cursor, emit = self.state, self._feed.cursor, self._hooks.emit
        if self._owed:
            self._announce(self._owed)
        while not self._is_done(now=True) or self._feed.is_at_end:
            if not cursor.is_open:
                cursor.begin_pass()
                state.epoch_batch = 0
                self._means = Means()
                emit("on_epoch_start", state)
                continue
            display.label = self._label()
            while self._fetch():
                emit("on_batch_start", state)
                self._record(self._step(state.device_batch))
                self._announce("on_batch_end")
                display.advance()
                # After an epoch's last batch, the epoch is still closed.
                if self._is_done() and not self._feed.is_at_end:
                    return
            self._check_epoch_had_batches()
            cursor.end_pass()
            state.epoch += 1
            state.metrics.update(self._means.values(over_ranks=self._feed.shared))
            self._announce("on_epoch_end")

    def _fetch(self) -> bool:
        """Put the next step's batches into the state. False at the end of the epoch."""
        signals = self._signals
        try:
            signals.begin_fetch()
            pieces = self._feed.next_step()
        except Exception as error:
            signals.is_fetching = False
            if self._ranks or not signals.explain(error):
                raise
            self._feed.rewind()
            raise Interrupted from None
        signals.is_fetching = False
        if pieces is None:
            return False
        if self.state.epoch_batch == 0 or not self._pieces:
            signals.watch_workers()
        self._pieces = pieces
        if self._feed.group == 1:
            self.state.batch, self.state.device_batch = pieces[0][:2]
        else:
            self.state.batch = [piece.batch for piece in pieces]
            self.state.device_batch = [piece.moved for piece in pieces]
        return True

    def _record(self, output: Any) -> None:
        state, pieces = self.state, self._pieces
        if type(output) is not dict and not isinstance(output, Mapping | None):
            raise TypeError(
                f"step returned a {type(output).__name__}. "
                'Return a dict, such as {"loss": loss}, or nothing.'
            )
        state.output = detach(dict(output or {}))
        state._rows = sum([piece.rows for piece in pieces])
        self._means.add(state.output, state._rows)
        state.steps_done += 1
        state.epoch_batch += len(pieces)
        self._feed.cursor.position += len(pieces)

    def _announce(self, event: str) -> None:
        self._owed = event
        try:
            self._hooks.emit(event, self.state)
        except Exception:
            self._owed = None
            raise
        self._owed = None

    def _is_done(self, now: bool = False) -> bool:
        """Whether a limit or a stop has been reached. After a signal, it raises `Interrupted`."""
        state = self.state
        if (
            self._ranks.vote(state, self._signals, now=now)
            if self._ranks
            else self._signals.received
        ):
            raise Interrupted
        return state._stopping or state.steps_done >= self._steps or state.epoch >= self._epochs

    def _end_run(self) -> None:
        if self._feed.cursor.is_open:
            self.state.metrics.update(self._means.values(over_ranks=self._feed.shared))
        if self._ranks:
            share_buffers(self._wrappers())
        self._hooks.emit("on_run_end", self.state)

    def _set_limits(self, epochs: int | None, steps: int | None) -> None:
        epochs, steps = read_limits(epochs, steps)
        loader = self._feed.loader
        if steps is None and isinstance(loader, Cycle):
            raise ValueError("A cycle never ends an epoch, so give steps=.")
        if steps is None and epochs and epochs > 1 and isinstance(loader, Iterator):
            raise ValueError(
                f"The data is an iterator, which will be spent after 1 of {epochs} epochs. "
                "Pass something that can be opened again, such as a DataLoader, or give steps=."
            )
        self._epochs = float("inf") if epochs is None else epochs
        self._steps = float("inf") if steps is None else steps

    def _check_epoch_had_batches(self) -> None:
        batches: float = self._feed.cursor.position
        if self._feed.shared and not self._ranks:  # In evaluation a rank may rightly have none.
            (batches,) = combine([batches])
        if not batches:
            raise ValueError(
                f"The data gave no batches in epoch {self.state.epoch + 1}. It may be empty, "
                "smaller than one batch with drop_last, or an iterator that is spent."
            )

    def _progress(self) -> Progress:
        per_epoch = -(-(self._feed.length or 0) // self._feed.group)
        total = min(self._steps, self._epochs * per_epoch if per_epoch else float("inf"))

        def figures() -> dict[str, float]:
            return dict(list((self._means.values() | self._evaluations()).items())[:4])

        return Progress(
            None if total == float("inf") else max(int(total), self.state.steps_done),
            show=self._show,
            label=self._label(),
            unit="step",
            done=self.state.steps_done,
            details=figures,
        )

    def _evaluations(self) -> dict[str, float]:
        metrics = numbers(self.state.metrics)
        return {name: metrics[name] for name in self.state._evaluated if name in metrics}

    def _label(self) -> str:
        if self._epochs == float("inf"):
            return f"epoch {self.state.epoch + 1}"
        return f"epoch {min(self.state.epoch + 1, self._epochs)}/{self._epochs}"

    # What `fit` does differently.

    def _wrappers(self) -> list[DistributedDataParallel]:
        return wrappers_in(self._parts.modules)

    def _expected_metrics(self) -> list[str] | None:
        """The metrics that the run will have, if they are known before it starts."""
        return None

    def _may_name_losses(self) -> bool:
        """Whether the loss may be a mapping, whose keys only its first call shows."""
        return True

    def _check_savable(self) -> None:
        """Raise if the run is in a state that no checkpoint should hold."""


def read_limits(epochs: int | None, steps: int | None) -> tuple[int | None, int | None]:
    if epochs is None and steps is None:
        raise ValueError("Say how long to train: give epochs=, steps= or both.")
    return optional_number("epochs", epochs, least=0), optional_number("steps", steps, least=0)


def _method(model: Any, name: str) -> Callable[..., Any]:
    if isinstance(model, DistributedDataParallel):
        raise TypeError(
            "A wrapped model's own methods bypass DDP, and their gradients would not be shared. "
            "Wrap the networks inside it instead: self.net = ferry.dist.wrap(net)."
        )
    method: Callable[..., Any] | None = getattr(model, name, None)
    if not callable(method):
        raise TypeError(f"from_model needs {type(model).__name__}.{name}. Define it, or use fit.")
    return method


def _named_optimizers(optimizer: Any) -> dict[str, Any]:
    if isinstance(optimizer, Mapping | list | tuple):
        pairs = optimizer.items() if isinstance(optimizer, Mapping) else enumerate(optimizer)
        return {f"optimizer_{key}": part for key, part in pairs}
    return {"optimizer": optimizer}
