"""The flags that say how INPUT is read."""

import argparse
from typing import Any

_TYPES = {"str": str, "int": int, "float": float, "bool": bool}


def add_reader_flags(command: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add = command.add_argument_group("tables").add_argument
    add("--inputs", metavar="COLUMN", help="the columns that the model gets", **several)
    add("--types", metavar="COLUMN=TYPE", type=_typed, help="str, int, float or bool", **several)
    add("--separator", metavar="CHAR", help="a CSV's separator (default: found)")
    add("--decimal", metavar="CHAR", choices=(".", ","), help="a CSV's decimal mark (default: .)")
    add("--skip-rows", metavar="N", type=int, help="lines above the header (default: found)")
    add("--encoding", metavar="NAME", help="of text files (default: utf-8)")

    add = command.add_argument_group("images and sound").add_argument
    add("--size", metavar="N", type=int, nargs="+", help="the short side, or HEIGHT WIDTH to crop")
    add("--sample-rate", metavar="HZ", type=int, help="default: the model's own, or 16000")
    add("--workers", metavar="N", type=int, help="threads that decode (default: one a core)")


def _typed(text: str) -> tuple[str, type]:
    column, _, kind = text.rpartition("=")
    if not column or kind not in _TYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not COLUMN=str, int, float or bool")
    return column, _TYPES[kind]
