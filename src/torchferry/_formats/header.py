"""Finding the header among the first rows of a CSV or a sheet."""

import re
import statistics
from typing import NamedTuple

from torchferry._base.messages import option
from torchferry._formats import suffix_of
from torchferry._formats.table_file import TableFile

HEAD_ROWS = 200
_is_number = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*").fullmatch


class Header(NamedTuple):
    names: list[str]
    above: int  # How many of the rows are no data.
    doubt: str = ""


def find_header(file: TableFile, rows: dict[int, list[str]]) -> Header:
    """Take the first row that is as wide as the table and no comment, unless it has numbers.

    `rows` has the first rows that are not blank, by the number of lines above them.
    """
    if file.options.names or not rows:
        return Header(list(file.options.names or ()), 0)
    lines = list(rows)
    cells = list(rows.values())
    is_given = file.options.skip_rows is not None
    body = cells[len(cells) // 2 :]
    width = max(*statistics.multimode(map(width_of, body)), min(len(body[-1]), 2))
    at = next(
        (n for n, row in enumerate(cells) if width_of(row) >= width and row[0][:2] != "# "), 0
    )
    if is_given or any(_is_number(cell) or cell.startswith(" ") for cell in cells[at]):
        at = 0
    header = cells[at][: max(map(width_of, cells[at:]))]
    names = [name.strip() or f"Unnamed: {n}" for n, name in enumerate(header)]
    # pandas numbers the columns of an array.
    is_data = all(map(_is_number, names)) and names != [str(n) for n in range(len(names))]
    is_prose = suffix_of(str(file)) == ".txt" and (len(names) == 1 or header[1].startswith(" "))
    # Only a blank line, or numbers below the names, show that the lines above them are a title.
    has_numbers = any(all(map(_is_number, c)) for c in zip(*cells[at + 1 :], strict=False))
    is_below_row = at and lines[at] == lines[at - 1] + 1 and not has_numbers
    is_below_hint = at == 1 and cells[0][0].startswith("sep=")  # For Excel.
    if is_given or not (is_data or is_prose or (is_below_row and not is_below_hint)):
        return Header(names, at + 1)
    fix = f"Pass {option('skip_rows', lines[at])} if it has, or else {option('names')}."
    return Header(names, at + 1, f"{file} may have no header in line {lines[at] + 1}. {fix}")


def width_of(row: list[str]) -> int:
    """Count the cells, less the empty ones at the end."""
    return next((n for n in range(len(row), 0, -1) if row[n - 1].strip()), 0)
