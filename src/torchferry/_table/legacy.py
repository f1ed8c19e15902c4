"""The unfinished tables of format 1. See `_predict/legacy.py`."""

import functools
import hashlib
import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.csv

from torchferry._batch.digest import digest, sampled_rows
from torchferry._predict.legacy import CUT_SHORT, OldWork
from torchferry._store.earlier import Saving
from torchferry._store.store import Outputs
from torchferry._table.inputs import TableInput
from torchferry._table.outputs import deserialized, outputs_at

_ROW = "\0row"
_HEADER = struct.Struct("<3q")  # The bytes, the rows and the first row of a part.
_HASHED_AT_ONCE = 2**16


def old_table(saving: Saving, table: TableInput) -> OldWork | None:
    work = OldWork.find(saving, table.rows, functools.partial(_read, table))
    if work is not None and table.files is not None:
        work.samples.clear()  # The files' own fingerprint covers them.
    return work


def _read(table: TableInput, work: OldWork) -> Iterator[Outputs]:
    tree, command = work.run["tree"], work.saving.command
    if tree["kind"] != "table":
        raise work.saving.refusal("it is no table", may_force=False)
    is_same = tree["settings"] == (command.old_settings if command else {})
    work.refuse_unless(
        is_same and _is_same_data(tree["data"], table),
        "the data, the columns in use or the options differ",
    )
    kept_names = tree["data"][1] or (tree["data"][2][1] if len(tree["data"]) == 4 else [])
    for journal, spans in work.done.items():
        left = sum(stop - start for start, stop in spans)
        with journal.with_suffix(".parts").open("rb") as file:
            while left > 0:
                size, rows, _ = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
                if not rows or len(data := file.read(size)) < size:
                    raise work.saving.refusal(CUT_SHORT, may_force=False)
                part, left = deserialized(data), left - rows
                outputs = part.drop_columns([_ROW, *kept_names])
                if not outputs.num_columns:
                    outputs = pa.table({"output": pa.nulls(rows)})
                yield outputs_at(part[_ROW].to_numpy(), None, outputs)


def _is_same_data(stored: list[Any], table: TableInput) -> bool:
    kept = table.kept_table
    if kept is not None and table.files is None:  # A named index is kept now, and was not then.
        kept = kept.select([name for name in kept.column_names if name in stored[1]])
    beside: list[Any] = [[] if kept is None else kept.column_names, _fingerprint(kept)]
    if table.files is not None:
        names = table.kept_names if kept is None else []
        files = table.files._fingerprint(whole_text=True)
        return stored == [repr(table.inputs), names, ["", *beside], files]
    about = [repr(table.inputs), "", *([] if table.paths is None else [digest(table.paths)])]
    return stored[0] in about and stored[1:] == beside


def _fingerprint(kept: pa.Table | None) -> str:
    """Of all the text and integers, which is what ids are, and of a sample of other values."""
    found = hashlib.sha256()
    for column in [] if kept is None else kept.columns:
        found.update(repr(column.take(sampled_rows(len(column))).to_pylist()).encode())
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string()):
            for start in range(0, len(column), _HASHED_AT_ONCE):
                text = pa.BufferOutputStream()
                pa.csv.write_csv(
                    pa.table({"": column.slice(start, _HASHED_AT_ONCE).cast(kind)}), text
                )
                found.update(text.getvalue())
    return found.hexdigest()[:16]
