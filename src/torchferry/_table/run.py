"""One `predict_table`, from its options to its table."""

import os
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchferry._base.files import PathLike
from torchferry._base.messages import option
from torchferry._batch.index import count, positions
from torchferry._data.blocks import Block
from torchferry._formats.tables import WRITERS, check_writable
from torchferry._predict.engine import Engine, Result
from torchferry._predict.job import Job
from torchferry._predict.options import Options
from torchferry._store.earlier import Command, Resume, Saving, check_resume
from torchferry._store.store import Outputs
from torchferry._store.workspace import Workspace
from torchferry._strategy import choose_strategy
from torchferry._table.export import Export, Layout
from torchferry._table.failures import Failures, message_of
from torchferry._table.inputs import TableInput
from torchferry._table.kept import KeptColumns
from torchferry._table.legacy import old_table
from torchferry._table.outputs import (
    FAILED,
    TableResult,
    failure_at,
    schema_of,
    take_leaves,
    widened,
)
from torchferry._table.publish import FOLDER, check_folder, publish
from torchferry.read._table import Table, reopened


class TableOptions(NamedTuple):
    """The arguments of `predict_table` that `predict` does not have."""

    inputs: Any
    keep: Any
    out: PathLike | None
    resume: Resume
    max_errors: float
    distributed: bool
    prefix: str | None = None
    command: Command | None = None
    limit: int | None = None  # The rows of a trial.


class Outcome(NamedTuple):
    """What `predict_table` returns, with the counts that the command reports."""

    table: Any
    rows: int
    reused: int
    failed: int
    counts: Counter[str]  # The task's.
    is_saved: bool = False
    is_rewritten: bool = False


def run_table(options: Options, data: Any, table_options: TableOptions) -> Outcome:
    saving = _saving(table_options, data, options.progress)
    failures = Failures(table_options.max_errors)
    strategy = choose_strategy(table_options.distributed, is_patient=True)
    if saving and saving.is_trial and strategy.on_rank_zero(saving.space.holds_real_work):
        saving = None
    suffix = _suffix(saving and table_options.out)
    file_format = ".parquet" if suffix == FOLDER else suffix
    data = data._written_as(file_format) if isinstance(data, Table) else data
    engine = Engine(options, strategy, allows_failures=failures.are_allowed, names_columns=True)
    counts_before = engine.task.counts.copy()
    inputs, keep, limit = table_options.inputs, table_options.keep, table_options.limit
    table = TableInput(data, inputs, keep, engine, limit, is_saved=saving is not None)
    failures.total = table.rows
    layout = Layout(table.kept_names, table_options.prefix, failures.are_allowed)
    kind = TableResult(saving and saving.space)

    with Job(engine, kind, saving, table.about_data, saving and old_table(saving, table)) as job:
        kept = KeptColumns(table, saving, strategy)
        job.check_input_name(table.blocks())

        def blocks() -> Generator[Block, None, None]:
            check_writable(file_format, table.kept_table if saving else None, table.rows)
            # What has changed since a finished run may all lie in one file, which ranks then share.
            for block in table.blocks(may_deal=not job.earlier.record.get("reuses_out")):
                kept.add(block)
                check_writable(file_format, block.kept)
                yield block._replace(kept=None)

        keeper = _Keeper(job, failures, layout, file_format)
        with closing(blocks()) as opened:  # A traceback would keep an input file open.
            entries = job.compute(opened, table.rows or table.estimated_rows, keeper.keep)
        table.check_rows(job.rows)
        kept.gather()
        export = Export(job, entries, kept, layout, keeper.form_of_no_rows())
        export.count_failures(failures)
        counts = sum(strategy.all_gather_object(engine.task.counts - counts_before), Counter[str]())
        outcome = Outcome(None, job.rows, job.reused, export.failed, counts)
        if saving is None:
            return outcome._replace(table=table.as_result(export.to_arrow()))
        is_rewritten = publish(job, export, suffix, kept.starts)
    result = reopened(saving.space.out, file_format, export.schema)
    return outcome._replace(table=result, is_saved=True, is_rewritten=is_rewritten)


