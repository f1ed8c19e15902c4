"""`predict`, `train` and `report`, from their arguments to their last line."""

import os
import time
from argparse import Namespace
from typing import Any

import xxhash

import torchferry as ferry
from torchferry._base.messages import add_note, counted
from torchferry._cli.inputs import at_sample_rate, inputs_of, open_input
from torchferry._cli.messages import say, show_rows
from torchferry._cli.models import load_model, task_name
from torchferry._store.earlier import Command, Resume
from torchferry._store.manifest import read_manifest
from torchferry._store.workspace import Workspace
from torchferry._strategy import choose_strategy
from torchferry._table.run import Outcome, TableOptions, check_out, run_table
from torchferry.tasks._library import library_task

_SEPARATE_COLUMNS = (
    "The columns of --inputs are separate arguments, because one holds text. "
    "If it should be numbers, pass --types COLUMN=float."
)


def predict(args: Namespace) -> None:
    # Whatever can be checked without the model is, as loading it may take minutes.
    out = args.output
    strategy = choose_strategy(is_patient=True)
    check_out(out)
    if args.is_hugging_face:
        args.task = task_name(args)
    data, left_out = open_input(args.input, args)
    inputs = inputs_of(data, args)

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

        options.model = optimized(options, data, job, args.optimize, earlier, strategy)
        notes |= {"tolerance": args.optimize, "steps": list(getattr(options.model, "steps", ()))}
    settings = {"options": repr(sorted(args.option.items()))} if args.task else {}
    name = xxhash.xxh3_64_hexdigest(os.fsencode(os.path.basename(os.path.abspath(args.input))))
    job = job._replace(command=Command(name, notes, settings | notes), limit=args.limit)

    start = time.monotonic()
    try:
        outcome = run_table(options, data, job)
    except Exception as error:
        if isinstance(inputs, tuple) and "positional argument" in str(error):
            raise TypeError(f"{error}. {_SEPARATE_COLUMNS}") from error
        if getattr(error, "__notes__", [""])[-1].startswith("This came from loading row"):
            add_note(error, "Pass --max-errors N to go on past such rows.")
        raise
    if args.limit and strategy.rank == 0:
        show_rows(outcome.table.to_arrow() if outcome.is_saved else outcome.table)
    say(_last_line(outcome, out, time.monotonic() - start) + left_out)


def _last_line(outcome: Outcome, out: str, seconds: float) -> str:
    computed = max(outcome.rows - outcome.reused - outcome.failed, 0)
    counts = f"{outcome.reused:,} reused, {computed:,} computed, {outcome.failed:,} failed"
    done = f"Wrote {out}" if outcome.is_rewritten else f"{out} is up to date"
    if not outcome.is_saved:
        done = f"Left {out} as it is"
    events = "".join(f" {counted(rows, 'row')} {what}." for what, rows in outcome.counts.items())
    return f"{done}: {counted(outcome.rows, 'row')} ({counts}) in {seconds:.1f} s.{events}"


def _earlier_notes(out: str) -> dict[str, Any]:
    """Return what the last run of the command noted beside this result."""
    space = Workspace(out)
    if (old_run := space.folder / "run.json").exists():
        return dict(read_manifest(old_run)["tree"].get("settings", {}))
    return next((record["notes"] for record in space.records()), {})


def train(args: Namespace) -> None:
    start = time.monotonic()
    names = "inputs", "label", "epochs", "lr", "batch_size", "seed", "overwrite"
    options = {name: getattr(args, name) for name in names}
    data, _ = open_input(args.input, args)
    valid = args.valid if isinstance(args.valid, float) else open_input(args.valid, args)[0]
    ferry.finetune(args.model, data, out=args.output, valid=valid, **options)
    page = os.path.join(args.output, "report.html")
    say(f"Done in {time.monotonic() - start:.1f} s. See {page}.")


def report(args: Namespace) -> None:
    if args.html and os.path.realpath(args.html) == os.path.realpath(args.table):
        raise ValueError(f"--html would replace TABLE, {args.table!r}. Give another path.")
    found = ferry.report(args.table, truth=args.truth, predicted=args.predicted)
    print(found)
    if args.html:
        found.save_html(args.html)
