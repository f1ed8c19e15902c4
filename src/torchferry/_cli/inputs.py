"""INPUT as a table, images, sound or documents, and the columns that the model gets."""

import re
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from torchferry import read
from torchferry._base.messages import option, printable
from torchferry._cli.arguments import READER_FLAGS
from torchferry._formats import suffix_of
from torchferry._formats.search import Found
from torchferry._store.workspace import Workspace
from torchferry.read._files import Audio, Files
from torchferry.tasks._language import columns_in

_TEXT = "^text|token|ner|rerank|fill-mask|sentiment|zero-shot-class"  # In the names of tasks.
_TASKS = {"table": _TEXT, "images": "image|object", "audio": "audio|speech", "documents": _TEXT}


def open_input(place: str, args: Namespace) -> tuple[Any, str]:
    """Return the data in a file, a folder or a glob, and a sentence on the other files there."""
    found = Found(place)
    space = Workspace(args.output)
    if space.sidecar.exists() and not found.is_file:  # Only then is it known to be no input.
        found.paths = [path for path in found.paths if not _is_in(path, space.out)]
    values = {name: getattr(args, name) for names in READER_FLAGS.values() for name in names}
    given = {name: value for name, value in values.items() if value is not None}
    kind = args.read or _kind_of(found, given, args.task or "")
    if unused := [option(name) for name in given if name not in READER_FLAGS[kind]]:
        raise ValueError(f"{place!r} is read as {kind}, so {unused[0]} does not apply.")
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
    return getattr(read, kind)(found, **given), counts and f" Other files, not read: {counts}."


def _is_in(path: str, out: Path) -> bool:
    return Path(path).resolve().is_relative_to(out)


def _kind_of(found: Found, given: dict[str, Any], task: str) -> str:
    """A reader's flag decides, and then the task. Documents count only on their own."""
    for kind, flags in READER_FLAGS.items():
        if given.keys() & {*flags} - {"workers"}:
            return kind
    present = [kind for kind in READER_FLAGS if found.of_kind(kind)]
    if suited := [kind for kind in present if re.search(_TASKS[kind], task)]:
        return suited[0]
    if {"images", "audio"} & {*present} and {*map(suffix_of, found.of_kind("table"))} == {".json"}:
        present.remove("table")  # They are annotations or settings.
    if len(kinds := [kind for kind in present if kind != "documents"]) > 1:
        raise ValueError(f"{found.place!r} holds {' and '.join(kinds)}. Pick one with --read.")
    return present[0] if present else "table"


def inputs_of(data: Any, args: Namespace) -> Any:
    """Return the `inputs` of `predict_table`.

    A prompt takes its columns by name. Otherwise one name is that column, and several are a matrix,
    or a tuple if any holds text.
    """
    prompt = args.option.get("prompt") if args.task == "text-generation" else None
    names = args.inputs or (None if prompt is None else columns_in(prompt))
    if isinstance(data, Files):
        if names:
            raise ValueError(f"--prompt names columns, but {args.input!r} holds no table.")
        return None
    data._check([*(names or ()), *(args.keep if isinstance(args.keep, list) else ())])
    if prompt is not None:
        return {name: name for name in names or ()}
    if names is None:
        if args.task is None or isinstance(names := data._default_inputs(), str):  # A document's.
            return None
        if len(names) != 1:
            raise ValueError(f"Name the model's column with --inputs. There are {names!r:.2000}.")
    if len(names) == 1:
        return names[0]
    return tuple(names) if "string" in str([*data._input_types(names).values()]) else names


def at_sample_rate(data: Any, rate: int | None, args: Namespace) -> Any:
    """Return sound at the model's own rate, unless --sample-rate is given."""
    if isinstance(data, Audio) and rate and args.sample_rate is None:
        return read.audio(data.paths, sample_rate=rate, workers=args.workers)
    return data
