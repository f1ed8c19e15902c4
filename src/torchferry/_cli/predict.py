"""`torchferry predict`, from its arguments to its last line."""

import os
import time
from argparse import Namespace
from typing import Any, Literal

from torchferry._base.extras import require
from torchferry._base.messages import counted
from torchferry._cli.messages import say
from torchferry._cli.models import load_model
from torchferry._model.adapters import foreign_model
from torchferry._predict.stored.journal import read_journals
from torchferry._predict.stored.workspace import Workspace
from torchferry._strategy import choose_strategy
from torchferry._table.api import TableJob, run_table

_SEPARATE_COLUMNS = (
    "The columns of --inputs are separate arguments, because one holds text. "
    "If it should be numbers, pass --types COLUMN=float."
)


def predict(args: Namespace) -> None:
    """Whatever can be checked without the model is, as loading it may take minutes."""
    require("pyarrow", "tables")
    from torchferry._cli.inputs import at_sample_rate, open_input
    from torchferry._table.writers import WRITERS

    out, strategy = args.output, choose_strategy()
    if os.path.splitext(out)[1].lower() not in WRITERS:
        raise ValueError(f"OUTPUT must end in one of {', '.join(WRITERS)}, but is {out!r}.")
    _check_is_no_input(out, [args.input])
    state, earlier = ("new", {}) if args.overwrite else strategy.broadcast(lambda: _state_of(out))
    if state == "finished":
        say(f"{out} already exists, and is kept. Pass --overwrite to make it again.")
        return
    data, inputs = open_input(args)
    _check_is_no_input(out, [file.path for file in getattr(data, "_files", ())])
    options = load_model(args)
    if foreign := foreign_model(options.model):
        data = at_sample_rate(data, foreign.sample_rate, args)

    resume = state == "unfinished"
    job = TableJob(inputs, args.keep, out, resume, args.max_errors, distributed=True)
    settings = (
        {"task": args.task, "options": repr(sorted(args.option.items()))} if args.task else {}
    )
    if args.optimize is not False:
        from torchferry._cli.optimizing import optimized

        settings["tolerance"], steps = args.optimize, None
        if resume:  # With other settings it is refused, and needs no search first.
            steps = tuple(earlier.get("steps", ())) if settings.items() <= earlier.items() else ()
        options = optimized(options, data, job, args.optimize, steps, strategy)
        settings["steps"] = list(getattr(options.model, "steps", ()))
    job = job._replace(settings=settings)
    start = time.monotonic()
    try:
        outcome = run_table(options, data, job)
    except TypeError as error:
        if isinstance(inputs, tuple) and "positional argument" in str(error):
            raise TypeError(f"{error}. {_SEPARATE_COLUMNS}") from error
        raise
    computed = sum(strategy.all_gather_object(outcome.computed))
    rate = computed / (time.monotonic() - start)
    resumed = f" ({computed:,} in this run)" if resume else ""
    say(
        f"Wrote {out}: {counted(outcome.rows, 'row')}{resumed}, "
        f"{counted(outcome.errors, 'error')}, {rate:,.{0 if rate >= 100 else 2}f} rows/s."
    )


def _check_is_no_input(out: str, paths: list[str]) -> None:
    if os.path.realpath(out) in map(os.path.realpath, paths):
        raise ValueError(f"OUTPUT, {out!r}, would be read as INPUT too. Give it another path.")


def _state_of(out: str) -> tuple[Literal["new", "unfinished", "finished"], dict[str, Any]]:
    """With an unfinished run's settings. That run may have yet to replace an `out` that exists."""
    place = Workspace(out, is_table=True)
    if place.folder.exists():
        place.acquire()
        try:
            if (run := place.unfinished_run()) is not None:
                # With no rows to lose, a corrected command need not match the one that failed.
                has_rows = read_journals(place.scratch)[0]
                return "unfinished" if has_rows else "new", run["tree"]["settings"]
            place.clear()  # A run was killed before it began, or after its last rename.
        finally:
            place.release()
    return "finished" if place.out.is_file() else "new", {}
