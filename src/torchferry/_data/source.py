"""The two kinds of data, `IndexedSource` and `StreamSource`, and the batches that they yield."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from torchferry._batch.encoding import Encoding
from torchferry._batch.index import Index, count, part, shifted
from torchferry._convert.arrays import Array
from torchferry._data.ordered_map import lookahead
from torchferry._strategy import ALONE, Strategy


@runtime_checkable
class Stateful(Protocol):
    """Anything that a checkpoint can save and restore."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Reading(NamedTuple):
    """How the caller will use a source's batches."""

    is_raw: bool = False  # For `prepare`, which wants frames as frames, and rows as a list.
    has_label: bool = False  # All but the first field are labels, which keep their values.
    is_training: bool = False  # The user's code must run in order, on the calling thread.
    batch_size: int | None = None
    columns: frozenset[str] | None = None  # The only keys of a batch that anything will look at.


class IndexedSource(ABC):
    """Data whose rows can be read in any order. A new one needs only `__len__` and `take`."""

    varies: bool = False  # Whether rows vary in length, as text does.
    is_deterministic: bool = False  # Whether `take` is known to draw no random numbers.
    is_prepared: bool = False  # Whether `prepare` has seen the rows already.
    reads_files: bool = False  # Whether each row is a file, slow to decode and perhaps damaged.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Index, pin: bool = False) -> Any:
        """Return a batch of these rows, in memory of its own. `pin` asks for pinned memory."""

    def peek(self, rows: Index) -> Any:
        """Like `take`, for a fingerprint: with each file's name in place of its content."""
        return self.take(rows)

    def content(self, rows: Index) -> Any:
        """Return what the keys of these rows are hashed from, or `None` if that is their batch."""
        return None

    def options(self) -> dict[str, object]:
        """Return, by name, the user's options that decide what a row becomes."""
        return {}

    def lengths(self, rows: Index) -> Array:
        """Return the length of each of these rows."""
        return np.ones(count(rows), np.int64)

    def announce(self, rows: Index) -> int:
        """Start to load rows that will be taken soon. Return how many batches ahead to do so."""
        return 0

    def targets(self) -> Any:
        """Return the whole column of targets, uncopied, if that is a plain array or tensor."""
        return None

    def can_split(self) -> bool:
        """Whether `take` can give fewer rows than all."""
        return True

    def keep_whole(self) -> None:
        """Of a loader's batch: let `can_split` be false from now on."""
        raise NotImplementedError

    def fingerprint(self) -> str | None:
        """Digest a sample of the data, to tell it from other data. Checkpoints store this."""
        return None

    def signature(self) -> object:
        """Return a key that is equal for data whose rows cost a model the same, if known."""
        return None

    def encoding(self) -> Encoding:
        """Return the column names and categories behind the numbers that frames become."""
        return {}


class BatchRef(NamedTuple):
    """One batch to compute: rows of a source whose first row is row `start` of the result."""

    source: IndexedSource
    rows: Index
    start: int = 0
    length: int = 1  # What the rows are padded to.

    @property
    def places(self) -> Index:
        """Where the rows go in the result."""
        return shifted(self.rows, self.start)

    def halves(self) -> list["BatchRef"]:
        rows = count(self.rows)
        spans = (0, rows // 2), (rows // 2, rows)
        return [self._replace(rows=part(self.rows, start, stop)) for start, stop in spans]


class Shard(NamedTuple):
    """Which of a stream's batches this rank wants.

    - "uneven": its own, however many those are.
    - "lockstep": as many as every other rank, with a `Share` each. For training.
    - "ordered": its own with a `start` each, or else all of them, to find their places. For
      prediction.

    `has_target` is for counting their rows.
    """

    strategy: Strategy = ALONE
    mode: Literal["uneven", "lockstep", "ordered"] = "uneven"
    has_target: bool = False

    @property
    def is_whole(self) -> bool:
        return self.strategy.world_size == 1


class Share(NamedTuple):
    """A step's rows on this rank, and on all. A filler batch, run to keep in step, has none."""

    rows: int
    total: int


class Chunk(NamedTuple):
    """One item of a stream: a loader's batch, or `rows` of an `IndexedSource`, not yet read."""

    data: Any
    rows: Index | None = None
    share: Share | None = None
    start: int | None = None

    def read(self, pin: bool = False) -> Any:
        return self.data if self.rows is None else self.data.take(self.rows, pin)


@dataclass(frozen=True)
class Traits:
    """What is known of a stream. It is decided once, when the source is opened."""

    length: int | None = None  # The batches in an epoch, as the loader tells it.
    is_length_exact: bool = False
    batch_size: int | None = None  # The most samples in a batch.
    expected_rows: int | None = None
    is_batched: bool = False  # It has a batch size of its own, so its items are not batched afresh.
    is_collated: bool = False  # torch's default collation made its batches, so lists are tuples.
    is_fresh: bool = False  # Each batch is in memory of its own, which nothing else writes to.
    reads_lazily: bool = False  # Its chunks are rows of an indexed source.
    is_shuffled: bool = False
    drops_last: bool = False  # It is known to leave out the rows of a short last batch.
    is_local: bool = False  # It is in `dist.local`, or has a distributed sampler.
    is_iterator: bool = False  # It cannot be opened again.
    is_endless: bool = False
    is_prefetch_safe: bool = False  # Reading it early changes no generator of this process.
    # How a resume finds its place: by `skip`, by the source's own state, or by reading up to it,
    # which is known to be exact if the order is "settled" by the time that the first batch comes.
    resumes: Literal["seek", "state", "settled", "replay"] = "replay"


@runtime_checkable
class StreamSource(Stateful, Protocol):
    """Data that comes batch by batch. Its state is that of the loader's own generators."""

    traits: Traits

    def chunks(self, shard: Shard, epoch: int | None = None, skip: int = 0) -> Iterator[Chunk]:
        """One epoch, less its first `skip` batches. Only a source that seeks is given `skip`."""

    def length(self, shard: Shard) -> int | None:
        """How many chunks an epoch has on this rank, if that is known."""

    def fingerprint(self) -> str | None:
        return None

    def targets(self) -> Any:
        """As for an indexed source, if every rank cuts its batches from the same one."""
        return None

    def options(self) -> dict[str, object]:
        """As for an indexed source."""
        return {}

    def resume_hazards(self, epochs_done: int) -> list[str]:
        """Return the reasons why a resume may not be exact."""
        return []


class OwnLoader:
    """Base of this library's loaders, which open themselves as a source."""

    _shard = Shard()  # The part of that source which iterating over the loader yields.

    def _as_source(self) -> StreamSource:
        raise NotImplementedError


Unread = TypeVar("Unread", BatchRef, Chunk)


def announced(batches: Iterable[Unread]) -> Iterator[Unread]:
    """Yield the batches, telling each source of its rows early enough to load them ahead."""

    def announce(batch: Unread) -> int:
        source: IndexedSource = batch[0]
        return 0 if batch.rows is None else source.announce(batch.rows)

    return lookahead(batches, announce)
