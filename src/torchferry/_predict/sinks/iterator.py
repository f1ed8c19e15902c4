"""`IteratorSink`: the result in order, a piece at a time."""

from typing import Any

from torchferry._batch.index import Index, shifted
from torchferry._predict.sinks.memory import MemorySink
from torchferry._predict.sinks.sink import Sink
from torchferry._predict.spec import OutputSpec


class IteratorSink(Sink):
    """Gathers rows until none is missing between them: a batch, or a window of sorted rows."""

    def __init__(self, tensors: bool) -> None:
        self._tensors, self._start = tensors, 0

    def open(self, spec: OutputSpec, example: list[Any]) -> None:
        self._spec, self._piece = spec, MemorySink(None, self._tensors)
        self._piece.open(spec, example)

    def write(self, places: Index, leaves: list[Any]) -> None:
        self._piece.write(shifted(places, -self._start), leaves)

    def has_piece(self) -> bool:
        return self._piece.is_whole()

    def finish(self) -> Any:
        """The next piece."""
        piece, self._start = self._piece, self._start + self._piece.rows
        self.open(self._spec, [])
        return piece.finish()
