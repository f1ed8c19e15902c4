"""A place in a stream that can be saved and reached again exactly, and `cycle`, which keeps one."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from torchferry import rng
from torchferry._base.pickling import public_call
from torchferry._batch.digest import digest
from torchferry._data.dataloader import StatefulLoaderSource
from torchferry._data.iterable import IterableSource
from torchferry._data.open import is_local, open_stream, shard_of
from torchferry._data.source import Chunk, OwnLoader, Shard, StreamSource

T = TypeVar("T")

_may_be_inexact = ContextVar("may_be_inexact", default=False)


class ResumableIterator:
    """Counts the epochs of a stream, and the batches within an epoch.

    An epoch is decided by the random state that it starts with. To return to a place, that state
    is restored, the stream is opened, and the batches already done are dropped. A digest of the
    epoch's first batch shows whether this gave the same epoch.
    """

    def __init__(self, source: StreamSource, shard: Shard) -> None:
        self._source = source
        self._shard = shard
        self._resumes = source.traits.resumes
        is_stateful = isinstance(source, StatefulLoaderSource) and shard.is_whole
        self._stateful: Any = source if is_stateful else None
        self.epochs_done = 0
        self.position = 0  # The owner counts here what it has finished with, not what it has read.
        self.is_open = False
        self._iterator: Iterator[Chunk] | None = None
        self._epoch_start: dict[str, Any] | None = None
        self._is_unchecked = False
        self._bookmark: Any = None  # A loaded one, until its epoch is reopened.

    def chunks(self) -> Iterator[Chunk]:
        """Return the rest of this epoch, or open the next epoch if none is open."""
        if self._iterator is None:
            if self.is_open and self._epoch_start is not None:
                self._iterator = self._replay(self._epoch_start, self.epochs_done, self.position)
            else:
                self._check_last_epoch()
                self._iterator = self._open()
        self.is_open = True
        self._bookmark = None
        return self._iterator

    def begin_epoch(self) -> None:
        """Count an epoch as open before its first batch is asked for."""
        self._check_last_epoch()
        self.is_open = True
        self._epoch_start = None

    def end_epoch(self) -> None:
        self.epochs_done = self.epochs_done + 1
        self.position = 0
        self.is_open = False
        self._iterator = None

    def close(self) -> None:
        self._iterator = None

    def rewind(self) -> None:
        """Drop an iterator that has failed or read ahead, so that the epoch is reopened."""
        if not self._source.traits.is_iterator:
            self._iterator = None
        if self.is_open and not self.position and self._epoch_start is not None:
            self._restore(self._epoch_start)
            self._epoch_start = None

    def state_dict(self) -> dict[str, Any]:
        """Return the position, under the keys of the checkpoint format."""
        bookmark = self._bookmark
        if self._iterator is not None and self._stateful:
            bookmark = self._stateful.bookmark(self.position)
        return {
            "passes": self.epochs_done,
            "position": self.position,
            "is_open": self.is_open,
            "opening": self._epoch_start,
            "own": self._source.state_dict(),
            **({} if bookmark is None else {"bookmark": bookmark}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epochs_done = state["passes"]
        self.position = state["position"]
        self.is_open = state["is_open"]
        self._epoch_start = state["opening"]
        self._iterator = None
        self._is_unchecked = not self.is_open
        self._bookmark = state.get("bookmark") if self._stateful else None
        if self._resumes != "state" and len(state["own"]) != len(self._source.state_dict()):
            _refuse_inexact("it is not built like the one that was saved")
        self._source.load_state_dict(state["own"])

    def _open(self) -> Iterator[Chunk]:
        own = [] if self._resumes == "state" else self._source.state_dict()
        self._epoch_start = start = {"rng": rng.state(), "own": own, "first": None}
        chunks = self._source.chunks(self._shard, self.epochs_done)
        if self._resumes in ("seek", "state") or (first := next(chunks, None)) is None:
            return chunks
        start["first"] = _digest(first)
        return itertools.chain([first], chunks)

    def _replay(self, start: Mapping[str, Any], epoch: int, position: int) -> Iterator[Chunk]:
        """Reopen an epoch from the state that it began with, and go past `position` batches."""
        if self._resumes == "state":
            return self._source.chunks(self._shard)
        for reason in self._source.resume_hazards(epoch) if position and self.is_open else ():
            _refuse_inexact(reason)
        now = self._source.state_dict()
        with rng.fork():
            self._restore(start)
            if self._bookmark is not None:
                self._stateful.loader.load_state_dict(self._bookmark)
            skip = position if self._resumes == "seek" else 0
            chunks = self._source.chunks(self._shard, epoch, skip)
            if self._bookmark is None:
                self._drop(chunks, position - skip, start["first"])
        self._source.load_state_dict(now)
        return chunks

    def _drop(self, chunks: Iterator[Chunk], count: int, first: str | None) -> None:
        """Read and discard `count` batches, and raise if they may be other rows than before."""
        if not count:
            return
        is_same = _digest(next(chunks, Chunk(None))) == first
        if not is_same and self._resumes == "replay":
            _refuse_inexact("it began this epoch with another batch than before; seed its order")
        elif not is_same:
            warnings.warn(
                "The loader goes on with the same rows, but with other random changes to them than "
                "in an unbroken run: its workers are persistent, or use an unseeded generator.",
                RuntimeWarning,
                stacklevel=2,
            )
        after_first = rng.state()
        for _ in itertools.islice(chunks, count - 1):
            pass
        if self._resumes == "replay" and digest(after_first) != digest(rng.state()):
            _refuse_inexact("it draws from the global generators as it goes; give it its own")

    def _check_last_epoch(self) -> None:
        """After a resume between epochs, replay one batch, to notice a loader's hidden state."""
        if self._is_unchecked and self._epoch_start and self._resumes == "replay":
            self._replay(self._epoch_start, self.epochs_done - 1, 1)
        self._is_unchecked = False

    def _restore(self, start: Mapping[str, Any]) -> None:
        rng.restore(start["rng"])
        if self._resumes != "state":
            self._source.load_state_dict(start["own"])


