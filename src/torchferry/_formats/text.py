"""The text of a table, as blocks of whole rows in UTF-8."""

import codecs
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from torchferry._base.messages import option
from torchferry._formats.table_file import TableFile

Cut = Callable[[bytearray, bool], int]

BLOCK_BYTES = 2**21
_MARKS = ("utf-32-le", "utf-16-le", "utf-16-be", "utf-8")  # The first starts as the second does.


class UnfinishedRowError(ValueError):
    """A row does not end before the file does, or within the limit."""


def without_mark(data: bytes, encoding: str) -> tuple[bytes, str]:
    """Remove a byte-order mark from the start of a file, and return the encoding to use."""
    encoding = next((name for name in _MARKS if data.startswith("\ufeff".encode(name))), encoding)
    return data.removeprefix("\ufeff".encode(encoding, "ignore")), encoding


def end_of_lines(text: bytes | bytearray, is_last: bool = False) -> int:
    # A return at the very end may be half of a line end.
    return max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1


def blocks(
    file: TableFile, skip: int, cut: Cut = end_of_lines, advice: str = "", limit: int = 2**25
) -> Iterator[tuple[int, Any]]:
    """Yield the blocks after `skip` lines, each with the number of its first line.

    `cut` finds the end of the last whole row in some text, which may be the file's last.
    `advice` is for a row that does not end, or has more bytes than `limit`.
    """
    line, text = 1, bytearray()
    try:
        for more, is_last in _in_utf8(file):
            text += more
            if line <= skip:
                skipped = text[: end_of_lines(text)].splitlines(keepends=True)[: skip + 1 - line]
                line, text = line + len(skipped), text[sum(map(len, skipped)) :]
            if line > skip and (end := cut(text, is_last)):
                block, text = text, text[end:]
                del block[end:]
                if file.count is None:  # The first pass checks that it is UTF-8.
                    block.decode()
                yield line, block
                ends = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
                line += ends or block.count(b"\r")
            if len(text) > limit or (is_last and text):
                within = "" if is_last else f" within the limit of {limit // 2**20} MB"
                raise UnfinishedRowError(f"{file}, line {line} does not end{within}. {advice}")
    except UnicodeError as error:
        line += getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0))
        raise ValueError(
            f"{file}, line {line} is not {file.options.encoding} text. Pass the file's encoding, "
            f"such as {option('encoding', 'cp1252')} or {option('encoding', 'utf-16-le')}."
        ) from None


def _in_utf8(file: TableFile) -> Iterator[tuple[bytes, bool]]:
    """Yield the text, with a line end after it, and whether each part is the last."""
    with file.open() as raw:
        data, encoding = without_mark(raw.read(BLOCK_BYTES), file.options.encoding)
        decode = codecs.getincrementaldecoder(encoding)().decode
        if encoding == "utf-8" and b"\0" in data[:4]:  # UTF-16 with no mark is valid UTF-8.
            raise UnicodeError
        while data:
            text, data = data, raw.read(BLOCK_BYTES)
            file.check_unchanged()
            text = text if encoding == "utf-8" else decode(text, not data).encode()
            yield text if data or text.endswith(b"\n") else text + b"\n", not data
