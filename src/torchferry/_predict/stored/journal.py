"""The journal that records which rows are durably on disk, for resuming."""

import json
import os
import time
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from torchferry._base.files import fsync, sync
from torchferry._batch.index import Index, positions
from torchferry._predict.stored.npy import RawFile, open_raw, runs, write_at

_COMMIT_SECONDS = 1.0

Ranges = list[tuple[int, int]]


def new_writer() -> int:
    """A number for one process's files, which no other rank or run has."""
    return int.from_bytes(os.urandom(6), "big")


class Journal:
    """One writer's append-only log. A line is written only after its rows have been synced.

    Syncing happens on another thread, so the model does not wait for the disk.
    """

    def __init__(self, scratch: Path, writer: int, data_files: list[RawFile]) -> None:
        self._file = open_raw(scratch / f"{writer:x}.journal")
        self._data_files, self._end = data_files, 0
        self._rows: list[Index] = []
        self._samples: dict[int, str] = {}
        self._due = time.monotonic() + _COMMIT_SECONDS
        self._thread = ThreadPoolExecutor(1, "torchferry-journal")
        self._last: Future[None] | None = None
        sync(scratch)

    def record_samples(self, samples: dict[int, str]) -> None:
        self._samples |= samples

    def record_rows(self, index: Index) -> None:
        self._rows.append(index)
        if time.monotonic() >= self._due:
            self._commit()
            self._due = time.monotonic() + _COMMIT_SECONDS

    def _commit(self) -> None:
        if self._last is not None:
            self._last.result()
        self._last = self._thread.submit(self._write, self._rows, self._samples)
        self._rows, self._samples = [], {}

    def _write(self, rows: list[Index], samples: dict[int, str]) -> None:
        for file in self._data_files:
            file.sync()
        text = json.dumps({"rows": _ranges(rows), "samples": samples}).encode()
        line = b"%08x %s\n" % (zlib.crc32(text), text)
        write_at(self._file, self._end, line)
        fsync(self._file.fileno())
        self._end += len(line)

    def close(self) -> None:
        """Make everything durable."""
        if self._file.closed:
            return
        with self._file, self._thread:
            self._commit()
            assert self._last is not None
            self._last.result()


def _ranges(indices: list[Index]) -> Ranges:
    spans = [(index.start, index.stop) for index in indices if isinstance(index, slice)]
    if scattered := [positions(index) for index in indices if not isinstance(index, slice)]:
        places = np.sort(np.concatenate(scattered))
        spans += [(int(places[start]), int(places[stop - 1]) + 1) for start, stop in runs(places)]
    return merged(spans)


def merged(spans: Ranges) -> Ranges:
    result: Ranges = []
    for start, stop in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], stop))
        elif start < stop:
            result.append((start, stop))
    return result


def read_journals(scratch: Path) -> tuple[Ranges, dict[int, str]]:
    """The rows that any writer has done, and the fingerprints of sampled input rows."""
    journals = [read_journal(path) for path in scratch.glob("*.journal")]
    done = merged([span for spans, _ in journals for span in spans])
    return done, {row: value for _, samples in journals for row, value in samples.items()}


def read_journal(path: Path) -> tuple[Ranges, dict[int, str]]:
    """The same for one writer. A torn line is skipped."""
    done: Ranges = []
    samples: dict[int, str] = {}
    with path.open("rb") as file:
        for line in file:
            checksum, _, text = line.rstrip(b"\n").partition(b" ")
            if text and checksum == b"%08x" % zlib.crc32(text):
                entry = json.loads(text)
                done = merged(done + [(start, stop) for start, stop in entry["rows"]])
                samples |= {int(row): value for row, value in entry["samples"].items()}
    return done, samples
