"""`Files`: rows that are one file each, found in a folder, by a glob or in a column."""

import functools
import glob
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import IO, Any

from torchferry._base.files import FileContent
from torchferry._base.options import check_callable
from torchferry._batch.rows import Rows
from torchferry._convert import frames
from torchferry._convert.values import is_missing

Paths = str | os.PathLike[str] | Iterable[Any]
Item = str | bytes | None  # A file's path, or its content.
Labels = bool | Iterable[str]

_MOST_WORKERS = 16  # More would mostly wait for the GIL.


class Files(Rows):
    """A subclass names its extensions and reads one file. With labels, a row is a pair."""

    paths: list[str | None]
    classes: list[str]

    _kind: str
    _extensions: tuple[str, ...]

    def __init__(
        self,
        paths: Paths,
        labels: Labels,
        workers: int | None,
        transform: Callable[[Any], Any] | None = None,
        length: Callable[[Any], int] | None = None,
    ) -> None:
        check_callable(transform=transform)
        self._root = None
        if isinstance(paths, str | os.PathLike):
            place = os.path.expanduser(paths)
            self._root = os.path.join(place, "") if os.path.isdir(place) else None
            self.paths = [*self._find(place)]
            items: list[Item] = [*self.paths]
        else:
            items, self.paths = _column(paths)
        if labels is not False:
            if any(isinstance(item, bytes) for item in items):
                raise ValueError("labels= needs paths. Pass the pair (files, labels) as data.")
            self.classes = self._find_classes(labels)
            self._classes = {name: number for number, name in enumerate(self.classes)}
            transform = None if transform is None else functools.partial(_on_first, transform)
        workers = _cores() if workers is None else workers
        super().__init__(items, load=transform, length=length, workers=workers)

    def __repr__(self) -> str:
        return f"Rows({len(self)} {self._kind} files)"

    def _read(self, file: IO[bytes], name: str) -> Any:
        """Decode one file. `name` is what an error calls it."""
        raise NotImplementedError

    def _decode(self, item: Item) -> Any:
        if item is None:
            raise ValueError(f"This row has no path to its {self._kind} file, and no bytes.")
        with opened(item) as file:
            value = self._read(file, repr(item) if isinstance(item, str) else "The row's content")
        return value if self._classes is None else (value, self._label(item))

    def _content(self, item: Item) -> Any:
        return FileContent(item) if isinstance(item, str) else item, self._label(item)

    def _label(self, item: Item) -> int | None:
        if self._classes is None or not isinstance(item, str):
            return None
        return self._classes[self._class_of(item)]

    def _find(self, place: str) -> list[str]:
        if self._root is not None:
            found: Iterable[str] = walk(place)
        elif os.path.exists(place):
            return [place]
        elif glob.escape(place) != place:
            found = (p for p in glob.iglob(place, recursive=True) if not os.path.isdir(p))
        else:
            raise FileNotFoundError(f"There is no file or folder {place!r}.")
        if paths := {path for path in found if path.lower().endswith(self._extensions)}:
            return sorted(paths, key=lambda path: path.split(os.sep))
        raise FileNotFoundError(
            f"{place!r} has no {self._kind} files: no name ends in {' '.join(self._extensions)}."
        )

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


def walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Every file that is not hidden. Links are followed, unless they lead in a circle."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in list(os.scandir(folder)):
            if not entry.name.startswith("."):
                yield from walk(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def opened(item: str | bytes) -> IO[bytes]:
    return io.BytesIO(item) if isinstance(item, bytes) else open(item, "rb")


def _column(paths: Any) -> tuple[list[Item], list[str | None]]:
    """Return what each row reads, and its path if it has one."""
    if frames.is_tabular(paths) and not frames.is_frame(series := frames.wrap(paths)):
        pairs = zip(series.to_list(), series.is_null().to_list(), strict=True)
        paths = [None if is_null else path for path, is_null in pairs]
    if (
        frames.is_tabular(paths)
        or isinstance(paths, Set | Mapping | bytes)
        or not hasattr(paths, "__iter__")
    ):
        raise TypeError(
            f"paths must be a folder, a glob or one column of paths, not a {type(paths).__name__}."
        )
    items: list[Item] = []
    names: list[str | None] = []
    for row, value in enumerate(paths):
        path, content = value, None
        if isinstance(value, bytes | bytearray | memoryview):
            path, content = None, bytes(value)
        elif isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:  # Hugging Face's.
            path, content = value.get("path"), value.get("bytes")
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
