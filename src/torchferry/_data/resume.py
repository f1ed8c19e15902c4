"""A place in a loader that can be saved, and reached again exactly."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from torchferry import rng
from torchferry._batch.digest import digest
from torchferry._data import generators
from torchferry._data.batches import Batches
from torchferry._data.columns import Columns
from torchferry._data.open import STOCK_SAMPLERS, is_sliceable, sampler_of, sliced

T = TypeVar("T")
_END: Any = object()


class Cursor:
    """Counts passes over a loader, and batches within a pass.

    A pass is decided by the random state that it is opened with. To return to a place, that state
    is restored, the loader is opened, and the batches already done are dropped. A fingerprint of
    the pass's first batch shows whether this gave the same pass.
    """

    def __init__(self, loader: Iterable[Any], pin: bool = False) -> None:
        self.loader, self._pin = loader, pin
        # The user's own loader, under any sharding.
        self._inner = getattr(loader, "_ferry_inner", loader)
        self.passes = 0
        self.position = 0  # The owner counts here what it has finished with, not what it has read.
        self.is_open = False
        self._iterator: Iterator[Any] | None = None
        self._opening: dict[str, Any] | None = None
        self._unchecked = False
        self._generators = generators.find_generators(self._inner)

    def batches(self) -> Iterator[Any]:
        """The rest of this pass, or the next pass if none is open."""
        if self._iterator is None:
            if self.is_open and self._opening is not None:
                self._iterator = self._replay(self._opening, self.passes, self.position)
            else:
                self._check_last_pass()
                self._iterator = self._open()
        self.is_open = True
        return self._iterator

    def begin_pass(self) -> None:
        """Count a pass as open before its first batch is asked for."""
        self._check_last_pass()
        self.is_open, self._opening = True, None

    def end_pass(self) -> None:
        self.passes, self.position = self.passes + 1, 0
        self.is_open, self._iterator = False, None

    def close(self) -> None:
        self._iterator = None

    def forget_iterator(self) -> None:
        """Drop an iterator that has failed or read ahead, so that the place is found afresh."""
        if not isinstance(self._inner, Iterator):
            self._iterator = None
        if self.is_open and not self.position and self._opening is not None:
            self._restore(self._opening)
            self._opening = None

    def state_dict(self) -> dict[str, Any]:
        own = self._inner.state_dict() if isinstance(self._inner, Cycle) else self._get_generators()
        return {
            "passes": self.passes,
            "position": self.position,
            "is_open": self.is_open,
            "opening": self._opening,
            "own": own,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.passes, self.position = state["passes"], state["position"]
        self.is_open, self._opening = state["is_open"], state["opening"]
        self._iterator, self._unchecked = None, not self.is_open
        if isinstance(self._inner, Cycle):
            self._inner.load_state_dict(state["own"])
        else:
            self._set_generators(state["own"])
        if getattr(self._inner, "num_workers", 0):
            if getattr(self._inner, "persistent_workers", False) and self.passes:
                _warn("its persistent workers keep their random state; turn persistent_workers off")
            if not getattr(self._inner, "in_order", True):
                _warn("it yields batches as they come; set in_order=True")

    def _open(self) -> Iterator[Any]:
        opening: dict[str, Any] = {"rng": rng.state(), "own": self._get_generators(), "first": None}
        self._opening = opening
        iterator = self._start(self.passes, 0)
        if self._seeks:
            return iterator
        first = next(iterator, _END)
        if first is _END:
            return iterator
        opening["first"] = digest(first)
        return itertools.chain([first], iterator)

    def _replay(self, opening: Mapping[str, Any], passes: int, position: int) -> Iterator[Any]:
        if isinstance(self._inner, Cycle):
            return iter(self.loader)
        now = self._get_generators()
        with rng.fork():
            self._restore(opening)
            iterator = self._start(passes, position if self._seeks else 0)
            if not self._seeks and position:
                if digest(next(iterator, None)) != opening["first"]:
                    _warn("it began this pass with another batch than it did before")
                after_first = rng.state()
                for _ in itertools.islice(iterator, position - 1):
                    pass
                if not self._is_stock and digest(after_first) != digest(rng.state()):
                    _warn("it draws from the global generators as it goes; give it its own")
        self._set_generators(now)
        return iterator

    def _check_last_pass(self) -> None:
        """Between passes nothing is replayed, so state that a loader hides would go unnoticed."""
        if self._unchecked and self._opening and not (self._seeks or self._is_stock):
            self._replay(self._opening, self.passes - 1, 1)
        self._unchecked = False

    def _start(self, passes: int, skip: int) -> Iterator[Any]:
        inner = self._inner
        for owner in (inner, sampler_of(inner), getattr(inner, "dataset", None)):
            if set_epoch := getattr(owner, "set_epoch", None):
                set_epoch(passes)
        loader: Any = self.loader
        batches: Iterator[Any] = (
            loader._ferry_iter(skip, self._pin) if self._seeks else iter(sliced(loader, self._pin))
        )
        return batches

    def _restore(self, opening: Mapping[str, Any]) -> None:
        rng.restore(opening["rng"])
        self._set_generators(opening["own"])

    def _get_generators(self) -> list[Any]:
        return [generators.get_state(generator) for generator in self._generators]

    def _set_generators(self, states: list[Any]) -> None:
        if len(states) != len(self._generators):
            _warn("it is not built like the one that was saved")
            return
        for generator, state in zip(self._generators, states, strict=True):
            generators.set_state(generator, state)

    @property
    def _seeks(self) -> bool:
        return hasattr(self._inner, "_ferry_iter")

    @property
    def _is_stock(self) -> bool:
        """Whether the order of a pass is settled by the time that its first batch comes."""
        inner = self._inner
        if isinstance(inner, DataLoader) and not isinstance(inner.dataset, IterableDataset):
            return type(sampler_of(inner)) in STOCK_SAMPLERS
        return isinstance(inner, list | tuple | range)


def leaves_no_trace(loader: Any) -> bool:
    """Whether reading batches early is known to change no generator of this process.

    Otherwise a checkpoint would hold generators that are further on than its place in the data.
    """
    if isinstance(loader, Batches):
        return isinstance(loader._rows, Columns)
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        return type(loader) in (list, tuple)
    sampler = sampler_of(loader)
    is_settled = type(sampler) in STOCK_SAMPLERS and getattr(sampler, "generator", None) is None
    return is_settled and (loader.num_workers > 0 or is_sliceable(loader))


def _warn(reason: str) -> None:
    warnings.warn(
        f"This loader may not resume exactly where it stopped: {reason}.",
        RuntimeWarning,
        stacklevel=2,
    )


class Cycle(Generic[T]):
    """What `cycle` returns."""

    def __init__(self, loader: Iterable[T]) -> None:
        if isinstance(loader, Iterator) or not hasattr(loader, "__iter__"):
            raise TypeError(
                f"cycle needs a loader that it can open again, not a {type(loader).__name__}. "
                "Pass the DataLoader, Batches or list itself."
            )
        self._cursor = Cursor(loader)

    def __iter__(self) -> "Cycle[T]":
        return self

    def __next__(self) -> T:
        cursor = self._cursor
        while (batch := next(cursor.batches(), _END)) is _END:
            if not cursor.position:
                raise ValueError("cycle was given a loader with no batches. Check drop_last.")
            cursor.end_pass()
        cursor.position += 1
        return batch  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load_state_dict(state)


def cycle(loader: Iterable[T]) -> Cycle[T]:
    """An endless iterator that reopens `loader` at each pass and caches nothing.

    It has a `state_dict`, so among a `Recipe`'s parts it resumes exactly.

    >>> numbers = cycle([1, 2])
    >>> [next(numbers) for _ in range(5)]
    [1, 2, 1, 2, 1]
    """
    return Cycle(loader)
