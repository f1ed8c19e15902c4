"""`Export`: join the stored outputs with the kept columns, in input order."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from torchferry._base.messages import option
from torchferry._convert.arrays import Array
from torchferry._predict.job import Job
from torchferry._store.keys import has_content
from torchferry._store.store import append_rows, rows_that_fit
from torchferry._table.failures import Failures, message_of
from torchferry._table.kept import KeptColumns
from torchferry._table.outputs import ERROR, ERRORS, FAILED, NOTHING, conformed, serialized, widened

_CHUNK_ROWS, _CHUNK_BYTES = 2**18, 2**25
_PREFIX = "predicted_"

Span = tuple[int, int]


class Layout(NamedTuple):
    """The columns of a result: the kept ones, then the output's, and last the errors."""

    kept: list[str]
    prefix: str | None
    has_errors: bool

    def names(self, outputs: list[str]) -> list[str]:
        """What the table calls these columns of the output, and then that of the errors."""
        names = [*outputs, ERROR] if self.has_errors else outputs
        prefix = self.prefix
        if prefix is None:
            prefix = _PREFIX if set(names) & set(self.kept) else ""
        names = [prefix + name for name in names]
        if clashes := [name for name in names if name in self.kept or names.count(name) > 1]:
            raise ValueError(
                f"The output's column {clashes[0]!r} has the name of another in the table. Leave "
                f"that out of {option('keep')}, give a {option('prefix')}, or rename the output."
            )
        return names


class Export:
    """The table whose row `i` has the store's entry `entries[i]`.

    The first good row decides a column's type, later ones may widen it, and any other row fails.
    """

    def __init__(
        self,
        job: Job,
        entries: Array,
        kept: KeptColumns,
        layout: Layout,
        form_of_no_rows: str | None,
    ) -> None:
        self._job, self._store, self._entries, self._kept = job, job.store, entries, kept
        self._forms, self._form_of_row = job.store.forms(entries)
        self._misfits: dict[int, TypeError] = {}  # By form.
        outputs = pa.schema([])
        for number, form in enumerate([form_of_no_rows] if form_of_no_rows else self._forms):
            try:
                outputs = outputs if form == FAILED else widened(outputs, form)
            except TypeError as error:
                self._misfits[number] = error
        self._outputs = outputs if outputs.names else NOTHING
        self._names = layout.names(self._outputs.names)
        types = [*self._outputs.types, *([pa.string()] if layout.has_errors else [])]
        self.schema = pa.schema([*kept.schema, *zip(self._names, types, strict=True)])
        self._has_errors = layout.has_errors
        is_bad = [form == FAILED or n in self._misfits for n, form in enumerate(self._forms)]
        self._is_failed = np.array(is_bad, bool)[self._form_of_row]
        self.failed = int(self._is_failed.sum())
        self._row_bytes = job.store.bytes_a_row()
        self._chunk_rows = min(
            rows_that_fit(_CHUNK_BYTES, self._row_bytes + kept.bytes_a_row()), _CHUNK_ROWS
        )

    def count_failures(self, failures: Failures) -> None:
        """Raise if too many rows have failed."""
        for number, error in self._misfits.items():
            rows = np.flatnonzero(self._form_of_row == number)
            failures.add(int(rows[0]), error, len(rows))
        if self.failed:
            first = int(self._is_failed.argmax())
            message = self._errors(first, first + 1)[0].as_py()
            warns = self._job.strategy.rank == 0
            failures.settle(len(self._entries), self.failed, first, message, warns=warns)

    def to_arrow(self) -> pa.Table:
        tables = (self.table(*span)[0] for span in self.chunks(0, len(self._entries)))
        return pa.concat_tables([pa.Table.from_batches([], self.schema), *tables])

    def chunks(self, first: int, end: int) -> list[Span]:
        """These rows in runs that fit in memory."""
        return [(at, min(at + self._chunk_rows, end)) for at in range(first, end, self._chunk_rows)]

    def table(self, start: int, stop: int) -> tuple[pa.Table, pa.Table]:
        """These rows, and the columns of their outputs under their own names."""
        outputs = self._output_columns(start, stop)
        errors = [self._errors(start, stop)] if self._has_errors else []
        columns = [*self._kept.rows(start, stop), *outputs.columns, *errors]
        return pa.table(columns, schema=self.schema), outputs

    def record(self, path: Path, span: Span, where: dict[str, Any] | pa.Table) -> None:
        """Add these rows' keys to a sidecar, with their outputs or where Parquet holds those."""
        start, stop = span
        about: dict[str, Any] = {"nbytes": round(self._row_bytes * (stop - start))}
        if isinstance(where, dict):
            about |= where | {"columns": dict(zip(self._outputs.names, self._names, strict=False))}
        payload = [] if isinstance(where, dict) else [serialized(where)]
        used, form_of_row = np.unique(self._form_of_row[start:stop], return_inverse=True)
        forms = [FAILED if number in self._misfits else self._forms[number] for number in used]
        places = np.arange(start, stop)
        append_rows(path, places, self._keys(start, stop), forms, form_of_row, about, payload)

    def is_among_first(self, entries: int, start: int, stop: int) -> bool:
        """Whether all of these rows that have an output have one of the store's first entries."""
        return bool((self._is_failed[start:stop] | (self._entries[start:stop] < entries)).all())

    def _output_columns(self, start: int, stop: int) -> pa.Table:
        good = np.flatnonzero(~self._is_failed[start:stop])
        groups = list(self._store.get(self._entries[start + good]))
        tables = [conformed(group.values, self._outputs) for group in groups]
        return _placed(
            tables, [good[group.places] for group in groups], stop - start, self._outputs
        )

    def _errors(self, start: int, stop: int) -> pa.ChunkedArray:
        failed = np.flatnonzero(self._is_failed[start:stop])
        forms = self._form_of_row[start + failed]
        is_stored = ~np.isin(forms, list(self._misfits))
        groups = list(self._store.get(self._entries[start + failed[is_stored]]))
        tables = [group.values for group in groups]
        places = [failed[is_stored][group.places] for group in groups]
        for number, error in self._misfits.items():
            places.append(failed[forms == number])
            tables.append(pa.table({ERROR: pa.repeat(message_of(error), len(places[-1]))}))
        return _placed(tables, places, stop - start, ERRORS)[ERROR]

    def _keys(self, start: int, stop: int) -> Array:
        """Rows that failed, or that are known by position alone, get no key."""
        keys = self._store.keys(self._entries[start:stop])
        keys[~has_content(keys) | self._is_failed[start:stop]] = 0
        return keys

    def digest(self, first: int, end: int) -> str:
        """Equal for two runs of rows of one job that have the same content and chunks."""
        digest = xxhash.xxh3_128(self.schema.serialize())
        digest.update(self._kept.digest(first, end).encode())
        for start, stop in self.chunks(first, end):
            digest.update(self._keys(start, stop).data)
            messages = self._errors(start, stop).drop_null().to_pylist() if self.failed else []
            digest.update(str((stop - start, messages)).encode())
        return digest.hexdigest()


def _placed(tables: list[pa.Table], places: list[Array], rows: int, schema: pa.Schema) -> pa.Table:
    """A table with the rows of `tables` at their `places`, and nulls in the others."""
    joined = pa.concat_tables([schema.empty_table(), *tables])
    wanted = np.concatenate([np.arange(0), *places])
    if len(wanted) == rows and (np.diff(wanted) == 1).all():
        return joined.combine_chunks()
    sources = np.full(rows, -1)
    sources[wanted] = np.arange(len(wanted))
    return joined.take(pa.array(sources, mask=sources < 0))
