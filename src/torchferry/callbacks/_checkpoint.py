"""Save a run, and continue it."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchferry import rng
from torchferry._base.files import PathLike
from torchferry._base.options import optional_integer
from torchferry._progress import announce
from torchferry._train.hooks import BuiltIn, Priority
from torchferry._train.module_state import leaving_out
from torchferry._train.state import Run, State, run_of
from torchferry._train.storable import decode
from torchferry.callbacks import _checkpoint_files as files
from torchferry.callbacks import _checkpoint_lock as lock
from torchferry.callbacks._monitor import Best, Monitor


class Checkpoint(BuiltIn):
    """Save the run in `folder`, and continue from the newest whole file there.

    It saves each epoch or each `every_steps`, when the run ends, and on SIGTERM or Ctrl-C. Of the
    files that it wrote it keeps the last `keep`, or all with `None`. `best` names a metric, whose
    best state is kept as `best.pt`.

    `trainable_only` leaves out the weights that have been frozen and unchanged for the whole run.
    Whatever loads such a file must build them as they were, which is checked.
    """

    _priority = Priority.CHECKPOINT
    _write_error: OSError | None = None
    _trainable_only = False

    def __init__(
        self,
        folder: PathLike,
        *,
        every_steps: int | None = None,
        keep: int | None = 2,
        best: str | None = None,
        mode: str | None = None,
        trainable_only: bool = False,
    ) -> None:
        if not isinstance(trainable_only, bool):
            raise TypeError(f"trainable_only must be True or False, not {trainable_only!r}.")
        if best is None and mode is not None:
            raise ValueError("mode says which value of a metric is best, so it needs best=.")
        self.folder = Path(folder)
        if self.folder.suffix in (".pt", ".pth", ".ckpt") and not self.folder.is_dir():
            raise ValueError(f"Checkpoint takes a folder for its files, not {self.folder.name!r}.")
        self._every_steps = optional_integer("every_steps", every_steps)
        self._keep = optional_integer("keep", keep)
        self._watch = None if best is None else (Monitor(best), Best(best, mode))
        self._trainable_only = trainable_only
        self._written: list[str] = []
        self._saved_at: object = None

    def _on_resume(self, state: State) -> None:
        run = run_of(state)
        if self._watch:
            self._watch[0].check(state)
            self._watch[0].last_step = self._watch[1].value = None
        self._written, self._saved_at = [], None
        self._write_error = run.strategy.broadcast(lambda: lock.acquire(self.folder, run))
        run.strategy.broadcast(lambda: files.remove_drafts(self.folder))
        found = run.strategy.broadcast(lambda: files.newest(self.folder))
        if self._trainable_only or found is not None:  # Other callbacks may need it too.
            run.parts.frozen.watch()
        # Of two Checkpoints, the one that is further on decides.
        if found is not None and found[1]["steps_done"] >= state.steps_done:
            run.load_state_dict(decode(found[1]) | {"path": str(found[0])})
            self._saved_at = _moment(state)
            # A run that has reached its limit would otherwise seem to have trained in no time.
            announce(f"Resuming from {found[0]}, with {state.epoch} epoch(s) done.", run.progress)
        if self._watch:
            self._watch[1].value = run.strategy.broadcast(self._best_on_disk)
            if found is None and self._watch[1].value is not None:
                warnings.warn(
                    f"{self.folder / files.BEST} is from an earlier run, and will be replaced only "
                    f"by a state that beats its {self._watch[1].value}.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def _best_on_disk(self) -> float | None:
        """`best.pt` may be newer than the checkpoint that the run goes on from."""
        path = self.folder / files.BEST
        saved = (files.read(path) if path.exists() else None) or {}
        name, value = saved.get("best", (None, None))
        if saved and not saved["epoch"] and name not in saved["evaluated"]:
            return None  # Part of the first epoch only stood in for a whole one.
        return value if self._watch and name == self._watch[0].name else None

    def on_run_start(self, state: State) -> None:
        # State that cannot be saved should fail now, and not an hour from now.
        if self._saved_at is None:
            with rng.fork():
                self._capture(run_of(state))

    def _capture(self, run: Run) -> dict[str, Any]:
        with leaving_out(run.parts.frozen.fingerprints() if self._trainable_only else None):
            return run.state_dict() or {}

    def on_batch_start(self, state: State) -> None:
        # Not sooner, since a finished run may be loaded from a read-only folder.
        if self._write_error is not None:
            raise self._write_error

    def _on_close(self, state: State) -> None:
        lock.release(run_of(state))

    def on_batch_end(self, state: State) -> None:
        is_due = self._every_steps is not None and state.steps_done % self._every_steps == 0
        self._react(state, is_due)

    def on_epoch_end(self, state: State) -> None:
        self._react(state, self._every_steps is None, is_epoch_end=True)

    def on_run_end(self, state: State) -> None:
        self._react(state, True, is_run_end=True)

    def _react(self, state: State, is_due: bool, **event: bool) -> None:
        if self._watch:
            monitor, best = self._watch
            value = monitor.poll(state, **event)
            if value is not None and best.is_beaten_by(value):
                self._write(state, files.BEST, best=(monitor.name, value))
                best.value = value
        if is_due:
            self._save(state)

    def _on_interrupt(self, state: State) -> None:
        self._save(state)

    def _save(self, state: State) -> None:
        if self._saved_at == _moment(state) or not state.steps_done:
            return
        name, before = files.name_for(state.steps_done), self._written
        # The file lists those about to be pruned too, in case we are killed before that.
        self._written = [*(other for other in before if other != name), name]
        try:
            self._write(state, name)
        except BaseException:
            self._written = before
            raise
        self._saved_at = _moment(state)
        if self._keep is not None:
            old, self._written = self._written[: -self._keep], self._written[-self._keep :]
            run_of(state).strategy.broadcast(lambda: files.remove(self.folder, old))

    def _write(self, state: State, name: str, **extra: Any) -> None:
        run = run_of(state)
        run.check_weights()
        # Somebody's state_dict may draw random numbers.
        with run.optimizer_modes.evaluating(), rng.fork():
            content = {**self._capture(run), **extra}
            run.strategy.broadcast(lambda: files.write(self.folder / name, content))

    def state_dict(self) -> dict[str, Any]:
        return {"written": self._written}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._written = list(state["written"])


def _moment(state: State) -> object:
    run = run_of(state)
    return state.steps_done, state.epoch, dict(run.evaluated), run.pending_event
