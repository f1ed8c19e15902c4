"""File formats, a module for each. Here is how the names of files and columns are matched."""

import os
import re
import unicodedata

# By the reader that takes it and the format's name.
_SUFFIXES = {
    ("table", "Parquet"): "parquet pq",
    ("table", "CSV"): "csv tsv",
    ("table", "JSON"): "jsonl ndjson json",
    ("table", "spreadsheet"): "xlsx xlsm xlsb xls ods",
    ("table", "zip"): "zip",
    ("images", "image"): "jpg jpeg jpe jfif png webp avif tif tiff bmp gif jp2 ppm pgm pbm pnm tga "
    "heic heif jxl",
    ("audio", "sound"): "wav flac mp3 ogg oga opus aif aiff aifc au caf w64 rf64 sph m4a m4b aac "
    "ac3 amr wma mka mp4 m4v mov mkv webm 3gp avi wmv",
    ("documents", "text"): "txt md markdown rst",
    ("documents", "HTML"): "html htm xhtml",
    ("documents", "PDF"): "pdf",
    ("documents", "Word"): "docx",
    ("documents", "unreadable"): "doc odt rtf",  # They fail as rows, and so are not left out.
}
FORMATS = {f".{suffix}": key for key, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def suffix_of(path: str) -> str:
    """Return the suffix that tells a file's format: ".csv" for "Rows.CSV.gz"."""
    return os.path.splitext(re.sub(r"\.(gz|gzip|zst|zstd|bz2|xz)$", "", path.lower()))[1]


def kind_of(path: str) -> str:
    return FORMATS.get(suffix_of(path), ("", ""))[0]


def format_of(path: str) -> str:
    return FORMATS.get(suffix_of(path), ("", ""))[1]


def plain(name: str) -> str:
    """Return a name without its case and spaces, and with its accents in one form."""
    return "".join(unicodedata.normalize("NFC", name).casefold().split())
