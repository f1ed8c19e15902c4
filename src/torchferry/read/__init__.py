"""Files as data for `predict`, `predict_table`, `fit` and `evaluate`. Each needs its extra."""

import codecs
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torchferry._base.files import PathLike
from torchferry._base.options import check_integer, optional_integer, require
from torchferry._formats.search import Found, search
from torchferry.read._files import Audio, Files, Images, Labels, Paths, listed

if TYPE_CHECKING:  # It imports pyarrow.
    from torchferry.read._table import Table

__all__ = ["audio", "documents", "images", "table"]


def table(
    path: PathLike | Found,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    names: Sequence[str] | None = None,
    sheet: str | int | None = None,
    separator: str | None = None,
    quoted: bool | None = None,
    decimal: str = ".",
    skip_rows: int | None = None,
    encoding: str = "utf-8",
) -> "Table":
    """A lazy table over a file, a folder or a glob of Parquet, CSV, JSON or spreadsheets.

    `predict`, `fit`, `evaluate` and `Batches` read it as they would a frame, in bounded memory. It
    has `.columns`, `len`, `.to_arrow()` and `.to_pandas()`, and iterating gives Arrow record
    batches. It needs the `tables` extra, and for spreadsheets `excel`.

    Args:
        columns: Picks and orders the columns, whatever their case and spaces in the file.
        types: Maps names to `str`, `int`, `float`, `bool` or an Arrow type.
        names: The columns of a CSV or a sheet that has no header. With one, each line is a row.
        sheet: A name, or a position from 0. It is needed if several sheets are filled.
        quoted: Whether a CSV's cells may be in quotes. By default they may, but not in a TSV that
            has a malformed quote.
        skip_rows: The lines above the header. It and `separator` are found if they are not given.
    """
    pa = require("pyarrow", "tables")
    from torchferry._formats.table_file import Options
    from torchferry._formats.tables import open_files
    from torchferry.read._table import Table

    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(f"separator must be one character, such as ';', not {separator!r}.")
    if decimal not in (".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    try:
        encoding = codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"encoding must be a name such as 'cp1252', not {encoding!r}.") from None
    arrow_types = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    declared = {name: arrow_types.get(kind, kind) for name, kind in (types or {}).items()}
    if wrong := {n: kind for n, kind in declared.items() if not isinstance(kind, pa.DataType)}:
        raise TypeError(f"types must be str, int, float, bool or pyarrow types, not {wrong}.")
    skip_rows = optional_integer("skip_rows", skip_rows, least=0)
    chosen = _names("columns", columns)
    header = _names("names", names)
    options = Options(separator, decimal, skip_rows, encoding, False, header, sheet, quoted)
    return Table(open_files(search(path), options), chosen, declared)


def images(
    paths: Paths,
    *,
    size: int | tuple[int, int] | None = None,
    range: tuple[float, float] | None = None,
    transform: Callable[[Any], Any] | None = None,
    labels: Labels = False,
    workers: int | None = None,
) -> Files:
    """`Rows` of images, each upright and sRGB. It has `.paths`, and with labels `.classes`.

    This needs the `images` extra.

    Args:
        paths: A folder, with its subfolders, a glob, or a column of paths, of bytes or of
            Hugging Face's `{"bytes": ..., "path": ...}`.
        size: A number scales the short side to it. `(height, width)` scales the image to cover
            that, and crops the centre. Large JPEGs then decode several times faster.
        range: The values of black and white, in images of more than 8 bits. It is needed for
            32-bit integers, and for floats outside 0 to 1.
        transform: Turns the PIL image into the row. Without it, a row is a uint8 tensor of shape
            `(3, height, width)`. In training it runs in order on the calling thread.
        labels: `True` pairs each row with the number of its subfolder among `.classes`. A list of
            names, such as `train.classes`, fixes the numbering.
        workers: Threads that decode ahead of the model. `None` is one for each core.
    """
    require("PIL.Image", "images")
    if not isinstance(size, tuple | list):
        size = optional_integer("size", size)
    elif len(size) == 2:
        size = check_integer("size[0]", size[0]), check_integer("size[1]", size[1])
    else:
        raise ValueError(f"size must be a number or (height, width), not {size!r}.")
    if range is not None and (len(range) != 2 or range[0] == range[1]):
        raise ValueError(f"range must be the two values (black, white), not {range!r}.")
    return Images(paths, labels, workers, transform, size=size, range=range and (*range,))


def audio(
    paths: Paths, *, sample_rate: int = 16000, labels: Labels = False, workers: int | None = None
) -> Files:
    """`Rows` of sound, each a mono float32 array. It has `.paths`, and with labels `.classes`.

    Rows differ in length, so pad them with `prepare`: `ferry.Ragged` or a feature extractor will
    do. `predict` batches them by the lengths in their headers. This needs the `audio` extra.

    Args:
        paths: As for `images`, and so are `labels` and `workers`.
        sample_rate: Samples a second. Files of other rates are resampled.
    """
    require("av", "audio")
    require("soxr", "audio")
    return Audio(paths, labels, workers, sample_rate=check_integer("sample_rate", sample_rate))


def documents(paths: Paths, *, chunk: int | None = None, overlap: int = 0) -> "Table":
    """A lazy table of the `path`, `page`, `start` and `text` of text, HTML, PDF and Word files.

    A row is a file, or a page of a PDF. `text` is the default input, and `predict_table` keeps it.
    A damaged file is one failed row, and so is a page with pictures and no text. This needs the
    `documents` extra.

    Args:
        paths: A folder, with its subfolders, a glob, or a column of paths.
        chunk: Makes each row a piece of at most so many characters, cut at a paragraph or a
            sentence where there is one. `start` is its place in the text of its page or file.
        overlap: How many characters of a piece the next may repeat, up to half of `chunk`.
    """
    require("pyarrow", "documents")
    from torchferry._formats.documents import Corpus
    from torchferry.read._table import Table

    chunk = optional_integer("chunk", chunk)
    overlap = check_integer("overlap", overlap, least=0)
    if 2 * overlap > (chunk or 0):
        raise ValueError(f"overlap must be at most half of chunk, which is {chunk}, not {overlap}.")
    return Table([Corpus(listed(paths, "documents")[1], chunk, overlap)])


def _names(option: str, names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{option} must be a list of names, not {names!r}.")
    if not 0 < len(set(names)) == len(names):
        raise ValueError(f"{option} must name at least one column, and each once, not {names!r}.")
    return list(names)
