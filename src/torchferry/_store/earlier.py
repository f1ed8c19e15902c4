"""Which stored work a run may go on from, and the refusal of another job's."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torchferry._base.messages import option
from torchferry._model.identity import Identity, changes
from torchferry._progress import announce
from torchferry._store.log import Part
from torchferry._store.workspace import Stored, Workspace

Resume = bool | Literal["force"]

_IDENTITIES_KEPT = 4
_CHANGES_NAMED = 5


class Command(NamedTuple):
    """What the command adds to a job. It replaces nothing unasked, and always stores keys."""

    input_name: str  # As a hash.
    notes: dict[str, Any]  # For its next run.
    old_settings: dict[str, Any]  # Its options, in the form in which earlier releases stored them.


class Saving(NamedTuple):
    """Where a result goes, and what becomes of the work that is there."""

    space: Workspace
    resume: Resume
    progress: bool | None
    reuses_finished: bool = False
    command: Command | None = None
    is_trial: bool = False  # Any later job may replace a trial, or go on from it.

    @property
    def has_keys(self) -> bool:
        return bool(self.resume) or self.command is not None

    def refusal(
        self, reason: str, *, is_finished: bool = False, may_force: bool = True
    ) -> ValueError:
        work = f"The unfinished result in {self.space.folder} cannot be resumed"
        if is_finished:
            work = f"{self.space.out} is the result of another job"
        advice = f"Pass {option('resume', False)} to start afresh"
        if may_force:
            advice += f", or {option('resume', 'force')} if the stored rows are still right"
        return ValueError(f"{work}: {reason}. {advice}.")

    def give_up(self, reason: str, *, is_finished: bool) -> None:
        """Raise, unless this is a finished result that the library may compute afresh."""
        if self.command is not None or not is_finished:
            raise self.refusal(reason, is_finished=is_finished)
        announce(f"{self.space.out} is computed afresh: {reason}.", self.progress)


class Earlier(NamedTuple):
    """The record that this run starts with, and the stored rows that it may use."""

    record: dict[str, Any]
    parts: list[Part]
    has_unfinished: bool
    is_trial: bool = False


def check_resume(resume: object, out: object) -> None:
    if not isinstance(resume, bool) and resume != "force":
        raise ValueError(f'resume must be True, False or "force", not {resume!r}.')
    if resume and out is None:
        raise ValueError("resume=True continues a result on disk, so it needs out=.")


def find_earlier(
    saving: Saving, identity: Identity, usable: Callable[[list[Part]], list[Part]], is_begun: bool
) -> Earlier:
    """Raise if the work beside `out` is another job's. `is_begun`: by an earlier release."""
    space = saving.space
    unfinished = _unfinished(saving, identity, usable)
    if unfinished is not None and unfinished.record["out"] == space.state_of_out():
        # That run has decided whether it replaces this `out`, or brings it up to date.
        finished = space.finished() if unfinished.record["reuses_out"] else None
    else:
        finished = None if is_begun else _finished(saving, identity)
    before = (unfinished or finished or Stored({}, [])).record
    known = before.get("identities", [])
    is_same_job = known and not changes(identity, *known)
    command = saving.command or Command("", {}, {})
    record = {
        "identities": with_identity(known, identity) if is_same_job else [identity],
        "has_keys": saving.has_keys,
        "out": space.state_of_out(),
        "reuses_out": finished is not None,
        "is_mixed": before.get("is_mixed", False),
        "is_trial": saving.is_trial,
        "input": "" if before.get("is_trial") else before.get("input", command.input_name),
        "notes": command.notes,
        "contents": finished.record["contents"] if finished else {},
    }
    parts = [part for stored in (finished, unfinished) if stored for part in stored.parts]
    return Earlier(record, parts, unfinished is not None or is_begun, before.get("is_trial", False))


def with_identity(identities: list[Identity], latest: Identity) -> list[Identity]:
    """Add an identity. The first stays, since a new process has that one again."""
    if latest in identities:
        return identities
    return [*identities[:1], *identities[1:][-_IDENTITIES_KEPT:], latest]


def _unfinished(
    saving: Saving, identity: Identity, usable: Callable[[list[Part]], list[Part]]
) -> Stored | None:
    stored = saving.space.unfinished() if saving.resume else None
    if stored is None or not (parts := usable(stored.parts)):
        return None
    if saving.resume != "force" and not stored.record["has_keys"]:
        raise saving.refusal("it was begun without resume=True, so its rows cannot be checked")
    return _if_same_job(saving, identity, stored._replace(parts=parts), is_finished=False)


def _finished(saving: Saving, identity: Identity) -> Stored | None:
    space = saving.space
    if not (saving.resume and saving.reuses_finished and space.out.exists()):
        return None
    stored = space.finished()
    if stored is None and saving.command is not None:
        raise FileExistsError(
            f"{space.out} was not written by this command, or has been changed since. "
            f"Pass {option('resume', False)} to replace it."
        )
    return stored and _if_same_job(saving, identity, stored, is_finished=True)


def _if_same_job(
    saving: Saving, identity: Identity, stored: Stored, *, is_finished: bool
) -> Stored | None:
    if saving.resume == "force" or not (changed := changes(identity, *stored.record["identities"])):
        return stored
    if len(changed) > _CHANGES_NAMED:
        # "the weights of model" tells more than any of the attributes that changed with them.
        changed.sort(key=lambda name: not name.startswith("the "))
        changed[_CHANGES_NAMED:] = [f"{len(changed) - _CHANGES_NAMED} more"]
    if not stored.record["is_trial"]:
        saving.give_up(f"there is a change in {', '.join(changed)}", is_finished=is_finished)
    return None
