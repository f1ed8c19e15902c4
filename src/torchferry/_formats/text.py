"""The text of a table, as blocks of whole rows in UTF-8."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from torchferry._base.messages import option
from torchferry._formats.table_file import TableFile

Cut = Callable[[bytearray, bool], int]
Sizes = dict[int, tuple[int, int]]  # After each read, the bytes and lines of its whole rows.

BLOCK_BYTES = 2**22
_LINE_END = re.compile(rb"\n|\r(?=[^\n])")
_MARKS = ("utf-32-le", "utf-16-le", "utf-16-be", "utf-8")  # The first starts as the second does.


class UnfinishedRowError(ValueError):
    """A row does not end before the file does, or within the limit."""


def without_mark(data: bytes, encoding: str) -> tuple[bytes, str]:
    """Remove a byte-order mark from the start of a file, and return the encoding to use."""
    encoding = next((name for name in _MARKS if data.startswith("\ufeff".encode(name))), encoding)
    if encoding == "utf-8" and b"\0" in data[:4]:  # UTF-16 with no mark would pass for UTF-8.
        raise UnicodeError
    return data.removeprefix("\ufeff".encode(encoding, "ignore")), encoding


def end_of_lines(text: bytes | bytearray, is_last: bool = False) -> int:
    # A return at the very end may be half of a line end.
    return max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1


def blocks(
    file: TableFile,
    skip: int,
    sizes: Sizes,
    cut: Cut = end_of_lines,
    advice: str = "",
    limit: int = 2**25,
) -> Iterator[tuple[int, Any]]:
    """Yield the blocks after `skip` lines, each with the number of its first line.

    `cut` finds the end of the last whole row in some text, which may be the file's last. `sizes`
    notes that for later passes. `advice` is for a row that does not end within `limit` bytes.
    """
    line = 1
    text = bytearray()
    try:
        for number, (more, is_last) in enumerate(_in_utf8(file)):
            text += more
            while line <= skip and (found := _LINE_END.search(text)):
                del text[: found.end()]
                line += 1
            if number not in sizes:
                sizes[number] = _checked_size(text, cut(text, is_last) if line > skip else 0)
            end, lines = sizes[number]
            if end:
                block = text
                text = text[end:]
                del block[end:]
                yield line, block
                line += lines
            if len(text) > limit or (is_last and text):
                within = "" if is_last else f" within the limit of {limit // 2**20} MB"
                raise UnfinishedRowError(f"{file}, line {line} does not end{within}. {advice}")
    except UnicodeError as error:
        line += getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0))
        raise ValueError(
            f"{file}, line {line} is not {file.options.encoding} text. Pass the file's encoding, "
            f"such as {option('encoding', 'cp1252')} or {option('encoding', 'utf-16-le')}."
        ) from None


def _checked_size(text: bytearray, end: int) -> tuple[int, int]:
    """Return the bytes and the lines up to `end`, or raise if they are not UTF-8."""
    offsets = pa.py_buffer(np.array([0, end], np.int32))
    try:
        pa.StringArray.from_buffers(1, offsets, pa.py_buffer(text)).validate(full=True)
    except pa.ArrowInvalid:
        text[:end].decode()  # Ten times slower, but it tells where.
    lines = int(np.count_nonzero(np.frombuffer(text, np.uint8, end) == ord("\n")))
    return end, lines or text.count(b"\r", 0, end)


def _in_utf8(file: TableFile) -> Iterator[tuple[bytes, bool]]:
    """Yield the text, with a line end after it, and whether each part is the last."""
    with file.open() as raw:
        data, encoding = without_mark(raw.read(BLOCK_BYTES), file.options.encoding)
        decode = codecs.getincrementaldecoder(encoding)().decode
        while data:
            text = data
            data = raw.read(BLOCK_BYTES)
            file.check_unchanged()
            text = text if encoding == "utf-8" else decode(text, not data).encode()
            yield text if data or text.endswith(b"\n") else text + b"\n", not data
