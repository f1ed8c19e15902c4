"""Labelled rows: read from any table or from subfolders, checked, and split by class."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

from torchferry import read
from torchferry._base.files import file_digest
from torchferry._base.messages import add_note, counted, option
from torchferry._base.options import require
from torchferry._convert.values import is_missing
from torchferry._formats import plain
from torchferry.read._files import Files


class Example(NamedTuple):
    row: int
    input: Any  # A tuple of one or two texts, or an image's path or bytes.
    key: str  # Equal for equal inputs.
    label: str


def as_table(data: Any) -> Any:
    """Return a file, a frame, a dict of columns or a Hugging Face Dataset as an Arrow table."""
    pa = require("pyarrow", "tables")
    if isinstance(data, str | os.PathLike):
        data = read.table(data)
    if not hasattr(data, "with_format"):
        table = data.to_arrow() if hasattr(data, "to_arrow") else pa.table(data)
        return table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    table = data.with_format("arrow")[:]
    for number, name in enumerate(table.column_names):
        if hasattr(feature := data.features[name], "int2str"):  # It stores -1 for no label.
            names = [*map(dict(enumerate(feature.names)).get, table[name].to_pylist())]
            table = table.set_column(number, name, [names])
    return table


def column(table: Any, name: str, keyword: str) -> list[Any]:
    if name not in table.column_names:
        names = table.column_names
        raise ValueError(f"There is no column {name!r}. Give {option(keyword)} one of {names}.")
    return list(table[name].to_pylist())


def class_name(value: Any) -> str | None:
    """Return a cell as the name of a class, or `None` if it is empty."""
    if isinstance(value, list | dict | bytes):
        raise TypeError(f"A row has one class, which is a name or a number, not {value!r:.200}.")
    if is_missing(value) or not (name := str(value)).strip():
        return None
    # One file's 1.0 and true are another's "1" and "TRUE", since only some formats have types.
    if name.lower() in ("true", "false"):
        return name.capitalize()
    return name.removesuffix(".0") if is_number(name) else name


def check_spelling(names: Iterable[str]) -> None:
    """Refuse names that differ only in case or spaces."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(plain(name), name)) != name:
            raise ValueError(
                f"The classes {other!r} and {name!r} differ only in case or spaces. "
                "Spell them alike, or give them different names."
            )


def read_examples(
    data: Any, inputs: list[str], label: str | None, takes_images: bool
) -> tuple[Any, list[Example]]:
    """Return the table, and those of its rows that have an input and a label."""
    if takes_images and not (inputs or label) and isinstance(data, str | os.PathLike):
        data = data if os.path.isfile(data) else read.images(data)
    if isinstance(data, Files):
        data = {"path": data.paths, "label": [data._class_of(str(path)) for path in data.paths]}
    table = as_table(data)
    if label is None and table.column_names == ["path", "page", "start", "text"]:  # Documents.
        folders = [os.path.basename(os.path.dirname(path)) for path in table["path"].to_pylist()]
        table, inputs = table.append_column("label", [folders]), ["text"]
    label = label or "label"
    cells = column(table, label, "label")
    for value in cells:
        if isinstance(value, float) and not (value.is_integer() or is_missing(value)):
            raise ValueError(
                f"The column {label!r} holds measurements, such as {value}, and not classes. "
                f"If they are names, read them with {option('types', {label: str})}."
            )
    inputs = inputs or [name for name in table.column_names if name != label]
    if label in inputs or not 0 < len(inputs) <= (1 if takes_images else 2):
        wanted = "one column of images" if takes_images else "one or two columns of text"
        raise ValueError(f"Name {wanted}, other than the label, with {option('inputs')}: {inputs}.")
    rows = zip(*(column(table, name, "inputs") for name in inputs), strict=True)
    examples = []
    for row, (values, name) in enumerate(zip(rows, map(class_name, cells), strict=True)):
        if (
            name is None
            or any(map(is_missing, values))
            or not any(map(str.strip, map(str, values)))
        ):
            continue
        try:
            examples.append(Example(row, *(_image if takes_images else _texts)(*values), name))
        except (TypeError, OSError) as error:
            add_note(error, f"This is row {row} of {' and '.join(inputs)}.")
            raise
    return table, examples


def _texts(*texts: Any) -> tuple[Any, str]:
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"The model takes text, not {texts!r:.200}. Give {option('types')} str.")
    return texts, xxhash.xxh3_128_hexdigest(ascii(texts).encode())


def _image(cell: Any) -> tuple[Any, str]:
    file = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
    if not isinstance(file, str | bytes):
        raise TypeError(f"The model takes an image's path or bytes, not {cell!r:.200}.")
    return file, file_digest(file) if isinstance(file, str) else xxhash.xxh3_128_hexdigest(file)


def split(examples: list[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Hold out a share of each class's distinct inputs: at least one, and never all."""
    keys: dict[str, list[str]] = {}
    for key, label in {example.key: example.label for example in examples}.items():
        keys.setdefault(label, []).append(key)
    held_out = set()
    for own in keys.values():
        own.sort(key=lambda key: xxhash.xxh64_intdigest(key.encode(), seed))
        held_out.update(own[: min(max(round(share * len(own)), 1), len(own) - 1)])
    valid = [example for example in examples if example.key in held_out]
    return [example for example in examples if example.key not in held_out], valid


def check_classes(train: list[Example], valid: list[Example]) -> list[str]:
    """Return the names of the classes, if there are several and both sides have each."""
    sides = {"Training": {row.label for row in train}, "Validation": {row.label for row in valid}}
    classes = in_order(sides["Training"] | sides["Validation"])
    check_spelling(classes)
    if len(classes) < 2:
        raise ValueError(f"A classifier needs two classes or more, but the labels are {classes}.")
    for side, present in sides.items():
        if lacking := [name for name in classes if name not in present]:
            doubt = " Are these numbers measurements?" if all(map(is_number, classes)) else ""
            raise ValueError(
                f"{side} would have no row of {counted(len(lacking), 'label')} out of "
                f"{len(classes):,}: {', '.join(map(repr, lacking[:20]))}.{doubt} A class needs "
                "one input to train on and another to validate on. Add rows, or drop the class."
            )
    return classes


def is_number(name: str) -> bool:
    return name.removeprefix("-").replace(".", "", 1).isdecimal()


def in_order(names: Iterable[str]) -> list[str]:
    """Sort numbers by value, and then names."""
    return sorted(names, key=lambda name: (float(name) if is_number(name) else float("inf"), name))
