"""Documents as a table: the text of PDF, Word, HTML and plain files, by the page or in chunks."""

import io
import itertools
import os
import re
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from torchferry._base.messages import counted
from torchferry._base.options import require
from torchferry._formats import format_of
from torchferry._formats.table_file import Options, Run, TableFile
from torchferry._formats.text import without_mark

_TYPES = {"path": pa.string(), "page": pa.int64(), "start": pa.int64(), "text": pa.string()}
_PIECE_ROWS, _PIECE_CHARACTERS = 2**12, 2**22
# After a paragraph, a sentence, a line or a word.
_BREAKS = [re.compile(p) for p in (r"\n[ \t]*\n", r"[.!?][\"')\]”’]?\s|[。！？]", r"\n", r"\s")]  # noqa: RUF001
_NOT_SPACE = re.compile(r"\S")
MAX_BYTES = 2**28  # Of a file that is held whole, which a PDF is not.
_PDFIUM = threading.Lock()  # It is not thread-safe.
_HTML_BLOCKS = (
    "p,div,h1,h2,h3,h4,h5,h6,li,dt,dd,tr,pre,blockquote,table,caption,figure,figcaption,title,hr,"
    "section,article,aside,header,footer,nav,main,address,details,summary,fieldset,center,ul,ol"
)
_WORD_BODY = re.compile(r"word/document\d*\.xml")  # Word on the web numbers it.
_WORD_NOTES = re.compile(r"word/(footnotes|endnotes|header|footer|comments)\d*\.xml")
_WORD_BREAKS = {"p": "\n\n", "br": "\n", "cr": "\n", "tab": "\t", "noBreakHyphen": "-"}

# A text, whether it has pictures, and its number if it is a page of a PDF and not a whole file.
Page = tuple[str, bool, int | None]


class Corpus(TableFile):
    """All the files as one, so that a run holds rows of many."""

    fields = tuple(_TYPES.items())
    text_column = "text"

    def __init__(self, paths: list[str | None], chunk: int | None, overlap: int) -> None:
        self._paths, self._chunk, self._overlap = paths, chunk, overlap
        self.options = Options(names=[f"chunk={chunk}", f"overlap={overlap}"])
        self.partition = {}

    def __str__(self) -> str:
        return counted(len(self._paths), "document")

    def paths(self) -> list[Path]:
        return [Path(path) for path in self._paths if path and os.path.isfile(path)]

    def check_unchanged(self) -> None:
        """Each file is read at one go."""

    def runs(self, wanted: list[tuple[str, Any]], group: int) -> Iterator[Run]:
        rows = (row for path in self._paths for row in self._rows_of(path))
        while held := list(_some(rows)):
            errors: Any = np.array([row.get("error", "") for row in held], "O")
            failures = {error: errors == error for error in dict.fromkeys(errors) if error}
            yield Run(len(held), pa.Table.from_pylist(held, pa.schema(_TYPES)), failures)

    def _rows_of(self, path: str | None) -> Iterator[dict[str, Any]]:
        name = path and os.fsencode(path).decode(errors="backslashreplace")
        try:
            pages = read_pages(path or "")
        except ImportError:
            raise
        except Exception as error:  # Each parser has its own kinds for a damaged file.
            yield {"path": name, "error": f"{path!r} cannot be read: {str(error).rstrip('.')}."}
            return
        for text, has_pictures, page in pages:
            row = {"path": name, "page": page}
            if has_pictures and not text.strip():
                yield row | {"error": f"A page of {path!r} has pictures and no text. It needs OCR."}
            elif self._chunk is None:
                yield row | {"start": 0, "text": text}
            else:
                for start, end in [*chunks(text, self._chunk, self._overlap)] or [(0, 0)]:
                    yield row | {"start": start, "text": text[start:end].rstrip()}


