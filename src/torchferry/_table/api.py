"""`predict_table`."""

import os
from typing import Any, NamedTuple

from torchferry._base.extras import require
from torchferry._base.files import PathLike
from torchferry._batch.fields import Prepare
from torchferry._convert.devices import Device
from torchferry._model.caller import Call
from torchferry._predict.engine import Prediction
from torchferry._predict.options import Options
from torchferry._strategy import choose_strategy
from torchferry.read._table import Table


def predict_table(
    model: Any,
    data: Any,
    *,
    inputs: Any = None,
    keep: Any = None,
    out: PathLike | None = None,
    resume: bool = False,
    max_errors: float = 0,
    batch_size: int | None = None,
    device: Device = None,
    dtype: Any = None,
    prepare: Prepare | None = None,
    call: Call | None = None,
    autocast: Any = None,
    threads: int = 1,
    distributed: bool = False,
    progress: bool | None = None,
) -> Any:
    """Predict into a table with one row for each input row: the kept columns, then the output's.

    The options that are not listed here are those of `predict`.

    >>> import pyarrow as pa
    >>> table = pa.table({"id": ["a", "b"], "x": [1, 2]})
    >>> predict_table(lambda x: {"twice": 2 * x}, table, inputs="x").to_pydict()
    {'id': ['a', 'b'], 'twice': [2, 4]}

    Args:
        data: A frame, a Hugging Face Dataset, a `ferry.read` source, or what `predict` takes.
        inputs: What the model, or `prepare`, gets. A name gives that column, a list gives those
            as one frame, and a tuple or dict of names or lists gives a tuple or dict. By default it
            gets all the data, as from `predict`.
        keep: Column names, or a frame of as many rows. By default, all but the inputs.
        out: A `.parquet`, `.jsonl`, `.csv` or `.tsv` path. The result is then `read.table(out)`,
            and otherwise a frame of the data's library, or an Arrow table.
        resume: Compute only the rows of `out` that an earlier run left undone.
        max_errors: How many rows may fail: a count, or a fraction below 1. They get nulls, and
            their message in a column `error`.
    """
    options = Options(
        model,
        batch_size=batch_size,
        device=device,
        dtype=dtype,
        prepare=prepare,
        call=call,
        autocast=autocast,
        threads=threads,
        progress=progress,
    )
    job = TableJob(inputs, keep, out, resume, max_errors, distributed)
    return run_table(options, data, job).table


class TableJob(NamedTuple):
    """The arguments of `predict_table` that `predict` does not have."""

    inputs: Any
    keep: Any
    out: PathLike | None
    resume: bool
    max_errors: float
    distributed: bool
    settings: dict[str, Any] | None = None  # What else must be the same for a resume, as JSON.


class Outcome(NamedTuple):
    """What `predict_table` returns, with the counts that the command reports."""

    table: Any
    rows: int
    errors: int
    computed: int  # By this rank, in this run.


def run_table(options: Options, data: Any, job: TableJob) -> Outcome:
    require("pyarrow", "tables")
    from torchferry._table.failures import Failures
    from torchferry._table.file_sink import TableFileSink
    from torchferry._table.inputs import open_table
    from torchferry._table.sink import TableSink
    from torchferry._table.writers import WRITERS

    if job.resume and job.out is None:
        raise ValueError("resume=True continues a result on disk, so it needs out=.")
    if job.out is not None and os.path.splitext(job.out)[1].lower() not in WRITERS:
        raise ValueError(f"out={os.fspath(job.out)!r} must end in one of {', '.join(WRITERS)}.")
    if job.out is not None and isinstance(data, Table) and data._reads(job.out):
        raise ValueError(f"out={os.fspath(job.out)!r} is one of the input's files. Pick another.")
    failures, strategy = Failures(job.max_errors), choose_strategy(job.distributed)
    table = open_table(data, job.inputs, job.keep, options.prepare is not None, strategy.world_size)
    prediction = Prediction(table.data, options, strategy)
    if job.out is None:
        sink = TableSink(table, prediction, failures)
    else:
        sink = TableFileSink(table, prediction, failures, job.out, job.resume, job.settings or {})
    return Outcome(prediction.result(sink), sink.rows, failures.count, sink.computed)
