"""The command's arguments."""

import argparse
import ast
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from torchferry._cli.reader_flags import add_reader_flags

_WORDS = {"true": True, "false": False, "null": None}
_EXAMPLES = """examples:
  torchferry predict model.py:net photos/ scores.parquet --size 224 224
  torchferry predict sentence-transformers/all-MiniLM-L6-v2 reviews.csv \\
      vectors.parquet --task embed --inputs text --keep id
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torchferry: error: {message}. See '{self.prog} --help'.\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="torchferry", description="Run any PyTorch model over any data.")
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "predict",
        usage="%(prog)s MODEL INPUT OUTPUT [options]",
        help="run a model over a table, images or sound, and write a table",
        description="Run a model over INPUT, and write a row of OUTPUT for each row or file.\n"
        "Run it again at any time: only new, changed and failed rows are computed.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # A new flag would break the scripts that shorten an old one.
    )
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}

    add = command.add_argument
    add(
        "model",
        metavar="MODEL",
        help="file.py:name or module:name; with --task, a Hugging Face name or folder",
    )
    add("input", metavar="INPUT", help="a file, folder or quoted glob of tables, images or sound")
    add("output", metavar="OUTPUT", help="a .parquet, .jsonl, .csv or .tsv file")
    add("--task", help="embed, or a pipeline's task such as text-classification")
    add("--option", metavar="KEY=VALUE", type=_option, help="for the task's call", **several)
    add(
        "--keep",
        metavar="COLUMN",
        nargs="*",
        action="extend",
        help="columns to copy to OUTPUT, or '*' (default: all but the inputs, or the files' path)",
    )
    add(
        "--max-errors",
        metavar="N",
        type=_count_or_fraction,
        default=0,
        help="how many rows may fail: a count, or a fraction below 1 (default: 0)",
    )
    add(
        "--optimize",
        metavar="TOLERANCE",
        nargs="?",
        type=_tolerance,
        default=False,
        help="first make the model faster; a tolerance such as 0.03 allows lower precision",
    )
    add("--device", help="auto, cpu, cuda:1 and so on")
    add("--prefix", metavar="TEXT", help="for the names of the model's columns")
    add("--batch-size", metavar="N", type=_positive, help="rows in a batch (default: automatic)")
    add("--traceback", action="store_true", help="show an error's traceback")
    add = command.add_mutually_exclusive_group().add_argument
    add("--overwrite", action="store_true", help="start afresh, and replace OUTPUT at the end")
    add("--force-resume", action="store_true", help="keep stored rows although the job has changed")

    add_reader_flags(command)

    args, unknown = parser.parse_known_args(argv)
    if unknown:
        command.error(f"unrecognized arguments: {' '.join(unknown)!r:.200}")
    if args.option and args.task is None:
        command.error("--option goes to a task's call, so it needs --task")
    if args.keep == ["*"]:
        args.keep = "*"
    args.option = dict(args.option or ())
    return args


def _option(text: str) -> tuple[str, Any]:
    """A keyword and its value: a Python literal, `true`, `false`, `null`, or else text.

    >>> [_option(text) for text in ("top_k=2", "truncation=true", "prompt=query: ")]
    [('top_k', 2), ('truncation', True), ('prompt', 'query: ')]
    """
    key, has_value, value = text.partition("=")
    if not (has_value and key.isidentifier()):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, TypeError, SyntaxError):
        return key, _WORDS.get(value, value)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _count_or_fraction(text: str) -> float:
    if text.isdecimal():
        return int(text)
    with suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a count, or a fraction below 1")


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < float("inf"):
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a fraction such as 0.03")
