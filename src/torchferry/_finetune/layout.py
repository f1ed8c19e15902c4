"""A report's tables, as text for a terminal and as HTML. Whatever a cell holds stays text."""

import base64
import html
import io
import re
from contextlib import suppress
from typing import Any, NamedTuple

from torchferry import read
from torchferry._base.confusion import MAX_WITH_COUNTS
from torchferry._base.messages import printable
from torchferry._formats import kind_of

_THUMBNAIL = 112
_LONGEST_TEXT, _NARROWEST_COLUMN = 1000, 8
_STYLE = """
.ferry-report { font: 14px/1.4 system-ui, sans-serif; overflow-x: auto }
.ferry-report h1 { font-size: 20px } .ferry-report h2 { font-size: 16px; margin-top: 2em }
.ferry-report table { border-collapse: collapse }
.ferry-report :is(td, th) { padding: 3px 10px; text-align: left; border-bottom: 1px solid #8883 }
.ferry-report td { max-width: 44em; overflow-wrap: break-word }
.ferry-report .number { text-align: right; font-variant-numeric: tabular-nums }
.ferry-report .map td { padding: 0; width: 3em; height: 3em; text-align: center }
.ferry-report .map :is(td, th) { border: 1px solid #8882; font-weight: normal; white-space: nowrap }
.ferry-report .map th { padding: 0 4px; text-align: right }
.ferry-report .map thead th { padding: 4px 0; text-align: center; vertical-align: bottom }
.ferry-report .map thead span { writing-mode: vertical-rl; rotate: 180deg }
.ferry-report .dense { font-size: 9px; line-height: 1 }
.ferry-report .dense td { width: auto; min-width: 11px; height: 11px }
"""


class Table(NamedTuple):
    """The first `rows` of `total`."""

    title: str
    columns: list[str]
    rows: list[list[Any]]
    total: int

    def heading(self) -> str:
        is_cut = len(self.rows) < self.total
        return f"{self.title} ({len(self.rows):,} of {self.total:,})" if is_cut else self.title

    def is_numeric(self) -> list[bool]:
        """Whether each column holds only numbers and percentages, which align on the right."""
        columns = zip(*self.rows, strict=True)
        return [all(re.fullmatch(r"[-\d.%]*", _text(cell)) for cell in own) for own in columns]


def as_text(table: Table, width: int) -> str:
    """Return aligned lines. The widest columns are narrowed until they fit."""
    rows = [[_text(cell) for cell in row] for row in [table.columns, *table.rows]]
    widths = [min(max(map(len, cells)), width) for cells in zip(*rows, strict=True)]
    while sum(widths) + 2 * len(widths) > width and max(widths) > _NARROWEST_COLUMN:
        widths[widths.index(max(widths))] -= 1
    pads = [str.rjust if is_number else str.ljust for is_number in table.is_numeric()]
    lines = [table.heading()]
    for row in rows:
        cells = [pad(_cut(text, n), n) for text, n, pad in zip(row, widths, pads, strict=True)]
        lines.append(_cut("  ".join(cells).rstrip(), width))
    return "\n".join(lines)


def as_html(table: Table) -> str:
    kinds = [' class="number"' if is_number else "" for is_number in table.is_numeric()]
    cells = [[f"<th{k}>{_escaped(c)}</th>" for k, c in zip(kinds, table.columns, strict=True)]]
    for row in table.rows:
        pairs = zip(kinds, row, strict=True)
        cells.append([f"<td{kind}>{_photo(cell)}{_escaped(cell)}</td>" for kind, cell in pairs])
    rows = "\n".join(f"<tr>{''.join(row)}</tr>" for row in cells)
    return f"<h2>{table.heading()}</h2><table>{rows}</table>"


def heat_map(names: list[str], counts: Any, subtitle: str) -> str:
    """Return a confusion matrix, whose cells are shaded by their share of the true class."""
    labels = [_escaped(name, 40) for name in names]
    rows = [f"<thead><th></th>{''.join(f'<th><span>{n}</span></th>' for n in labels)}</thead>"]
    for true, row in zip(labels, counts.tolist(), strict=True):
        cells = []
        for other, count in zip(labels, row, strict=True):
            colour = "40 130 220" if other is true else "235 80 50"
            shade = f"rgb({colour} / {0.7 * (count / (sum(row) or 1)) ** 0.5:.2f})"
            about = f'style="background: {shade}" title="{true} taken for {other}"'
            cells.append(f"<td {about}>{count}</td>" if count else "<td></td>")
        rows.append(f"<tr><th>{true}</th>{''.join(cells)}</tr>")
    kind = "map dense" if len(names) > MAX_WITH_COUNTS else "map"
    title = f"Each true class, a row, and what it was taken for{subtitle and f' ({subtitle})'}"
    return f'<h2>{title}</h2><table class="{kind}">{"".join(rows)}</table>'


def article(headline: str, sections: list[str]) -> str:
    # These classes keep a notebook from reading dollar signs as mathematics.
    kind = "ferry-report tex2jax_ignore mathjax_ignore"
    return (
        f'<style>{_STYLE}</style><div class="{kind}"><h1>{headline}</h1>{"".join(sections)}</div>'
    )


def page(body: str) -> str:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        f'<!doctype html><meta charset="utf-8"><title>Classifier report</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<body style="margin: 24px">{body}</body>\n'
    )


def _photo(cell: Any) -> str:
    """Return a thumbnail, if the cell is an image's path or bytes."""
    is_path = isinstance(cell, str) and kind_of(cell) == "images"
    if is_path or isinstance(cell, bytes | dict):
        with suppress(OSError, ValueError, TypeError, ImportError):  # It is then only text.
            image = read.images([cell], size=_THUMBNAIL, transform=lambda image: image)[0]
            image.save(file := io.BytesIO(), "JPEG", quality=85)
            source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
            return f'<img src="{source}" alt=""><br>'
    return ""


def _text(cell: Any) -> str:
    if isinstance(cell, dict) and "bytes" in cell:
        return _text(cell.get("path") or cell["bytes"])
    if isinstance(cell, bytes):
        return f"({len(cell):,} bytes)"
    text = "" if cell is None else str(cell)[: _LONGEST_TEXT + 1]
    return printable(re.sub(r"\s", " ", text))


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def _escaped(cell: Any, width: int = _LONGEST_TEXT) -> str:
    return html.escape(_cut(_text(cell), width))
