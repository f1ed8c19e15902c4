"""The command's arguments."""

import argparse
import ast
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

READER_FLAGS = {
    "table": "inputs types names sheet separator quoted decimal skip_rows encoding".split(),  # noqa: SIM905
    "images": ["size", "range", "workers"],
    "audio": ["sample_rate", "workers"],
    "documents": ["chunk", "overlap"],
}
_TASK_FLAGS = ("prompt", "system", "choices", "fields", "top_k", "long")
_WORDS = {"true": True, "false": False, "null": None}
_TYPES = {"str": str, "int": int, "float": float, "bool": bool}
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}
_EXAMPLES = """examples:
  torchferry predict google/flan-t5-base tickets.csv routed.csv \\
      --prompt 'Which team handles this? {subject}: {body}' --choices billing shipping
  torchferry predict model.py:net photos/ scores.parquet --size 224 224
  torchferry predict sentence-transformers/all-MiniLM-L6-v2 reviews.csv \\
      vectors.parquet --task embed --inputs text --keep id
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A new flag would break the scripts that shorten an old one.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torchferry: error: {message}. See '{self.prog} --help'.\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Return the arguments. `option` has all keywords for the task, whatever flag gave them."""
    parser = _Parser(prog="torchferry", description="Run any PyTorch model over any data.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for add_command in (_add_predict, _add_train, _add_report):
        add = add_command(commands).add_argument
        add("--traceback", action="store_true", help="show an error's traceback")
    args, unknown = parser.parse_known_args(argv)
    command = commands.choices[args.command]
    if unknown:
        command.error(f"unrecognized arguments: {' '.join(unknown)!r:.200}")
    if args.command != "predict":
        return args
    if args.keep == ["*"]:
        args.keep = "*"
    args.fields = args.fields and dict(args.fields)
    flags = {name: value for name in _TASK_FLAGS if (value := getattr(args, name)) is not None}
    args.option = dict(args.option or ()) | flags
    looks_like_code = ":" in args.model or args.model.endswith(".py")
    args.is_hugging_face = args.task is not None or os.path.isdir(args.model) or not looks_like_code
    if args.option and not args.is_hugging_face:
        command.error(f"the option {next(iter(args.option))} is for a Hugging Face model")
    return args


def _add_predict(commands: Any) -> Any:
    command = commands.add_parser(
        "predict",
        usage="%(prog)s MODEL INPUT OUTPUT [options]",
        help="run a model over a table, images or sound, and write a table",
        description="Run a model over INPUT, and write a row of OUTPUT for each row or file.\n"
        "Run it again at any time: only new, changed and failed rows are computed.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = command.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, file.py:name or module:name")
    add("input", metavar="INPUT", help="a file, folder or quoted glob of tables, images or sound")
    add("output", metavar="OUTPUT", help="a .parquet, .xlsx, .csv, .tsv or .jsonl file, or folder/")
    add("--limit", metavar="N", type=_positive, help="try the first N rows, and print them")
    about = "columns to copy to OUTPUT, or '*' (default: all but the inputs, or the files' path)"
    add("--keep", metavar="COLUMN", nargs="*", action="extend", help=about)
    about = "how many rows may fail: a count, or a fraction below 1 (default: 0)"
    add("--max-errors", metavar="N", type=_count_or_fraction, default=0, help=about)
    about = "first make the model faster; a tolerance such as 0.03 allows lower precision"
    add("--optimize", metavar="TOLERANCE", nargs="?", type=_tolerance, default=False, help=about)
    add("--device", help="auto, cpu, cuda:1 and so on")
    add("--processes", metavar="N", type=_processes, default=1, help="or auto: one for each GPU")
    add("--prefix", metavar="TEXT", help="for the names of the model's columns")
    add("--batch-size", metavar="N", type=_positive, help="rows in a batch (default: automatic)")
    add = command.add_mutually_exclusive_group().add_argument
    add("--overwrite", action="store_true", help="start afresh, and replace OUTPUT at the end")
    add("--force-resume", action="store_true", help="keep stored rows although the job has changed")

    add = command.add_argument_group("Hugging Face models").add_argument
    add("--task", help="embed, rerank or a pipeline's task (default: the model's own)")
    add("--prompt", metavar="TEXT", help="for a language model; {column} is a row's value")
    add("--system", metavar="TEXT", help="a language model's system message")
    add("--choices", metavar="TEXT", help="the answers, or zero-shot labels", **_SEVERAL)
    about = "what to extract: str, int, float, bool, or choices such as low,high"
    add("--fields", metavar="NAME=TYPE", type=_field, help=about, **_SEVERAL)
    add("--top-k", metavar="N", type=_positive, help="labels for each row (default: 1)")
    add("--long", choices=("windows", "cut"), help="how long input is read (default: windows)")
    add("--option", metavar="KEY=VALUE", type=_option, help="for the task's call", **_SEVERAL)
    _add_reader_flags(command)
    return command


def _add_train(commands: Any) -> Any:
    about = "train a classifier of texts or images, and write it as a Hugging Face folder"
    usage = "%(prog)s MODEL INPUT FOLDER [options]"
    command = commands.add_parser("train", usage=usage, help=about, description=about)
    command.set_defaults(is_hugging_face=True, task=None)
    add = command.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder")
    add("input", metavar="INPUT", help="a table, or a folder with a subfolder for each class")
    add("output", metavar="FOLDER", help="gets the model and report.html")
    add("--label", metavar="COLUMN", help="the class names (default: label)")
    about = "the share of each class to validate on (default: 0.1), or another INPUT"
    add("--valid", metavar="FRACTION|INPUT", type=_number_or_path, default=0.1, help=about)
    add("--epochs", metavar="N", type=_positive, help="default: 4, and down to 2 for many rows")
    add("--lr", metavar="RATE", type=float, help="at its peak (default: 1e-4, or 2e-5 for images)")
    add("--batch-size", metavar="N", type=_positive, help="default: 16, or 32 for many rows")
    add("--seed", metavar="N", type=int, default=0, help="of the split and the run (default: 0)")
    add("--processes", metavar="N", type=_processes, default=1, help="or auto: one for each GPU")
    add("--overwrite", action="store_true", help="replace the model or the work of another run")
    _add_reader_flags(command)
    return command


def _add_report(commands: Any) -> Any:
    about = "say how well a table's predicted classes match its true ones"
    command = commands.add_parser("report", help=about, description=about)
    command.set_defaults(is_hugging_face=False, processes=1, overwrite=False)
    add = command.add_argument
    add("table", metavar="TABLE", help="such as the OUTPUT of predict")
    add("--truth", metavar="COLUMN", required=True, help="the true classes")
    add("--predicted", metavar="COLUMN", help="default: predicted_TRUTH, predicted_label or label")
    add("--html", metavar="FILE", help="also write a page, with more mistakes and their photos")
    return command


def _add_reader_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--read", choices=READER_FLAGS, help="what to read in a folder of several kinds")
    add = command.add_argument_group("tables").add_argument
    add("--inputs", metavar="COLUMN", help="the columns that the model gets", **_SEVERAL)
    add("--types", metavar="COLUMN=TYPE", type=_typed, help="str, int, float or bool", **_SEVERAL)
    add("--names", metavar="COLUMN", help="of a file with no header; one reads lines", **_SEVERAL)
    add("--sheet", metavar="NAME", help="of a workbook (default: the one that is filled)")
    add("--quoted", action=argparse.BooleanOptionalAction, help="whether quotes enclose cells")
    add("--separator", metavar="CHAR", help="a CSV's separator (default: found)")
    add("--decimal", metavar="CHAR", choices=(".", ","), help="a CSV's decimal mark (default: .)")
    add("--skip-rows", metavar="N", type=int, help="lines above the header (default: found)")
    add("--encoding", metavar="NAME", help="of text files (default: utf-8)")

    add = command.add_argument_group("images and sound").add_argument
    add("--size", metavar="N", type=int, nargs="+", help="the short side, or HEIGHT WIDTH to crop")
    add("--range", metavar=("BLACK", "WHITE"), type=float, nargs=2, help="in deep images")
    add("--sample-rate", metavar="HZ", type=int, help="default: the model's own, or 16000")
    add("--workers", metavar="N", type=int, help="threads that decode (default: one a core)")

    add = command.add_argument_group("documents").add_argument
    add("--chunk", metavar="N", type=int, help="the most characters in a row (default: a page)")
    add("--overlap", metavar="N", type=int, help="characters that a chunk repeats (default: 0)")


def _typed(text: str) -> tuple[str, type]:
    column, _, kind = text.rpartition("=")
    if not column or kind not in _TYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not COLUMN=str, int, float or bool")
    return column, _TYPES[kind]


def _number_or_path(text: str) -> float | str:
    with suppress(ValueError):
        return text if os.path.exists(text) else float(text)
    return text


def _field(text: str) -> tuple[str, Any]:
    name, _, kind = text.partition("=")
    if not name or not (kind in _TYPES or "," in kind):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=str, int, float, bool or A,B")
    return name, _TYPES.get(kind) or [choice.strip() for choice in kind.split(",")]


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


def _processes(text: str) -> int | str:
    return text if text == "auto" else _positive(text)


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
