"""`predict_table`."""

from typing import Any, Literal

from torchferry._base.files import PathLike
from torchferry._base.options import require
from torchferry._batch.fields import Prepare
from torchferry._convert.devices import Device
from torchferry._model.caller import Call
from torchferry._predict.options import Options


def predict_table(
    model: Any,
    data: Any,
    *,
    inputs: Any = None,
    keep: Any = None,
    out: PathLike | None = None,
    resume: bool | Literal["force"] = False,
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
    prefix: str | None = None,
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
        keep: Column names, `"*"` for all, or a frame of as many rows. By default, all but the
            inputs.
        out: A `.parquet`, `.jsonl`, `.csv` or `.tsv` path. The result is then `read.table(out)`,
            and otherwise a frame of the data's library, or an Arrow table.
        resume: Bring `out` up to date, and compute only the rows that have no stored result.
            `"force"` keeps the stored rows although the model or its options have changed.
        max_errors: How many rows may fail: a count, or a fraction below 1. They get nulls, and
            their message in a column `error`.
        prefix: Goes before the names of the output's columns. By default that is nothing, or
            `predicted_` if one of them has the name of a kept column.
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
    require("pyarrow", "tables")
    from torchferry._table.run import TableOptions, run_table

    table_options = TableOptions(inputs, keep, out, resume, max_errors, distributed, prefix)
    return run_table(options, data, table_options).table
