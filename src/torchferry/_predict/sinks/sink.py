"""The `Sink` protocol."""

from typing import Any, Protocol

from torchferry._batch.index import Index
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block
from torchferry._predict.spec import OutputSpec


class Sink(Protocol):
    """Where a prediction's rows go. They may come in any order."""

    def done(self, block: Block) -> Array | None:
        """Which rows of a block an earlier run has written, if any."""
        return None

    def open(self, spec: OutputSpec, example: list[Any]) -> None:
        """Called once, before the first write, with the leaves of some rows."""

    def write(self, places: Index, leaves: list[Any]) -> None:
        """Take rows of the result. The leaves must be copied before this returns."""

    def finish(self) -> Any:
        """The result, once all rows have been written."""

    def close(self) -> None:
        """Called last, also after an error."""
        return
