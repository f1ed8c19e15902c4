"""The `Sink` protocol."""

from typing import Any, Protocol

from torchferry._batch.index import Index
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block
from torchferry._predict.spec import OutputSpec


class Sink(Protocol):
    """Where a prediction's rows go. They may come in any order."""

    takes_failures: bool = False  # Whether a batch that raises is searched for the rows at fault.

    def done(self, block: Block) -> Array | None:
        """Which rows of a block an earlier run has written, if any."""
        return None

    def needs_example(self) -> bool:
        """Whether, if no row was computed, it must be opened with the output of a probe."""
        return True

    def open(self, spec: OutputSpec, example: list[Any]) -> None:
        """Called once, before the first write, with the leaves of some rows."""

    def write(self, places: Index, leaves: list[Any]) -> None:
        """Take rows of the result. The leaves must be copied before this returns."""

    def between_batches(self) -> None:
        """No batch is half written now, as one may be that was split after an error."""
        return None

    def fail(self, place: int, error: Exception) -> None:
        """Take a row that has no result, or raise if it is one too many."""
        raise error

    def finish(self) -> Any:
        """The result, once all rows have been written."""

    def close(self) -> None:
        """Called last, also after an error."""
        return
