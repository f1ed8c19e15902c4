"""Turn a loader into steps: shard it, prepare and move its batches, and group them."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from torchferry._batch.find import count_rows, lists_as_fields
from torchferry._batch.placing import Placer, Send, copied
from torchferry._convert.devices import copies_async
from torchferry._convert.move import move_and_cast
from torchferry._data.batches import Batches
from torchferry._data.fingerprint import identity
from torchferry._data.open import as_batch, check_loader, collates, is_fresh
from torchferry._data.prefetch import placed
from torchferry._data.resume import Cursor, leaves_no_trace
from torchferry._model.caller import Prepare
from torchferry._progress import length_of
from torchferry.dist._shard import Shard, Share, is_indexed

Step = Callable[[Any], Any]

_DEPTH = 2


class Piece(NamedTuple):
    """One batch, as it came and as the step gets it, with its rows here and on all ranks."""

    batch: Any
    moved: Any
    rows: int
    total: int


class Feed:
    """`for_model` applies the rules of a model call; otherwise a batch keeps its own containers.

    With `shared` each rank gets its part, and with `in_step` all get equally many.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        prepare: Prepare | None,
        place: Placer,
        *,
        for_model: bool = False,
        group: int = 1,
        shared: bool = False,
        in_step: bool = True,
    ) -> None:
        loader = loader._ferry_inner if isinstance(loader, Shard) else loader
        check_loader(loader)
        self.loader, self.prepare, self.place = loader, prepare, place
        self.group, self.shared = group, shared
        self._for_model, self._collated = for_model, collates(loader)
        self._is_fresh = is_fresh(loader)
        self._pins = copies_async(place.device)
        # A pass that evaluates is never resumed, so it may read ahead of random draws too.
        is_safe = leaves_no_trace(loader) or (self._is_fresh and not in_step)
        self._depth = _DEPTH if is_safe and prepare is None else 0
        sharded = Shard(loader, in_step=in_step) if shared else loader
        self.cursor = Cursor(sharded, pin=self._pins and prepare is None)
        self._steps: Iterator[list[Piece]] | None = None
        is_exact = isinstance(loader, Batches | list | tuple) or is_indexed(loader)
        self.length = length_of(self.cursor.loader)
        self._exact_length = self.length if is_exact else None

    def next_step(self) -> list[Piece] | None:
        """The batches of the next step, or `None` at the end of the pass."""
        if self._steps is None:
            self._steps = self._open()
        pieces = next(self._steps, None)
        if pieces is None:
            self._steps = None
        return pieces

    @property
    def is_at_end(self) -> bool:
        """Whether an open pass is known to have no more batches."""
        return self.cursor.is_open and self.cursor.position == self._exact_length

    def rewind(self) -> None:
        """Forget batches that were fetched and never finished."""
        self._steps = None
        self.cursor.forget_iterator()

    def close(self) -> None:
        """Let the loader's workers go now. Left to the garbage collector, each takes seconds."""
        self._steps = None
        self.cursor.close()

    def _open(self) -> Iterator[list[Piece]]:
        items = self.cursor.batches()
        hosts = ((item, self._prepared(item)) for item in items)
        pairs = placed(hosts, self._place, self.place.device, self._depth)
        pieces = (self._piece(item, moved) for (item, _), moved in pairs)
        while window := list(itertools.islice(pieces, self.group)):
            yield window

    def _prepared(self, item: Any) -> Any:
        batch = item.batch if type(item) is Share else item
        is_ours = self._is_fresh
        if self._for_model and type(self.loader) is not Batches:
            if not is_ours and (self.prepare is not None or not self._pins):
                batch = copied(batch)
            batch = as_batch(batch, collated=self._collated)
        if self.prepare is not None:
            batch, is_ours = self.prepare(batch), False
        # The loader, or `prepare`, may write its next batch into the same memory during the upload.
        return copied(batch, pin=True) if self._pins and not is_ours else batch

    def _place(self, host: tuple[Any, Any], send: Send = move_and_cast) -> Any:
        return self.place(host[1], send)

    def _piece(self, item: Any, moved: Any) -> Piece:
        if type(item) is Share:
            return Piece(item.batch, moved, item.rows, item.total)
        is_pair = self._for_model and type(moved) is tuple and len(moved) == 2
        target = moved[1] if is_pair else None
        if not is_pair and self._for_model and isinstance(moved, Mapping):
            target = moved.get("labels")
        if type(target) is Tensor and target.ndim:
            rows = target.shape[0]  # The target has a row a sample, whatever the inputs are.
        else:
            fields = as_batch(moved, collated=True) if self._collated else lists_as_fields(moved)
            rows = count_rows(fields) or 1
        return Piece(item, moved, rows, rows)

    def state_dict(self) -> dict[str, Any]:
        return self.cursor.state_dict() | {"length": length_of(self.loader), "data": self._identity}

    @functools.cached_property
    def _identity(self) -> str | None:
        found = identity(self.loader)
        return None if found is None else found.likely

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["is_open"] and state["length"] != length_of(self.loader):
            warnings.warn(
                f"An epoch had {state['length']} batches when this run was saved and now has "
                f"{length_of(self.loader)}, so the rest of this one will skip or repeat rows.",
                RuntimeWarning,
                stacklevel=2,
            )
        elif state.get("data") not in (None, self._identity) and self._identity is not None:
            warnings.warn(
                "This run was saved with other data, and goes on from where it was. "
                "To train afresh, give Checkpoint a new folder.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._steps = None
        self.cursor.load_state_dict(state)