def check_out(out: PathLike) -> None:
    if _suffix(out) == FOLDER:
        check_folder(Path(out))
    elif _suffix(out) not in WRITERS:
        formats = ", ".join(WRITERS)
        raise ValueError(
            f"{option('out', os.fspath(out))} must end in one of {formats}, or in / for a folder "
            "of Parquet files."
        )
    elif os.path.isdir(out):
        raise FileExistsError(f"The folder {os.fspath(out)!r} is in the way of the file.")


def _suffix(out: PathLike | None) -> str:
    if out is None:
        return ""
    return FOLDER if os.fspath(out).endswith(FOLDER) else os.path.splitext(out)[1].lower()


def _saving(options: TableOptions, data: Any, progress: bool | None) -> Saving | None:
    check_resume(options.resume, options.out)
    if options.out is None:
        return None
    check_out(options.out)
    if isinstance(data, Table) and _holds_input(options.out, data):
        out = option("out", os.fspath(options.out))
        raise ValueError(f"{out} is one of the input's files, or holds one. Give it another path.")
    is_trial = options.limit is not None
    return Saving(Workspace(options.out), options.resume, progress, True, options.command, is_trial)


def _holds_input(out: PathLike, table: Table) -> bool:
    folders = {path.resolve().parent for path in table._paths()}
    return table._reads(out) or Path(out).resolve() in folders


class _Keeper:
    """Puts each result into the store, and refuses at once what would fail at the end."""

    def __init__(self, job: Job, failures: Failures, layout: Layout, suffix: str) -> None:
        self._job, self._failures, self._layout, self._suffix = job, failures, layout, suffix
        self._stored_forms = {form for part in job.earlier.parts for form in part.about["forms"]}
        self._forms: set[str] = set()
        self._schema = pa.schema([])

    def keep(self, result: Result) -> None:
        job, batch = self._job, result.batch
        if result.error is not None:
            return self._fail(result, result.error)
        assert job.engine.spec is not None
        try:
            groups = job.kind.outputs_of(job.engine.spec, result)
        except TypeError as error:
            if not self._failures.are_allowed:
                raise
            if count(batch.rows) == 1:
                return self._fail(result, error)
            for row in np.arange(count(batch.rows))[:, None]:
                alone = batch._replace(rows=positions(batch.rows)[row])
                keys = None if result.keys is None else result.keys[row]
                self.keep(Result(alone, take_leaves(result.value, row), keys))
            return None
        for outputs in groups:
            if outputs.form not in self._forms:
                self._check_form(outputs)
            job.store.put(outputs)
        return None

    def _fail(self, result: Result, error: Exception) -> None:
        places = result.batch.places
        self._failures.add(int(positions(places)[0]), error, count(places))
        if not (self._forms or self._job.reused or result.is_missing):
            self._failures.add_initial_failure()
        self._job.store.put(failure_at(places, message_of(error)))

    def _check_form(self, outputs: Outputs) -> None:
        schema, saving = outputs.values.schema, self._job.saving
        self._layout.names(schema.names)
        check_writable(self._suffix, outputs.values)
        if not self._failures.are_allowed:
            self._schema = widened(self._schema, outputs.form)
        fits = [_are_alike(schema_of(form), outputs.form) for form in self._stored_forms - {FAILED}]
        if saving and saving.resume == "force" and fits and not any(fits):
            is_finished = not self._job.earlier.has_unfinished
            reason = "the output has other columns"
            raise saving.refusal(reason, is_finished=is_finished, may_force=False)
        self._forms.add(outputs.form)

    def form_of_no_rows(self) -> str | None:
        """If the data has no rows, the form that a probe shows."""
        job, engine = self._job, self._job.engine
        if job.rows:
            return None
        empty = engine.empty_result()
        assert engine.spec is not None
        return job.kind.outputs_of(engine.spec, empty)[0].form


def _are_alike(stored: pa.Schema, form: str) -> bool:
    try:
        return {*widened(stored, form).names} == {*stored.names} == {*schema_of(form).names}
    except TypeError:
        return False
