"""Grids of axes, and titles that show any text."""

import math
import re
import textwrap
from typing import TYPE_CHECKING, Any

from torchferry._base.options import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

# Fonts have no glyph for a control character, and a lone surrogate cannot be saved.
_UNDRAWABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_figure(width: float, height: float) -> "Figure":
    pyplot = require("matplotlib.pyplot", "plot")
    figure: Figure = pyplot.figure(figsize=(width, height), layout="constrained")
    return figure


def grid(
    cells: int,
    cols: int,
    *,
    cell_size: tuple[float, float],
    figsize: tuple[float, float] | None,
    figure: "Figure | SubFigure | None",
) -> tuple["Figure | SubFigure", list["Axes"]]:
    """Add `cells` axes, row by row, to `figure` or to a new one."""
    cols = min(cols, cells)
    rows = math.ceil(cells / cols)
    if figure is None:
        size = (cols * cell_size[0], rows * cell_size[1]) if figsize is None else figsize
        figure = new_figure(*size)
    elif figsize is not None:
        raise ValueError("figsize is for a new figure. Pass either figsize or figure.")
    layout = figure.add_gridspec(rows, cols)
    return figure, [figure.add_subplot(layout[cell]) for cell in range(cells)]


def set_title(ax: "Axes", text: str, *, max_lines: int = 4) -> None:
    """Show text as it is, with no TeX, wrapped to the axes' width and truncated if it is long."""
    inches = ax.get_window_extent().width / ax.figure.dpi
    width = max(12, round(inches * 13))  # About 13 characters fill an inch at the medium size.
    lines = []
    for line in text.splitlines():
        lines += textwrap.wrap(_escaped(line), width)
    if len(lines) > max_lines:
        lines[max_lines - 1 :] = [lines[max_lines - 1] + "…"]
    ax.set_title("\n".join(lines), fontsize="medium", **PLAIN_TEXT)


def one_line(text: str, width: int) -> str:
    """Return drawable text of at most `width` characters, with its middle cut out."""
    text = _escaped(text)
    half = (width - 1) // 2
    return text if len(text) <= width else f"{text[: width - 1 - half]}…{text[-half:]}"


def _escaped(text: str) -> str:
    return _UNDRAWABLE.sub(lambda match: ascii(match[0])[1:-1], text)
