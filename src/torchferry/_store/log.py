"""An append-only file of parts, each with a checksum.

Nothing is synced. A part that a kill or a disk has damaged fails its checksum and is passed over,
and its rows are computed again.
"""

import json
import mmap
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

_MAGIC = b"\x89ferry\r\n"
_HEADER = struct.Struct("<8sQQQ")  # The magic, a checksum, and the sizes of the JSON and the rest.
_ALIGNMENT = 8
_READ_BYTES = 2**22
_MAPPED_BYTES = 2**20  # A map takes a file descriptor, so smaller sections are read.


@dataclass(slots=True)
class Part:
    """A description, and sections of bytes that start at `offset` of a file or a buffer."""

    about: dict[str, Any]
    home: Path | bytes
    offset: int

    def section(self, number: int) -> memoryview:
        """One section. A large one is mapped, so that only the pages in use are read."""
        sizes = self.about["sizes"]
        start = self.offset + sum(_aligned(size) for size in sizes[:number])
        if not sizes[number]:
            return memoryview(b"")
        if isinstance(self.home, bytes):
            return memoryview(self.home)[start : start + sizes[number]]
        lead = start % mmap.ALLOCATIONGRANULARITY
        with self.home.open("rb") as file:
            if sizes[number] < _MAPPED_BYTES:
                return memoryview(os.pread(file.fileno(), sizes[number], start))
            mapped = mmap.mmap(
                file.fileno(), lead + sizes[number], access=mmap.ACCESS_READ, offset=start - lead
            )
        return memoryview(mapped)[lead:]


def append(path: Path | None, about: dict[str, Any], sections: Sequence[Any] = ()) -> Part:
    """Add a part of contiguous buffers to a log. Without a path, the part stays in memory."""
    about = about | {"sizes": [memoryview(section).nbytes for section in sections]}
    text = json.dumps(about, separators=(",", ":")).encode()
    text = text.ljust(_aligned(len(text)))
    pieces: list[Any] = []
    for section, size in zip(sections, about["sizes"], strict=True):
        pieces += [section, bytes(_aligned(size) - size)]
    if path is None:
        return Part(about, b"".join(pieces), 0)
    checksum = xxhash.xxh3_64(text)
    for piece in pieces:
        checksum.update(piece)
    size = sum(map(_aligned, about["sizes"]))
    with path.open("ab") as file:
        file.write(_HEADER.pack(_MAGIC, checksum.intdigest(), len(text), size) + text)
        offset = file.tell()
        file.writelines(pieces)
    return Part(about, path, offset)


def intact_parts(path: Path) -> Iterator[Part]:
    """Each part of a log whose checksum is right. A log that does not exist has none."""
    if not path.is_file() or not (end := path.stat().st_size):
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        start = 0
        while 0 <= (start := mapped.find(_MAGIC, start)) <= end - _HEADER.size:
            _, checksum, text_size, size = _HEADER.unpack_from(mapped, start)
            text_start = start + _HEADER.size
            offset = text_start + text_size
            if offset + size <= end and checksum == _checksum(file, text_start, offset + size):
                about = json.loads(mapped[text_start:offset])
                if "forms" in about:  # A long job has many parts, and few forms.
                    about["forms"] = [sys.intern(form) for form in about["forms"]]
                yield Part(about, path, offset)
                start = offset + size
            else:
                start += 1


def _checksum(file: Any, start: int, stop: int) -> int:
    # Reading, unlike the map, leaves no pages in this process's memory.
    checksum = xxhash.xxh3_64()
    for at in range(start, stop, _READ_BYTES):
        checksum.update(os.pread(file.fileno(), min(_READ_BYTES, stop - at), at))
    return checksum.intdigest()


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
