"""`Store`: the outputs of rows, found by their keys."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from torchferry._batch.index import Index, count, positions
from torchferry._convert.arrays import Array
from torchferry._store import log
from torchferry._store.keys import position_keys
from torchferry._store.log import Part

PART_BYTES = 2**22
_PART_SECONDS = 0.25  # What a kill can lose, besides the batch that is running.

# The sections of a part. The codec's own follow.
_KEYS, _PLACES, _FORMS, PAYLOAD = range(4)


class Outputs(NamedTuple):
    """The outputs of some rows, which all have one form: the same names, types and shapes."""

    places: Index
    keys: Array | None  # Without them, the rows are known by position.
    form: str
    values: Any
    nbytes: int = 0


class Codec(Protocol):
    """How the outputs of one kind of result become bytes."""

    def held(self, values: Any) -> Any:
        """The values of a batch as they wait for `encode`."""

    def encode(self, batches: list[Outputs]) -> tuple[dict[str, Any], list[Any]]:
        """A description and buffers for these held outputs, which have one form."""

    def decode(self, part: Part, rows: Array) -> Any:
        """The outputs of these rows of a part, in memory that nothing will write to."""


def append_rows(
    path: Path | None,
    places: Array,
    keys: Array | None,
    forms: Sequence[str],
    form_of_row: Array | None,
    about: dict[str, Any],
    payload: Sequence[Any],
) -> Part:
    """Write a part. Consecutive places and a single form take no room."""
    is_run = bool((np.diff(places) == 1).all())
    sections = [
        b"" if keys is None else keys,
        b"" if is_run else places.astype("<i8"),
        b"" if form_of_row is None or len(forms) == 1 else form_of_row.astype("<u4"),
    ]
    about = about | {"rows": len(places), "first": int(places[0]), "forms": list(forms)}
    return log.append(path, about, [*sections, *payload])


def rows_that_fit(nbytes: int, bytes_a_row: float) -> int:
    """About how many rows take this much memory. As a power of two, it seldom varies by run."""
    return int(2 ** max(math.floor(math.log2(nbytes / max(bytes_a_row, 1))), 0))


def places_in(part: Part) -> Array:
    """The row numbers that a part's rows had when it was written."""
    if section := part.section(_PLACES):
        return np.frombuffer(section, "<i8")
    return np.arange(part.about["rows"]) + int(part.about["first"])


def keys_in(part: Part) -> Array:
    if section := part.section(_KEYS):
        return np.frombuffer(section, "<u8").reshape(-1, 2)
    return position_keys(places_in(part))


class Store:
    """The rows of earlier runs, and those that this one computes. Each is an entry, by number.

    An earlier entry serves one row at most, so equal rows each keep a result of their own. New
    rows go to the log at `path`, or stay in memory. Ranks claim entries through the file `claims`.
    """

    def __init__(
        self,
        codec: Codec,
        path: Path | None = None,
        earlier: Sequence[Part] = (),
        claims: Path | None = None,
    ) -> None:
        self.codec, self._path = codec, path
        self._set_parts(list(earlier))
        self.index = KeyIndex(earlier, claims) if earlier else None
        self.written: list[Part] = []
        self._waiting: dict[str, list[Outputs]] = {}
        self._waiting_bytes = 0
        self._due = time.monotonic() + _PART_SECONDS

    def _set_parts(self, parts: list[Part]) -> None:
        self.parts = parts
        self._starts = np.cumsum([0, *(part.about["rows"] for part in parts)])

    def logs(self) -> list[range]:
        """The entries of each log, which one run has written."""
        ends = {part.home: end for part, end in zip(self.parts, self._starts[1:], strict=True)}
        return list(itertools.starmap(range, itertools.pairwise([0, *ends.values()])))

    def put(self, outputs: Outputs) -> None:
        held = outputs._replace(values=self.codec.held(outputs.values))
        self._waiting.setdefault(outputs.form, []).append(held)
        self._waiting_bytes += outputs.nbytes

    def flush_if_due(self) -> None:
        """Call this between batches, so that a resume forms the batches of an unbroken run."""
        if self._waiting_bytes >= PART_BYTES or time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        for form, batches in waiting.items():
            places = np.concatenate([positions(batch.places) for batch in batches])
            keys = None
            if any(batch.keys is not None for batch in batches):
                keys = np.concatenate(
                    [position_keys(b.places) if b.keys is None else b.keys for b in batches]
                )
            about, payload = self.codec.encode(batches)
            about["nbytes"] = sum(batch.nbytes for batch in batches)
            self.written.append(append_rows(self._path, places, keys, [form], None, about, payload))
        self._due = time.monotonic() + _PART_SECONDS

    def discard_written(self) -> None:
        """Drop all that was put."""
        self._waiting.clear()
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def bytes_a_row(self) -> float:
        """How large an output is, on average."""
        filled = [part.about for part in self.parts if part.about["nbytes"]]
        return float(sum(a["nbytes"] for a in filled) / max(sum(a["rows"] for a in filled), 1))

    def arrange(self, written: list[Part], rows: int) -> Array:
        """The entry of each row of the result, given the parts that all ranks have written."""
        entries = np.full(rows, -1)
        if self.index is not None:
            self.index.fill_claimed(entries)
            self.index = None
        earlier = len(self.parts)
        self._set_parts(self.parts + written)
        for part, start in zip(written, self._starts[earlier:], strict=False):
            entries[places_in(part)] = np.arange(start, start + part.about["rows"])
        if rows and entries.min() < 0:
            raise RuntimeError(f"Row {entries.argmin()} has no result, although the run has ended.")
        return entries

    def by_part(self, entries: Array) -> Iterator[tuple[Array, Part, Array]]:
        """Group entries by their part: where they are among `entries`, and in the part."""
        order = np.argsort(entries, kind="stable")
        rising = entries[order]
        start = 0
        while start < len(rising):
            number = int(np.searchsorted(self._starts, rising[start], "right")) - 1
            stop = int(np.searchsorted(rising, self._starts[number + 1]))
            yield order[start:stop], self.parts[number], rising[start:stop] - self._starts[number]
            start = stop

    def get(self, entries: Array) -> Iterator[Outputs]:
        """The outputs of these entries, in groups whose places are those among `entries`."""
        for found, part, rows in self.by_part(entries):
            yield Outputs(found, None, part.about["forms"][0], self.codec.decode(part, rows))

    def keys(self, entries: Array) -> Array:
        keys = np.empty((len(entries), 2), np.uint64)
        for found, part, rows in self.by_part(entries):
            keys[found] = keys_in(part)[rows]
        return keys

    def forms(self, entries: Array) -> tuple[list[str], Array]:
        """The forms of these entries in the order in which they first come, and each one's."""
        stored = {form for part in self.parts for form in part.about["forms"]}
        if len(stored) == 1 and len(entries):
            return list(stored), np.zeros(len(entries), np.uint32)
        known: dict[str, int] = {}
        numbers = np.empty(len(entries), np.uint32)
        for found, part, rows in self.by_part(entries):
            own = np.array([known.setdefault(form, len(known)) for form in part.about["forms"]])
            section = part.section(_FORMS)
            numbers[found] = own[np.frombuffer(section, "<u4")[rows]] if section else own[0]
        used, firsts = np.unique(numbers, return_index=True)
        used = used[np.argsort(firsts)]
        renumbered = np.zeros(len(known), np.uint32)
        renumbered[used] = np.arange(len(used))
        names = list(known)
        return [names[number] for number in used], renumbered[numbers]


