"""`Files`: rows that are one file each, found in a folder, by a glob or in a column."""

import functools
import io
import os
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch

from torchferry._base.files import FileContent
from torchferry._base.options import check_callable
from torchferry._batch.rows import Rows
from torchferry._convert import frames
from torchferry._convert.values import is_missing
from torchferry._formats.search import Found, search

Paths = str | os.PathLike[str] | Found | Iterable[Any]
Item = str | bytes | None  # A file's path, or its content.
Labels = bool | Iterable[str]

_MOST_WORKERS = 16  # More would mostly wait for the GIL.


class Files(Rows):
    """A subclass names its kind and reads one file. With labels, a row is a pair."""

    paths: list[str | None]
    classes: list[str]
    _kind: str
    _length_of: Any = None

    def __init__(
        self, paths: Paths, labels: Labels, workers: int | None, transform: Any = None, **how: Any
    ) -> None:
        check_callable(transform=transform)
        self._how = how
        items, self.paths, self._root = listed(paths, self._kind)
        if labels is not False:
            if any(isinstance(item, bytes) for item in items):
                raise ValueError("labels= needs paths. Pass the pair (files, labels) as data.")
            self.classes = self._find_classes(labels)
            self._classes = {name: number for number, name in enumerate(self.classes)}
            transform = None if transform is None else functools.partial(_on_first, transform)
        workers = _cores() if workers is None else workers
        super().__init__(items, load=transform, length=self._length_of, workers=workers)

    def _read(self, file: IO[bytes], name: str) -> Any:
        """Decode one file. `name` is what an error calls it."""
        raise NotImplementedError

    def _options(self) -> dict[str, object]:
        return self._how | {"transform": self._load}

    def _decode(self, item: Item) -> Any:
        if item is None:
            raise ValueError("This row has no path to its file, and no bytes.")
        with _opened(item) as file:
            value = self._read(file, repr(item) if isinstance(item, str) else "The row's content")
        return value if self._classes is None else (value, self._label(item))

    def _content(self, item: Item) -> Any:
        return FileContent(item) if isinstance(item, str) else item, self._label(item)

    def _label(self, item: Item) -> int | None:
        if self._classes is None or not isinstance(item, str):
            return None
        return self._classes[self._class_of(item)]

    def _class_of(self, path: str) -> str:
        if self._root is None:
            return os.path.basename(os.path.dirname(os.path.abspath(path)))
        name, is_folder, _ = path.removeprefix(self._root).partition(os.sep)
        if not is_folder:
            raise ValueError(f"{path!r} has no class. Move it into the subfolder of its class.")
        return name

    def _find_classes(self, labels: Labels) -> list[str]:
        found = {self._class_of(path): path for path in self.paths if path is not None}
        if labels is True:
            return sorted(found)
        is_ordered = isinstance(labels, Iterable) and not isinstance(labels, str | Set | Mapping)
        classes = list(labels) if is_ordered else []  # type: ignore[arg-type]
        if not is_ordered or len({n for n in classes if isinstance(n, str)}) < len(classes):
            raise TypeError(
                f"labels must be True, False or a list of folder names, each once, not "
                f"{labels!r:.200}. For a label a row, pass the pair (files, labels) as data."
            )
        if unknown := found.keys() - set(classes):
            name = min(unknown)
            raise ValueError(
                f"{found[name]!r} is of class {name!r}, which is not in labels={classes!r:.200}. "
                "Add the class, or leave its files out."
            )
        return classes


class Images(Files):
    _kind = "images"
    _stacking_fix = (
        "Images must have one shape. Pass size=(height, width) or a transform that crops them, "
        "or take the list of rows with prepare=."
    )

    def _read(self, file: IO[bytes], name: str) -> Any:
        from torchferry._formats.image import read_image

        image = read_image(file, name, **self._how)
        if self._load is not None:
            return image
        # NumPy copies on this thread alone, where torch would start threads of its own.
        return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())


class Audio(Files):
    _kind = "audio"
    _stacking_fix = (
        "Sounds differ in length. Pass prepare=ferry.Ragged to pad them with zeros, or your "
        "model's feature extractor. With labels, prepare gets a list of (sound, label) pairs."
    )

    @property
    def sample_rate(self) -> int:
        return int(self._how["sample_rate"])

    def _length_of(self, item: Item) -> int:
        from torchferry._formats.sound import stated_seconds

        with suppress(Exception), _opened(item or "") as file:
            return round(stated_seconds(file) * self.sample_rate)
        return 0  # The error comes when that row is loaded.

    def _read(self, file: IO[bytes], name: str) -> Any:
        from torchferry._formats.sound import read_sound

        return read_sound(file, name, self.sample_rate)


def listed(paths: Paths, kind: str) -> tuple[list[Item], list[str | None], str | None]:
    """Return what each row reads, its path if it has one, and the folder if that was given."""
    if not isinstance(paths, str | os.PathLike | Found):
        return *_column(paths), None
    found = search(paths)
    names = found.require(kind)
    return [*names], [*names], os.path.join(found.place, "") if found.is_folder else None


def _opened(item: str | bytes) -> IO[bytes]:
    return io.BytesIO(item) if isinstance(item, bytes) else open(item, "rb")


def _column(paths: Any) -> tuple[list[Item], list[str | None]]:
    if frames.is_tabular(paths) and not frames.is_frame(series := frames.wrap(paths)):
        paths = frames.values_of(series).tolist()
    is_unordered = frames.is_tabular(paths) or isinstance(paths, Set | Mapping | bytes)
    if is_unordered or not hasattr(paths, "__iter__"):
        raise TypeError(
            f"paths must be a folder, a glob or one column of paths, not a {type(paths).__name__}."
        )
    items = []
    names = []
    for row, value in enumerate(paths):
        path, content = value, None
        if isinstance(value, bytes | bytearray | memoryview):
            path = None
            content = bytes(value)
        elif isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:  # Hugging Face's.
            path = value.get("path")
            content = value.get("bytes")
        if not (isinstance(path, str | os.PathLike) or is_missing(path)):
            raise TypeError(f"paths[{row}] must be a path, bytes or None, not {value!r:.200}.")
        names.append(None if is_missing(path) else str(os.fsdecode(path)))
        items.append(content if isinstance(content, bytes) else names[-1])
    return items, names


def _on_first(transform: Callable[[Any], Any], pair: tuple[Any, int]) -> tuple[Any, int]:
    return transform(pair[0]), pair[1]


def _cores() -> int:
    """This process's share of the cores, which torchrun's processes divide."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1), _MOST_WORKERS)
