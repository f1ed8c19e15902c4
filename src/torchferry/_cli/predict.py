"""`torchferry predict`, from its arguments to its last line."""

import os
import time
from argparse import Namespace
from typing import Any

import xxhash

from torchferry._base.extras import require
from torchferry._base.messages import counted
from torchferry._cli.messages import say
from torchferry._cli.models import load_model
from torchferry._store.earlier import Command, Resume
from torchferry._store.manifest import read_manifest
from torchferry._store.workspace import Workspace
from torchferry._strategy import choose_strategy
from torchferry.tasks._library import library_task

_SEPARATE_COLUMNS = (
    "The columns of --inputs are separate arguments, because one holds text. "
    "If it should be numbers, pass --types COLUMN=float."
)


def predict(args: Namespace) -> None:
    """Whatever can be checked without the model is, as loading it may take minutes."""
    require("pyarrow", "tables")
    from torchferry._cli.inputs import at_sample_rate, open_input
    from torchferry._table.run import TableOptions, check_out, run_table

    out, strategy = args.output, choose_strategy(is_patient=True)
    check_out(out)
    _check_is_no_input(out, [args.input])
    data, inputs = open_input(args)
    _check_is_no_input(out, [file.path for file in getattr(data, "_files", ())])
    options = load_model(args)
    if task := library_task(options.model):
        data = at_sample_rate(data, task.sample_rate, args)

    resume: Resume = "force" if args.force_resume else not args.overwrite
    job = TableOptions(inputs, args.keep, out, resume, args.max_errors, True, args.prefix)
    notes: dict[str, Any] = {}
    if args.optimize is not False:
        from torchferry._cli.optimizing import optimized

        steps = (
            strategy.on_rank_zero(lambda: _earlier_steps(out, args.optimize)) if resume else None
        )
        options = optimized(options, data, job, args.optimize, steps, strategy)
        notes = {"tolerance": args.optimize, "steps": list(getattr(options.model, "steps", ()))}
    settings = (
        {"task": args.task, "options": repr(sorted(args.option.items()))} if args.task else {}
    )
    name = xxhash.xxh3_64_hexdigest(os.fsencode(os.path.basename(os.path.abspath(args.input))))
    job = job._replace(command=Command(name, notes, settings | notes))
    start = time.monotonic()
    try:
        outcome = run_table(options, data, job)
    except TypeError as error:
        if isinstance(inputs, tuple) and "positional argument" in str(error):
            raise TypeError(f"{error}. {_SEPARATE_COLUMNS}") from error
        raise
    computed = max(outcome.rows - outcome.reused - outcome.failed, 0)
    counts = f"{outcome.reused:,} reused, {computed:,} computed, {outcome.failed:,} failed"
    done = f"Wrote {out}" if outcome.is_rewritten else f"{out} is up to date"
    say(f"{done}: {counted(outcome.rows, 'row')} ({counts}) in {time.monotonic() - start:.1f} s.")


def _check_is_no_input(out: str, paths: list[str]) -> None:
    if os.path.realpath(out) in map(os.path.realpath, paths):
        raise ValueError(f"OUTPUT, {out!r}, would be read as INPUT too. Give it another path.")


def _earlier_steps(out: str, tolerance: float | None) -> tuple[str, ...] | None:
    """What an earlier search chose for this result. Another search might choose otherwise."""
    space = Workspace(out)
    found = [record["notes"] for record in space.records()]
    if (old_run := space.folder / "run.json").exists():
        found.insert(0, read_manifest(old_run)["tree"].get("settings", {}))
    notes = found[0] if found else {}
    return tuple(notes["steps"]) if "steps" in notes and notes["tolerance"] == tolerance else None
