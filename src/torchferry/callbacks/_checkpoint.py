"""Save a run, and continue it. docs/formats.md says what each key of a checkpoint holds."""

import re
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal
from weakref import WeakSet

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchferry import rng, tree
from torchferry._base.files import PathLike, exclusive_lock
from torchferry._base.options import optional_integer
from torchferry._convert.move import to_cpu
from torchferry._data.resume import allowing_inexact
from torchferry._progress import announce
from torchferry._train import checkpoint
from torchferry._train.checkpoint import BEST, STEP_FILE, decode, encode
from torchferry._train.experiment import Experiment
from torchferry._train.frozen import left_out
from torchferry._train.hooks import BuiltIn, stateful
from torchferry._train.means import Means, numbers, recordable
from torchferry._train.optimizer import on_this_thread, weights_of
from torchferry._train.parts import all_finite
from torchferry._train.state import State, StepResult, run_of
from torchferry.callbacks._monitor import Best, Monitor

_DRAFT = re.compile(rf"\.({STEP_FILE.pattern}|best\.pt)\.[0-9a-f]{{8}}\.draft")
_STATE_KEYS = ("epoch", "epoch_batch", "steps_done", "metrics", "history", "evaluations")


class Checkpoint(BuiltIn):
    """Save the run in `folder`, and continue from the newest whole file there.

    It saves each epoch or each `every_steps`, when the run ends, and on SIGTERM or Ctrl-C. Of the
    files that it wrote it keeps the last `keep`, or all with `None`. `best` names a metric, whose
    best state is kept as `best.pt`.

    `trainable_only` leaves out the weights that have been frozen and unchanged for the whole run.
    Whatever loads such a file must build them as they were, which is checked.

    A folder of another experiment is refused. `resume="force"` goes on under the new settings.
    """

    _stage = "checkpoints"
    _trainable_only = False
    _is_forced = False
    _experiment: Experiment | None = None  # During a run.

    def __init__(
        self,
        folder: PathLike,
        *,
        every_steps: int | None = None,
        keep: int | None = 2,
        best: str | None = None,
        mode: str | None = None,
        trainable_only: bool = False,
        resume: Literal[True, "force"] = True,
    ) -> None:
        if resume is not True and resume != "force":
            raise ValueError(f'resume must be True or "force", not {resume!r}.')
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
        self._is_forced = resume == "force"
        self._written: list[str] = []

    def _before_resume(self, state: State) -> None:
        run = run_of(state)
        self._written = []
        self._saved_at: object = None
        self._stepped: WeakSet[Optimizer] = WeakSet()  # Those that the user's step has used.
        self._write_error = run.strategy.on_rank_zero(
            self._claim_folder, run.callbacks, run.cleanup
        )
        if self._is_forced:
            run.cleanup.enter_context(allowing_inexact())
        if run.loss is None:
            note = on_this_thread(self._stepped.add)
            run.cleanup.enter_context(register_optimizer_step_post_hook(note))

    def _claim_folder(self, callbacks: list[Any], stack: ExitStack) -> OSError | None:
        """Lock the folder and clear away drafts. If it cannot be written to, return the error."""
        self.folder.mkdir(parents=True, exist_ok=True)
        folder = self.folder.resolve()
        try:
            tempfile.TemporaryFile(dir=folder, prefix=".").close()
        except OSError as error:
            reason = f"Checkpoint cannot write to its folder ({error.strerror}). Give it another"
            return OSError(error.errno, reason, str(self.folder))
        sharing = [
            c for c in callbacks if isinstance(c, Checkpoint) and c.folder.resolve() == folder
        ]
        if sharing[0] is self:
            try:
                stack.enter_context(exclusive_lock(folder / ".torchferry.lock"))
            except BlockingIOError:
                raise RuntimeError(
                    f"Another run is saving checkpoints in {self.folder}. Wait for it, or use a "
                    "new folder."
                ) from None
            stack.callback(_remove, [folder / ".torchferry.lock"])
        _remove([path for path in folder.iterdir() if _DRAFT.fullmatch(path.name)])
        return None

    def _resume(self, state: State) -> None:
        """Load the newest whole step file, if there is one."""
        run = run_of(state)
        if self._watch:
            self._watch[0].check(state)
        first = next(each for each in run.callbacks if isinstance(each, Checkpoint))
        experiment = self._experiment = first._experiment or Experiment(state)
        run.cleanup.callback(delattr, self, "_experiment")
        found = run.strategy.on_rank_zero(checkpoint.read_newest, self.folder)
        if self._trainable_only or found is not None:  # Other callbacks may need it too.
            run.parts.frozen.watch()
        # Of two Checkpoints, the one that is further on decides.
        if found is not None and found[1]["steps_done"] >= state.steps_done:
            path, saved = found
            _restore(state, experiment, decode(saved), path, self._is_forced)
            self._saved_at = _moment(state)
            # A run that has reached its limit would otherwise seem to have trained in no time.
            announce(f"Resuming from {path}, with {state.epoch} epoch(s) done.", run.progress)

    def _set_earlier_best_aside(self) -> None:
        """Rename a `best.pt` that is there before the first step, so that nothing loads it."""
        path = self.folder / BEST
        with suppress(FileNotFoundError, ValueError):  # There is none, or it is not ours.
            if self._write_error is None and checkpoint.read(path) is not None:
                path.rename(path.with_stem(f"earlier-best-{path.stat().st_mtime_ns}"))

    def _best_on_disk(self, name: str) -> float | None:
        """Return the value in `best.pt`, which may be newer than the step file that was loaded."""
        path = self.folder / BEST
        saved = checkpoint.read(path) if path.exists() else None
        if saved is None or "best" not in saved or saved["best"][0] != name:
            return None
        # Part of the first epoch only stood in for a whole one.
        return saved["best"][1] if saved["epoch"] or name in saved["evaluated"] else None

    def on_run_start(self, state: State) -> None:
        strategy = run_of(state).strategy
        if self._saved_at is None:  # State that cannot be saved should fail now, not in an hour.
            self._capture(state)
        if not state.steps_done:
            strategy.on_rank_zero(self._set_earlier_best_aside)
        if self._watch:
            monitor, best = self._watch
            monitor.last_step = None
            best.value = strategy.on_rank_zero(self._best_on_disk, monitor.name)

    def on_batch_start(self, state: State) -> None:
        # Not sooner, since a finished run may be loaded from a read-only folder.
        if self._write_error is not None:
            raise self._write_error

    def on_batch_end(self, state: State) -> None:
        self._save_if_best(state)
        if self._every_steps and state.steps_done % self._every_steps == 0:
            self._save(state)

    def on_epoch_end(self, state: State) -> None:
        self._save_if_best(state, is_epoch_end=True)
        if self._every_steps is None:
            self._save(state)

    def on_run_end(self, state: State) -> None:
        self._save_if_best(state, is_run_end=True)
        self._save(state)

    def _save_if_best(self, state: State, **event: bool) -> None:
        if self._watch:
            monitor, best = self._watch
            value = monitor.poll(state, **event)
            if value is not None and best.is_beaten_by(value):
                self._write(state, BEST, best=(monitor.name, value))
                best.value = value

    def _save(self, state: State) -> None:
        """Write a step file, unless nothing has happened since the last, and prune old ones."""
        if self._saved_at == _moment(state) or not state.steps_done:
            return
        name = f"step-{state.steps_done:09d}.pt"
        # The file lists those about to be pruned too, in case we are killed before that.
        self._written = [*(other for other in self._written if other != name), name]
        self._write(state, name)
        self._saved_at = _moment(state)
        if self._keep is not None:
            old = filter(STEP_FILE.fullmatch, self._written[: -self._keep])
            run_of(state).strategy.on_rank_zero(_remove, [self.folder / each for each in old])
            self._written = self._written[-self._keep :]

    def _write(self, state: State, name: str, **extra: Any) -> None:
        run = run_of(state)
        trained = [w for w in run.parts.optimized() if w.requires_grad or w.grad is not None]
        if run.loss is not None and not all_finite([w for w in trained if not is_lazy(w)]):
            raise FloatingPointError(
                f"The optimizer made a weight infinite or NaN by step {state.steps_done}, so no "
                "checkpoint is written. Lower the learning rate."
            )
        with run.parts.optimizer_modes.evaluating():
            content = self._capture(state) | extra
            run.strategy.on_rank_zero(checkpoint.write, self.folder / name, content)

    def _capture(self, state: State) -> dict[str, Any]:
        assert self._experiment is not None
        frozen = run_of(state).parts.frozen
        token = left_out.set(frozen.fingerprints() if self._trainable_only else None)
        try:
            with rng.fork():  # Somebody's state_dict may draw random numbers.
                return _snapshot(state, self._experiment, self._stepped)
        finally:
            left_out.reset(token)
            self._stepped.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"written": self._written}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._written = list(state["written"])


