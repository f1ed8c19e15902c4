"""What the command prints: one line each, with flags where the library names its options."""

import os
import re
import shlex
import sys
import traceback

from torchferry._base.messages import printable
from torchferry._progress import announce

_OPTIONS = "max_errors|keep|separator|decimal|skip_rows|encoding|size|sample_rate|device|batch_size"
_OPTIONS += "|workers|inputs"
_PHRASES = {
    "pass resume=False": "pass --overwrite",
    "without resume=True": "with --overwrite",
    "and max_errors=": "and --max-errors is ",
    "columns=[...]": "--inputs and --keep",
    "change out.": "change OUTPUT.",
    "out is one file": "OUTPUT is one file",
    "size=(height, width) or a transform that crops them": "--size HEIGHT WIDTH",
    " For other names, pass a list of the paths.": "",
    " to read.audio": "",
    "prepare=": "a Predictor's prepare=",
    "call=": "a Predictor's call=",
}


def say(text: str) -> None:
    """Print a line, on rank 0 alone."""
    announce(text, show=True)


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"torchferry: warning: {_one_line(str(message))}")


def show_error(error: Exception) -> None:
    """Any rank prints its error: it may be the only one to have it, or the first to exit."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    notes = [f"{in_flags(note).rstrip('.')}." for note in getattr(error, "__notes__", ())]
    if notes and notes[-1].startswith("This came from loading row"):
        notes.append("Pass --max-errors N to go on past such rows.")
    if frame.f_globals.get("__name__", "").startswith("torchferry."):
        parts = [in_flags(str(error.args[0] if type(error) is KeyError else error)), *notes]
    else:
        text = f"{type(error).__name__}: {error}".rstrip(": .\n")
        parts = [f"{text}.", *notes, "--traceback shows where."]
    rank = os.environ.get("RANK", "0")
    where = "" if rank == "0" else f" on rank {rank}"
    print(f"torchferry: error{where}: {printable(_one_line(' '.join(parts)))}", file=sys.stderr)


def in_flags(text: str) -> str:
    """A message of the library's, in the command's terms.

    >>> in_flags("Pass skip_rows=2 and separator=';', or types={'zip code': str}.")
    "Pass --skip-rows 2 and --separator ';', or --types 'zip code'=str."
    """
    for phrase, replacement in _PHRASES.items():
        text = text.replace(phrase, replacement)
    text = re.sub(r"types=\{(['\"])(.*?)\1: (\w+)\}", _types_flag, text)
    # Only after a space, so that a path such as photos/size=3/ stays as it is.
    return re.sub(rf"(?<!\S)({_OPTIONS})(?:=(?=([\w'\"])?)|(?= must ))", _flag, text)


def _types_flag(match: re.Match[str]) -> str:
    return f"--types {shlex.quote(match[2])}={match[3]}"


def _flag(match: re.Match[str]) -> str:
    return f"--{match[1].replace('_', '-')}{' ' if match[2] else ''}"


def _one_line(text: str) -> str:
    return re.sub(r"\s*\n\s*", " ", text.strip())
