"""`TableSink`, which collects a result table in memory."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from torchferry._batch.index import Index, count, positions, shifted
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block
from torchferry._predict.engine import Prediction
from torchferry._predict.sinks.sink import Sink
from torchferry._predict.spec import OutputSpec
from torchferry._table.data import TableData
from torchferry._table.failures import Failures
from torchferry._table.outputs import columns_of
from torchferry._table.parts import ROW, Part, in_order, joined, unified

ERROR = "error"


class TableSink(Sink):
    """Joins each batch's output with its kept columns and its places, and sorts them at the end."""

    def __init__(self, data: TableData, prediction: Prediction, failures: Failures) -> None:
        self._data, self._prediction, self._failures = data, prediction, failures
        self._strategy, self.takes_failures = prediction.strategy, failures.are_allowed
        self._taken = {*data.kept_names, *([ERROR] if failures.are_allowed else [])}
        if failures.are_allowed and ERROR in data.kept_names:
            raise ValueError(
                f"A kept column is called {ERROR!r}, as is the one for the rows' errors. "
                "Leave it out of keep=."
            )
        if len({*data.kept_names}) < len(data.kept_names):
            raise ValueError(f"keep names a column twice: {data.kept_names}.")
        total = prediction.blocks.total
        if None not in (total, data.rows) and total != data.rows:
            raise ValueError(f"keep has {data.rows} rows, but data has {total}.")
        failures.total = data.rows if total is None else total
        self._keeps = not data.keeps_in_result  # Whether parts hold the kept columns.
        self._has_results = False
        self._blocks: deque[Block] = deque()  # Those whose rows may still come.
        self._tables: list[pa.Table] = []
        self._failed: list[pa.Table] = []
        self._schema = pa.schema([(ROW, pa.int64())])
        self.rows = self.computed = 0

    def done(self, block: Block) -> Array | None:
        """A row whose input is missing is done too: it has failed."""
        self.rows = max(self.rows, block.start + len(block.source))
        done, rank = self._done_before(block), self._strategy.rank
        if block.owner not in (None, rank) or (done is not None and done.all()):
            return done
        self._blocks.append(block)
        for message, is_missing in self._data.missing(block).items():
            done = np.zeros(len(block.source), bool) if done is None else done
            places = block.start + np.flatnonzero(is_missing & ~done)
            if len(places) and rank == (block.owner or 0):
                self._fail(block, places, ValueError(message))
            done |= is_missing
        return done

    def _done_before(self, block: Block) -> Array | None:
        return None

    def needs_example(self) -> bool:
        return not self.rows

    def open(self, spec: OutputSpec, example: list[Any]) -> None:
        self._spec = spec

    def write(self, places: Index, leaves: list[Any]) -> None:
        columns = columns_of(self._spec, leaves)
        if clashes := self._taken & columns.keys():
            raise ValueError(
                f"The output's column {min(clashes)!r} has the name of another in the table. "
                "Leave that out of keep=, or rename the output."
            )
        block = self._prediction.blocks.first
        if count(places):
            first = places.start if isinstance(places, slice) else places[0]
            while len(self._blocks) > 1 and self._blocks[1].start <= first:
                self._blocks.popleft()
            block = self._blocks[0]
        assert block is not None
        table = pa.table(self._kept(block, places) | columns)
        if table.schema != self._schema:  # So that a type that does not fit shows at once.
            self._widen(table.schema)
        self.computed += len(table)
        self._add(self._tables, table)

    def _widen(self, schema: pa.Schema) -> None:
        self._schema = unified([self._schema, schema])

    def fail(self, place: int, error: Exception) -> None:
        block = next(block for block in reversed(self._blocks) if block.start <= place)
        self._fail(block, np.array([place]), error)
        if self._prediction.spec is None and not self._has_results:
            self._failures.note_no_result()

    def _fail(self, block: Block, places: Array, error: Exception) -> None:
        message = self._failures.add(int(places[0]), error, len(places))
        columns = self._kept(block, places) | {ERROR: pa.repeat(message, len(places))}
        self.computed += len(places)
        self._add(self._failed, pa.table(columns))

    def _add(self, tables: list[pa.Table], table: pa.Table) -> None:
        tables.append(table)

    def _kept(self, block: Block, places: Index) -> dict[str, Any]:
        kept, rows = self._data.kept(block) if self._keeps else {}, shifted(places, -block.start)
        return {ROW: positions(places), **{name: _taken(kept[name], rows) for name in kept}}

    def finish(self) -> Any:
        self._settle_counts()
        own = [joined(tables) for tables in (self._tables, self._failed) if tables]
        self._tables, self._failed = [], []
        found = self._strategy.all_gather_object(own)
        schema, tables = self._merged([Part.of(table) for own in found for table in own])
        return self._data.as_result(pa.concat_tables([schema.empty_table(), *tables]))

    def _settle_counts(self) -> None:
        self.rows = max(self._strategy.all_gather_object(self.rows))
        if self._data.rows not in (None, self.rows):
            raise ValueError(f"keep has {self._data.rows} rows, but data has {self.rows}.")
        self._failures.settle(self.rows, self._strategy)

    def _merged(self, parts: list[Part]) -> tuple[pa.Schema, Iterator[pa.Table]]:
        """The kept columns come first, and the errors last."""
        found = unified([self._schema, *(part.schema for part in parts)])
        errors = [pa.field(ERROR, pa.string())] if self._failures.are_allowed else []
        fields = [field for field in found if field not in errors]
        if {*found.names} <= {ROW, *self._taken} and "output" not in self._taken:
            fields.append(pa.field("output", pa.null()))  # No row has shown what an output is.
        schema = pa.schema(fields + errors)
        return schema.remove(schema.get_field_index(ROW)), in_order(parts, schema)


def _taken(column: pa.ChunkedArray, rows: Index) -> pa.ChunkedArray:
    if isinstance(rows, slice):
        return column[rows]
    first = rows.min()  # Arrow joins all the chunks that it takes from.
    return column[first : rows.max() + 1].take(rows - first)
