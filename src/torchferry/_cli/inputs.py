"""INPUT as a table, images, sound or documents, and the columns that the model gets."""

import re
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from torchferry import read
from torchferry._base.messages import option, printable
from torchferry._cli.reader_flags import FLAGS
from torchferry._formats import suffix_of
from torchferry._formats.search import Found
from torchferry._store.workspace import Workspace
from torchferry.read._files import Audio

_TEXT = "^text|token|ner|rerank|fill-mask|sentiment|zero-shot-class"  # In the names of tasks.
_TASKS = {"table": _TEXT, "images": "image|object", "audio": "audio|speech", "documents": _TEXT}


def open_input(args: Namespace) -> tuple[Any, Any, str]:
    """Return the data, the `inputs` of `predict_table`, and a sentence on the other files."""
    found = Found(args.input)
    space = Workspace(args.output)
    if space.sidecar.exists() and not found.is_file:  # Only then is it known to be no input.
        found.paths = [path for path in found.paths if not _is_in(path, space.out)]
    values = {name: getattr(args, name) for names in FLAGS.values() for name in names}
    given = {name: value for name, value in values.items() if value is not None}
    kind = args.read or _kind_of(found, given, args.task or "")
    if unused := [option(name) for name in given if name not in FLAGS[kind]]:
        raise ValueError(f"{args.input!r} is read as {kind}, so {unused[0]} does not apply.")
    paths = found.require(kind)
    if any(_is_in(path, space.out) for path in paths):
        raise ValueError(f"OUTPUT, {args.output!r}, would be read as INPUT too. Give another path.")
    others = Counter(suffix_of(path) or "other" for path in {*found.paths} - {*paths})
    counts = ", ".join(f"{count:,} {printable(suffix)}" for suffix, count in sorted(others.items()))
    given.pop("inputs", None)
    if args.types:
        given["types"] = dict(args.types)
    if args.size and len(args.size) == 1:
        given["size"] = args.size[0]
    data = getattr(read, kind)(found, **given)
    inputs = _inputs_of(data, args) if kind == "table" else None
    return data, inputs, counts and f" Other files, not read: {counts}."


def at_sample_rate(data: Any, rate: int | None, args: Namespace) -> Any:
    """Sound at the model's own rate, unless --sample-rate is given."""
    if isinstance(data, Audio) and rate and args.sample_rate is None:
        return read.audio(data.paths, sample_rate=rate, workers=args.workers)
    return data


def _is_in(path: str, out: Path) -> bool:
    return Path(path).resolve().is_relative_to(out)


def _kind_of(found: Found, given: dict[str, Any], task: str) -> str:
    """A reader's flag decides, and then the task. Documents count only on their own."""
    if flagged := [kind for kind in FLAGS if given.keys() & {*FLAGS[kind]} - {"workers"}]:
        return flagged[0]
    present = [kind for kind in FLAGS if found.of_kind(kind)]
    if suited := [kind for kind in present if re.search(_TASKS[kind], task)]:
        return suited[0]
    if {"images", "audio"} & {*present} and {*map(suffix_of, found.of_kind("table"))} == {".json"}:
        present.remove("table")  # They are annotations or settings.
    if len(kinds := [kind for kind in present if kind != "documents"]) > 1:
        raise ValueError(f"{found.place!r} holds {' and '.join(kinds)}. Pick one with --read.")
    return present[0] if present else "table"


def _inputs_of(table: Any, args: Namespace) -> Any:
    """One name is that column. Several are a matrix, or a tuple if any holds text."""
    table._check([*(args.inputs or ()), *(args.keep if isinstance(args.keep, list) else ())])
    names = args.inputs
    if names is None:
        if args.task is None:
            return None
        if len(names := table._default_inputs()) != 1:
            raise ValueError(f"Name the model's column with --inputs. There are {names!r:.2000}.")
    if len(names) == 1:
        return names[0]
    return tuple(names) if "string" in str([*table._input_types(names).values()]) else names
