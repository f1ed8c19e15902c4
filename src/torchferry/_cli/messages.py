"""What the command prints: one line for each message."""

import os
import re
import shlex
import sys
import traceback
from typing import Any

from torchferry._base.messages import printable
from torchferry._progress import announce

# Options that are no flag of their own name.
_SPELLINGS = {
    "out": "OUTPUT",
    "columns": "--inputs and --keep",
    "prepare": "a Predictor's prepare=",
    "call": "a Predictor's call=",
    "labels": "--choices",
    "max_new_tokens": "--option max_new_tokens=N",
}
_LONGEST_CELL, _LONGEST_VECTOR, _WIDEST_COLUMN = 400, 5, 60


def as_flag(name: str, value: object) -> str:
    """How the command spells an option that one of the library's messages advises.

    >>> as_flag("skip_rows", 2), as_flag("types", {"zip code": str}), as_flag("resume", False)
    ('--skip-rows 2', "--types 'zip code'=str", '--overwrite')
    """
    if name == "resume":
        return "--force-resume" if value == "force" else "--overwrite"
    flag = _SPELLINGS.get(name, f"--{name.replace('_', '-')}")
    if value is False:
        return flag.replace("--", "--no-")
    if value is ... or value is True:
        return flag
    if isinstance(value, dict):
        words = [f"{shlex.quote(key)}={kind.__name__}" for key, kind in value.items()]
    else:
        words = [
            shlex.quote(str(word))
            for word in (value if isinstance(value, tuple | list) else [value])
        ]
    return " ".join([flag, *words])


def say(text: str) -> None:
    """Print a line, on rank 0 alone."""
    announce(text, show=True)


def show_rows(table: Any) -> None:
    """Print an Arrow table on standard output, a row a line."""
    columns = []
    for name, values in table.to_pydict().items():
        cells = [printable(text)[:_LONGEST_CELL] for text in (name, *map(_cell, values))]
        columns.append([cell.ljust(min(max(map(len, cells)), _WIDEST_COLUMN)) for cell in cells])
    print(*("  ".join(row).rstrip() for row in zip(*columns, strict=True)), sep="\n")


def _cell(value: object) -> str:
    """Shorten numbers and vectors, and leave a null empty.

    >>> _cell([1 / 3] * 384), _cell([0.5, 0.25]), _cell(["a", "b"]), _cell(None)
    ('[0.333333, 0.333333, 0.333333, ... 384 values]', '[0.5, 0.25]', "['a', 'b']", '')
    """
    if isinstance(value, list) and all(type(item) is float for item in value):
        if len(value) > _LONGEST_VECTOR:
            value = [*value[:3], f"... {len(value):,} values"]
        return f"[{', '.join(map(_cell, value))}]"
    if value is None:
        return ""
    return f"{value:.6g}" if type(value) is float else str(value)


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"torchferry: warning: {_one_line(str(message))}")


def show_error(error: Exception) -> None:
    """Any rank prints its error: it may be the only one to have it, or the first to exit."""
    rank = os.environ.get("RANK", "0")
    where = "" if rank == "0" else f" on rank {rank}"
    print(f"torchferry: error{where}: {described(error)}", file=sys.stderr)


def described(error: Exception) -> str:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    notes = [f"{note.rstrip('.')}." for note in getattr(error, "__notes__", ())]
    if frame.f_globals.get("__name__", "").startswith("torchferry."):
        parts = [str(error.args[0] if type(error) is KeyError else error), *notes]
    else:
        text = f"{type(error).__name__}: {error}".rstrip(": .\n")
        parts = [f"{text}.", *notes, "--traceback shows where."]
    return printable(_one_line(" ".join(parts)))


def _one_line(text: str) -> str:
    return re.sub(r"\s*\n\s*", " ", text.strip())