class KeyIndex:
    """The keys of earlier entries in sorted order, and which row has claimed each."""

    def __init__(self, parts: Sequence[Part], shared: Path | None = None) -> None:
        self._parts, self._shared = parts, shared
        high = self._half(0)
        self._entries = np.argsort(high, kind="stable")
        self._high = high[self._entries]
        del high
        self._low = self._half(1)[self._entries]
        self.hashed = int(np.count_nonzero(self._low))  # How many keys are not by position.
        # For each entry, the number plus one of the row that has claimed it. And for the first of
        # a run of equal keys, how many of them have been claimed.
        dtype = np.dtype([("row", "<i8"), ("taken", "<u4")])
        if shared is None:
            self._claims = np.zeros(len(self._low), dtype)
        else:
            with shared.open("ab") as file:
                file.truncate(dtype.itemsize * len(self._low))
            self._claims = np.memmap(shared, dtype, "r+")

    def _half(self, number: int) -> Array:
        return np.concatenate([keys_in(part)[:, number].copy() for part in self._parts])

    def claim(self, keys: Array, places: Index) -> Array:
        """Give each of these rows an entry with its key that no other row has, or else -1."""
        order = np.argsort(keys[:, 0], kind="stable")  # A search in order stays in the cache.
        high, low = keys[order].T
        first = np.searchsorted(self._high, high)
        last = len(self._entries) - 1
        is_known = (self._high[first.clip(max=last)] == high) & (high != 0)
        order, high, low, first = (each[is_known] for each in (order, high, low, first))
        occurrence = np.arange(len(high)) - np.searchsorted(high, high)
        entries = np.full(count(places), -1)
        with self._exclusively():
            wanted = first + self._claims["taken"][first] + occurrence
            at = wanted.clip(max=last)
            is_free = (wanted <= last) & (self._high[at] == high) & (self._low[at] == low)
            order, at, first = order[is_free], at[is_free], first[is_free]
            self._claims["taken"][first] = at - first + 1  # The last of equal indices wins.
            self._claims["row"][at] = positions(places)[order] + 1
        entries[order] = self._entries[at]
        return entries

    def fill_claimed(self, entries: Array) -> None:
        """Write each claimed entry into `entries`, at the number of its row."""
        with self._exclusively():
            for start in range(0, len(self._entries), 2**20):
                rows = self._claims["row"][start : start + 2**20]
                entries[rows[rows > 0] - 1] = self._entries[start : start + 2**20][rows > 0]

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        if self._shared is None:
            yield
            return
        import fcntl

        with self._shared.open("r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)  # Closing the file gives it back.
            yield
            self._claims.flush()  # type: ignore[attr-defined]
