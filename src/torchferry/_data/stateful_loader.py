"""`StatefulLoaderSource`: torchdata's StatefulDataLoader, which can go straight to its place."""

import sys
from collections.abc import Iterator
from typing import Any, TypeGuard

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from torchferry._data.dataloader import DataLoaderSource
from torchferry._data.source import Chunk, Shard, Stateful


def keeps_its_place(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Whether this is a StatefulDataLoader whose state is all that decides the rest of an epoch."""
    library = sys.modules.get("torchdata.stateful_dataloader")
    # The state leaves out the random generators of workers.
    if library is None or type(loader) is not library.StatefulDataLoader or loader.num_workers:
        return False
    if isinstance(loader.dataset, IterableDataset):
        # That of a Hugging Face stream leaves out the rows in its shuffle buffer.
        lossy = getattr(sys.modules.get("datasets"), "IterableDataset", ())
        return isinstance(loader.dataset, Stateful) and not isinstance(loader.dataset, lossy)
    # Other batch samplers are wound forward later, under another random state.
    return type(loader.batch_sampler) is library.sampler.BatchSampler


class StatefulLoaderSource(DataLoaderSource):
    loader: Any
    _iterator: Any = None
    _position = 0

    def bookmark(self, position: int) -> Any:
        if self._iterator is None or position != self._position:
            return None
        state = self._iterator.state_dict()
        return state if _is_plain(state) else None

    def reopen(self, shard: Shard, epoch: int, position: int, bookmark: Any) -> Iterator[Chunk]:
        self.loader.load_state_dict(bookmark)
        chunks = self.chunks(shard, epoch)
        self._position = position
        return chunks

    def _all_chunks(self) -> Iterator[Chunk]:
        self._iterator, self._position = iter(self.loader), 0
        return self._counted(self._iterator)

    def _counted(self, batches: Iterator[Any]) -> Iterator[Chunk]:
        for batch in batches:
            self._position += 1
            yield Chunk(batch)
        self._iterator = None  # The state of a finished epoch would open the next.


def _is_plain(state: object) -> bool:
    """Whether a checkpoint is sure to be able to hold this."""
    if type(state) is dict:
        return all(map(_is_plain, state.items()))
    if isinstance(state, list | tuple) and type(state) in (list, tuple):
        return all(map(_is_plain, state))
    return type(state) in (type(None), bool, int, float, str, bytes, Tensor)
