"""`torchferry predict`, from its arguments to its last line."""

import os
import time
from argparse import Namespace
from typing import Any

import xxhash

from torchferry._base.extras import require
from torchferry._base.messages import counted
from torchferry._cli.messages import say, show_rows
from torchferry._cli.models import load_model
from torchferry._cli.tasks import task_name
from torchferry._store.earlier import Command, Resume
from torchferry._store.manifest import read_manifest
from torchferry._store.workspace import Workspace
from torchferry._strategy import choose_strategy
from torchferry.tasks._language import columns_in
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
    if not args.is_code:
        args.task = task_name(args)
    if is_prompted := args.task == "text-generation" and "prompt" in args.option:
        args.inputs = args.inputs or columns_in(args.option["prompt"])
    data, inputs, left_out = open_input(args)
    if is_prompted:
        inputs = {name: name for name in args.inputs}

    resume: Resume = "force" if args.force_resume else not args.overwrite
    earlier = strategy.on_rank_zero(lambda: _earlier_notes(out)) if resume else {}
    # Only a result that an earlier release began names its task. It ran the library's own call.
    notes: dict[str, Any] = {"task": args.task} if "task" in earlier else {}
    options = load_model(args, is_plain="task" in earlier)
    if task := library_task(options.model):
        data = at_sample_rate(data, task.sample_rate, args)
    job = TableOptions(inputs, args.keep, out, resume, args.max_errors, True, args.prefix)
    if args.optimize is not False:
        from torchferry._cli.optimizing import optimized

        # Another search might choose other steps.
        is_chosen = "steps" in earlier and earlier["tolerance"] == args.optimize
        steps = tuple(earlier["steps"]) if is_chosen else None
        options = optimized(options, data, job, args.optimize, steps, strategy)
        notes |= {"tolerance": args.optimize, "steps": list(getattr(options.model, "steps", ()))}
    settings = {"options": repr(sorted(args.option.items()))} if args.task else {}
    name = xxhash.xxh3_64_hexdigest(os.fsencode(os.path.basename(os.path.abspath(args.input))))
    job = job._replace(command=Command(name, notes, settings | notes), limit=args.limit)
    start = time.monotonic()
    try:
        outcome = run_table(options, data, job)
    except TypeError as error:
        if isinstance(inputs, tuple) and "positional argument" in str(error):
            raise TypeError(f"{error}. {_SEPARATE_COLUMNS}") from error
        raise
    if args.limit and strategy.rank == 0:
        show_rows(outcome.table.to_arrow() if outcome.is_saved else outcome.table)
    say(_last_line(outcome, out, time.monotonic() - start) + left_out)


def _last_line(outcome: Any, out: str, seconds: float) -> str:
    computed = max(outcome.rows - outcome.reused - outcome.failed, 0)
    counts = f"{outcome.reused:,} reused, {computed:,} computed, {outcome.failed:,} failed"
    done = f"Wrote {out}" if outcome.is_rewritten else f"{out} is up to date"
    if not outcome.is_saved:
        done = f"Left {out} as it is"
    events = "".join(f" {counted(rows, 'row')} {what}." for what, rows in outcome.counts.items())
    return f"{done}: {counted(outcome.rows, 'row')} ({counts}) in {seconds:.1f} s.{events}"


def _earlier_notes(out: str) -> dict[str, Any]:
    """What the last run of the command noted beside this result."""
    space = Workspace(out)
    if (old_run := space.folder / "run.json").exists():
        return dict(read_manifest(old_run)["tree"].get("settings", {}))
    return next((record["notes"] for record in space.records()), {})