def _some(rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    size = 0
    for row in itertools.islice(rows, _PIECE_ROWS):
        yield row
        if (size := size + len(row.get("text", ""))) >= _PIECE_CHARACTERS:
            return


def chunks(text: str, size: int, overlap: int = 0) -> Iterator[tuple[int, int]]:
    """Yield the start and end of pieces of at most `size` characters, which hold all the words.

    >>> text = "One fish. Two fish. Red fish, blue fish."
    >>> [text[start:end].rstrip() for start, end in chunks(text, 22)]
    ['One fish. Two fish.', 'Red fish, blue fish.']
    """
    start = 0
    length = len(text.rstrip())
    while first := _NOT_SPACE.search(text, start):
        start = first.start()
        end = length if length - start <= size else _cut(text, start, size, overlap)
        yield start, end
        # The next one repeats whole words.
        space = _BREAKS[-1].search(text, max(end - overlap - 1, start), end)
        start = space.end() if space and end < length else end


def _cut(text: str, start: int, size: int, overlap: int) -> int:
    """Return the strongest break in the later part of a chunk, or else its last space.

    Among equals a hash of the text there decides, and not their place. So after an edit the cuts
    soon fall where they fell before, and the later chunks keep their stored results.
    """
    least = start + (size + overlap) // 2
    most = start + size
    for pattern in _BREAKS:
        if ends := [found.end() for found in pattern.finditer(text, least, most)]:
            return min(ends, key=lambda end: zlib.crc32(text[end : end + 32].lstrip().encode()))
    spaces = _BREAKS[-1].finditer(text, start + overlap, most + 1)
    return max((found.start() for found in spaces), default=most)


def read_pages(path: str) -> list[Page]:
    """For a file that cannot be read, this raises with the cause."""
    if (kind := format_of(path)) == "unreadable":
        raise ValueError("this format is not read. Save it as .docx or PDF")
    if kind == "PDF":
        return list(_pdf(path))
    _check_size(Path(path).stat().st_size)
    return [{"Word": _word, "HTML": _html}.get(kind, _plain)(Path(path).read_bytes())]


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MB. Split it")


def _plain(data: bytes) -> Page:
    try:
        data, encoding = without_mark(data, "utf-8")
        return re.sub(r"\r\n?", "\n", data.decode(encoding)), False, None
    except UnicodeError:
        raise ValueError("its encoding is unknown. Save it as UTF-8") from None


def _html(data: bytes) -> Page:
    tree = require("selectolax.lexbor", "documents").LexborHTMLParser(data, encoding=True)
    tree.strip_tags(["script", "style", "template"])
    # These two control characters are neither text nor spaces.
    for tags, mark in ((_HTML_BLOCKS, "\x01"), ("br", "\x02"), ("td,th,option,button", " ")):
        for node in tree.css(tags):
            node.insert_before(mark)
            node.insert_after(mark if tags != "br" else "")
    text = re.sub(r"[ \t\r\n]+", " ", tree.root.text())
    if "\ufffd" in text and b"charset" not in data[:1024].lower():
        _plain(data)  # It raises, unless that character is in the file itself.
    text = re.sub(" ?\x02 ?", "\n", re.sub(" ?\x01[\x01 ]*", "\n\n", text))
    return text.strip(), tree.css_first("img") is not None, None


def _pdf(path: str) -> Iterator[Page]:
    pdfium = require("pypdfium2", "documents")
    with _PDFIUM, open(path, "rb") as file, closing(pdfium.PdfDocument(file)) as document:
        for number, page in enumerate(document, 1):
            # It puts U+FFFE for a hyphen at a line's end, and joins the lines.
            text = page.get_textpage().get_text_range().replace("\ufffe", "-")
            pictures = [] if text.strip() else [*page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])]
            page.close()
            yield text.replace("\r\n", "\n"), bool(pictures), number


def _word(data: bytes) -> Page:
    """The body with its tables and text boxes, then notes and margins. Changes are accepted."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    body = next(filter(_WORD_BODY.fullmatch, archive.namelist()), "word/document.xml")
    names = [body, *sorted(filter(_WORD_NOTES.fullmatch, archive.namelist()))]
    _check_size(sum(archive.getinfo(name).file_size for name in names))
    parts = (ElementTree.fromstring(archive.read(name)) for name in names)
    text = re.sub(r"\n{3,}", "\n\n", "".join(text for part in parts for text in _word_text(part)))
    return text.strip(), any("media/" in name for name in archive.namelist()), None


def _word_text(element: ElementTree.Element) -> Iterator[str]:
    tag = element.tag.rpartition("}")[2]
    if tag in ("del", "moveFrom", "Fallback", "pPr"):  # A fallback repeats its text box.
        return
    yield (element.text or "") if tag == "t" else "\n\n" if tag == "txbxContent" else ""
    for child in element:
        yield from _word_text(child)
    yield _WORD_BREAKS.get(tag, "")
