"""`TableFileSink`, which logs a result table as it comes, so that a run can be resumed."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from torchferry._base.files import PathLike
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block
from torchferry._predict.engine import Prediction
from torchferry._predict.sinks.ledger import Ledger
from torchferry._predict.spec import OutputSpec
from torchferry._predict.stored.journal import Journal, new_writer
from torchferry._predict.stored.workspace import Workspace
from torchferry._table.data import TableData
from torchferry._table.failures import Failures
from torchferry._table.outputs import form_of
from torchferry._table.parts import ROW, Part, PartLog, joined, stored_parts, unified
from torchferry._table.sink import TableSink
from torchferry._table.writers import WRITERS, check_writable, reopened
from torchferry.read._table import Table

_PART_SECONDS, _PART_BYTES = 0.25, 2**22


class TableFileSink(TableSink):
    """Each writer logs parts of its own, and rank 0 merges them into `out` at the end.

    Failed rows go to a log that no journal vouches for, so a resume tries them again.
    """

    def __init__(
        self,
        data: TableData,
        prediction: Prediction,
        failures: Failures,
        out: PathLike,
        resume: bool,
        settings: dict[str, Any],
    ) -> None:
        super().__init__(data, prediction, failures)
        self._keeps, self._place = True, Workspace(out, is_table=True)
        self._out, self._suffix, self._settings = Path(out), Path(out).suffix.lower(), settings
        self._journal: Journal | None = None
        self._failed_parts: list[Part] = []
        self._due, self._bytes, self._is_published = time.monotonic() + _PART_SECONDS, 0, False
        strategy, total = prediction.strategy, prediction.blocks.total
        with ExitStack() as stack:
            stack.callback(self._place.release)
            strategy.broadcast(self._place.acquire)
            self._ledger = Ledger(self._place, resume, total, prediction.calibrator, strategy)
            self._stack = stack.pop_all()

    def _done_before(self, block: Block) -> Array | None:
        done = self._ledger.check(block, is_sampled=not self._data.is_lazy or block.start == 0)
        self._begin()
        self.between_batches()
        return done

    def _begin(self) -> Journal:
        if self._journal is not None:
            return self._journal
        self._ledger.take_fingerprints()
        tree = {"kind": "table", "data": self._data.identity(), "settings": self._settings}
        self._ledger.begin(tree, "the data, the columns in use or the options differ")
        scratch, writer = self._place.scratch, new_writer()
        if self._ledger.done:
            self._has_results = True
            self._schema = unified(part.schema for part in stored_parts(scratch))
        self._log = PartLog(scratch / f"{writer:x}.parts")
        self._stack.enter_context(closing(self._log.file))
        self._failed_log = PartLog(scratch / f"{writer:x}.failed")
        self._stack.enter_context(closing(self._failed_log.file))
        self._journal = Journal(scratch, writer, [self._log.file, self._failed_log.file])
        return self._journal

    def open(self, spec: OutputSpec, example: list[Any]) -> None:
        super().open(spec, example)
        self._ledger.check_form(form_of(spec, example))

    def _widen(self, schema: pa.Schema) -> None:
        before = self._schema
        super()._widen(schema)
        if self._schema != before:
            check_writable(self._suffix, self._schema)

    def _add(self, tables: list[pa.Table], table: pa.Table) -> None:
        if len(table):
            tables.append(table)
            self._bytes += table.nbytes

    def between_batches(self) -> None:
        """Only whole batches are logged, so that a resume forms the same ones."""
        if self._bytes >= _PART_BYTES or time.monotonic() >= self._due:
            self._flush()

    def _flush(self) -> None:
        journal = self._begin()
        if self._failed:
            self._failed_parts.append(self._failed_log.append(joined(self._failed)))
            self._failed.clear()
        if self._tables:
            table = joined(self._tables)
            self._tables.clear()
            self._log.append(table)
            journal.record_samples(self._ledger.pop_new_samples())
            journal.record_rows(table[ROW].to_numpy())
        self._due, self._bytes = time.monotonic() + _PART_SECONDS, 0

    def finish(self) -> Table:
        self._flush()
        self._begin().close()
        self._settle_counts()
        found = self._strategy.all_gather_object(self._failed_parts)
        schema = self._strategy.broadcast(lambda: self._publish([p for own in found for p in own]))
        self._is_published = True
        return reopened(self._out, self._suffix, schema)

    def _publish(self, failed: list[Part]) -> pa.Schema:
        schema, tables = self._merged([*stored_parts(self._place.scratch), *failed])
        WRITERS[self._suffix](self._place.unpublished, schema, self._counted(tables))
        self._place.publish_file()
        return schema

    def _counted(self, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        rows = 0
        for table in tables:
            rows += len(table)
            yield table
        if rows != self.rows:
            raise self._ledger.mismatch(f"it has {rows} rows and the data has {self.rows}")

    def close(self) -> None:
        with self._stack:
            if self._journal is not None and not self._is_published:
                # The error that brought us here says more.
                with suppress(OSError, TypeError), closing(self._journal):
                    self._flush()
                if self._strategy.rank == 0:
                    with suppress(OSError, RuntimeError):  # The device may be what failed.
                        self._ledger.record_caches()
