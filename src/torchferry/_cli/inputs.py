"""INPUT as a table, images or sound, and the columns that the model gets."""

import glob
import os
from argparse import Namespace
from typing import Any

import pyarrow as pa

from torchferry import read
from torchferry.read._audio import Audio
from torchferry.read._files import walk
from torchferry.read._images import Images

_FLAGS = {
    "a table": ("inputs", "types", "separator", "decimal", "skip_rows", "encoding"),
    "images": ("size", "workers"),
    "sound": ("sample_rate", "workers"),
}
_EXTENSIONS = {"images": Images._extensions, "sound": Audio._extensions}
_TEXT = (pa.string(), pa.large_string(), pa.string_view())


def open_input(args: Namespace) -> tuple[Any, Any]:
    """The data, and the `inputs` of `predict_table`."""
    given = {
        name: value
        for names in _FLAGS.values()
        for name in names
        if (value := getattr(args, name)) is not None
    }
    if args.types:
        given["types"] = dict(args.types)
    if args.size and len(args.size) == 1:
        given["size"] = args.size[0]
    kind = _kind_of(args.input, given)
    for name in given:
        if name not in _FLAGS[kind]:
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(f"{args.input!r} is read as {kind}, so {flag} does not apply.")
    if kind != "a table":
        return (read.images if kind == "images" else read.audio)(args.input, **given), None
    given.pop("inputs", None)
    table = read.table(args.input, **given)
    table._check([*(args.inputs or ()), *(args.keep if isinstance(args.keep, list) else ())])
    return table, _inputs_of(table, args)


def at_sample_rate(data: Any, rate: int | None, args: Namespace) -> Any:
    """Sound at the model's own rate, unless --sample-rate is given."""
    if isinstance(data, Audio) and rate and args.sample_rate is None:
        return read.audio(data.paths, sample_rate=rate, workers=args.workers)
    return data


def _kind_of(path: str, given: dict[str, Any]) -> str:
    """A flag for one kind of input decides. Otherwise images or sound win over tables."""
    for kind, flags in _FLAGS.items():
        if given.keys() & set(flags) - {"workers"}:
            return kind
    if os.path.isdir(path):
        files = walk(path)
    else:
        files = iter([path]) if os.path.exists(path) else glob.iglob(path, recursive=True)
    found = {os.path.splitext(file)[1].lower() for file in files}
    kinds = [kind for kind, extensions in _EXTENSIONS.items() if found.intersection(extensions)]
    if len(kinds) > 1:
        raise ValueError(
            f"{path!r} holds both images and sound. Pick the images with --size, the sound with "
            "--sample-rate, or either with a quoted glob such as 'folder/**/*.jpg'."
        )
    if not found and os.path.isdir(path):
        raise FileNotFoundError(f"The folder {path!r} has no files.")
    return kinds[0] if kinds else "a table"


def _inputs_of(table: Any, args: Namespace) -> Any:
    """One name is that column. Several are a matrix, or a tuple if any holds text."""
    names = args.inputs
    if names is None:
        if args.task is None:
            return None
        if len(names := table.columns) != 1:
            raise ValueError(f"Name the model's column with --inputs. There are {names!r:.2000}.")
    if len(names) == 1:
        return names[0]
    kinds = [column.type for column in table._typed(names)]
    kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    return tuple(names) if any(kind in _TEXT for kind in kinds) else names