def _digest(chunk: Chunk) -> str:
    counts = {} if chunk.share is None else chunk.share._asdict()
    return digest({"batch": chunk.read(), **counts})


@contextmanager
def allowing_inexact() -> Iterator[None]:
    """Let loaders go on from wherever they get to."""
    token = _may_be_inexact.set(True)
    try:
        yield
    finally:
        _may_be_inexact.reset(token)


def _refuse_inexact(reason: str) -> None:
    if not _may_be_inexact.get():
        raise ValueError(
            f"This loader cannot resume where it stopped, and may skip or repeat rows: {reason}. "
            'To go on all the same, give Checkpoint resume="force".'
        )


class Cycle(OwnLoader, Generic[T]):
    """What `cycle` returns."""

    def __init__(self, loader: Iterable[T]) -> None:
        if isinstance(loader, Iterator) or not hasattr(loader, "__iter__"):
            raise TypeError(
                f"cycle needs a loader that it can open again, not a {type(loader).__name__}. "
                "Pass the DataLoader, Batches or list itself."
            )
        self._loader = loader
        self._place = ResumableIterator(open_stream(loader), shard_of(loader))

    def __iter__(self) -> "Cycle[T]":
        return self

    def __next__(self) -> T:
        place = self._place
        while (chunk := next(place.chunks(), None)) is None:
            if not place.position:
                raise ValueError("cycle was given a loader with no batches. Check drop_last.")
            place.end_epoch()
        batch: T = chunk.read()
        place.position += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        return self._place.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._place.load_state_dict(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return *public_call("cycle", self._loader), self.state_dict()

    __setstate__ = load_state_dict

    def _as_source(self) -> StreamSource:
        return _CycleSource(self, is_endless=True, is_local=is_local(self._loader), resumes="state")


class _CycleSource(IterableSource):
    loader: Cycle[Any]

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Any, /) -> None:
        self.loader.load_state_dict(state)


def cycle(loader: Iterable[T]) -> Cycle[T]:
    """An endless iterator that reopens `loader` for each epoch and caches nothing.

    It has a `state_dict`, so among a `Recipe`'s parts it resumes exactly.

    >>> numbers = cycle([1, 2])
    >>> [next(numbers) for _ in range(5)]
    [1, 2, 1, 2, 1]
    """
    return Cycle(loader)