def _moment(state: State) -> object:
    """Return a value that changes whenever there is something new to save."""
    run = run_of(state)
    return state.steps_done, state.epoch, dict(run.evaluations.steps), run.pending_event


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with suppress(FileNotFoundError, PermissionError):  # Windows cannot remove an open file.
            path.unlink()


def _snapshot(state: State, experiment: Experiment, stepped: Iterable[Optimizer]) -> dict[str, Any]:
    """Return the encoded checkpoint on rank 0, and an empty dict on the others, which must call it.

    `stepped` are the optimizers that the run is seen to use, which it should hold.
    """
    run = run_of(state)
    named = stateful(run.callbacks)
    own = {
        "rng": rng.state(),
        "loader": run.epochs.state_dict(),
        "means": run.means.state_dict(),
        "since_evaluation": run.evaluations.loss.state_dict(),
        "output": numbers(state.output),
        "rows": run.last_step.rows,
        "weight": run.last_step.weight,
        "optimizer_stats": (list(run.last_step.learning_rates), run.last_step.grad_norm),
        "parts": run.parts.own_state(),
        "callbacks": {k: v._rank_state() for k, v in named.items() if hasattr(v, "_rank_state")},
    }
    described = experiment.state_dict()
    ranks = run.strategy.gather_object(to_cpu({k: encode(v, k) for k, v in own.items()}))
    if run.strategy.rank:
        return {}
    common = {
        **{key: getattr(state, key) for key in _STATE_KEYS},
        "metrics": recordable(state.metrics),
        "evaluations_undo": run.evaluations.undo,
        "evaluated": run.evaluations.steps,
        "skipped": run.last_step.is_skipped,
        "owed": run.pending_event,
        "experiment": described,
        **run.parts.common_state(left_out.get()),
        "callbacks": {name: callback.state_dict() for name, callback in named.items()},
    }
    _check_is_saved(stepped, run.parts.optimized(), [own["parts"], common["callbacks"]])
    return {key: encode(value, key) for key, value in common.items()} | {"ranks": ranks}


