"""The flags that say how INPUT is read."""

import argparse
from typing import Any

FLAGS = {  # By reader.
    "table": "inputs types names sheet separator quoted decimal skip_rows encoding".split(),  # noqa: SIM905
    "images": ["size", "range", "workers"],
    "audio": ["sample_rate", "workers"],
    "documents": ["chunk", "overlap"],
}
_TYPES = {"str": str, "int": int, "float": float, "bool": bool}


def add_reader_flags(command: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    command.add_argument("--read", choices=FLAGS, help="what to read in a folder of several kinds")
    add = command.add_argument_group("tables").add_argument
    add("--inputs", metavar="COLUMN", help="the columns that the model gets", **several)
    add("--types", metavar="COLUMN=TYPE", type=_typed, help="str, int, float or bool", **several)
    add("--names", metavar="COLUMN", help="of a file with no header; one reads lines", **several)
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