def _check_is_saved(stepped: Iterable[Optimizer], weights: list[Any], saved: object) -> None:
    """Raise for an optimizer that has other weights, and state that is nowhere in `saved`."""

    def tensor_ids(state: object) -> set[int]:
        return {id(leaf) for leaf in tree.leaves(state) if isinstance(leaf, Tensor)}

    for optimizer in stepped:
        if set(map(id, weights)).issuperset(map(id, weights_of([optimizer]))):
            continue
        moments = tensor_ids(list(optimizer.state.values()))
        is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
        if moments.isdisjoint(tensor_ids(saved)) if moments else is_scheduled:
            raise ValueError(
                f"The run steps an optimizer, {type(optimizer).__name__}, that is not among its "
                "parts, so a resume would start it afresh. Add it to parts=."
            )


def _restore(
    state: State, experiment: Experiment, saved: Mapping[str, Any], path: Path, is_forced: bool
) -> None:
    """Go on from a decoded checkpoint. One of another experiment raises before any change."""
    run = run_of(state)
    rank = run.strategy.rank
    ranks = saved["ranks"]
    own = ranks[rank % len(ranks)]
    # If the number of ranks has changed, the old ones' sums are dealt out so that each counts once.
    inherited = ranks[rank :: run.strategy.world_size]

    run.parts.check_state(saved, path)
    changed = experiment.check(saved, path, is_forced)
    run.parts.load_state(saved, own["parts"])
    for name, callback in stateful(run.callbacks).items():
        if name in saved["callbacks"]:
            callback.load_state_dict(saved["callbacks"][name])
        if hasattr(callback, "_rank_state"):
            states = [old["callbacks"][name] for old in inherited if name in old["callbacks"]]
            callback._load_rank_states(states)
    experiment.adopt(saved, changed)
    for key in _STATE_KEYS:
        setattr(state, key, saved[key])
    state.output = own["output"]
    rates, norm = own["optimizer_stats"]
    run.last_step = StepResult(
        state.output, own["weight"], own["rows"], saved["skipped"], norm, rates
    )
    run.pending_event = saved["owed"]
    run.means = Means(old["means"] for old in inherited)
    run.evaluations.loss = Means(old["since_evaluation"] for old in inherited)
    run.evaluations.steps = saved["evaluated"]
    run.evaluations.undo = saved["evaluations_undo"]
    run.epochs.load_state_dict(own["loader"])
    if rank < len(ranks):
        rng.restore(own["rng"])
    if len(ranks) != run.strategy.world_size:
        warnings.warn(
            f"{path} was written by {len(ranks)} process(es) and there are now "
            f"{run.strategy.world_size}. The run goes on from step {state.steps_done}, but not bit "
            "for bit.",
            RuntimeWarning,
            stacklevel=2,
        )
