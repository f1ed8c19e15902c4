"""The one search of a folder or a glob, for every reader."""

import glob
import os
import re
import zipfile
from collections.abc import Iterator

from torchferry._base.files import PathLike
from torchferry._formats import FORMATS, format_of, kind_of, suffix_of

# Hidden files, and what Office, Spark, archivers, desktops, file servers and our own jobs leave.
_is_litter = re.compile(
    r"(\.|~\$|_committed_|_started_).*|_SUCCESS|_temporary|_\w*metadata|__MACOSX|__pycache__"
    r"|@eaDir|#recycle|\$RECYCLE\.BIN|Thumbs\.db|desktop\.ini|.*\.partial"
).fullmatch


class Found:
    """The files that a file, a folder or a glob stands for, of any kind, sorted."""

    def __init__(self, place: PathLike) -> None:
        self.place = place = os.path.expanduser(place)
        self.is_folder = os.path.isdir(place)
        self.is_file = os.path.isfile(place)
        matches = [place] if os.path.exists(place) else glob.glob(place, recursive=True)
        if not matches:
            raise FileNotFoundError(f"No file or folder matches {place!r}.")
        self._root = place if self.is_folder else os.path.dirname(re.split(r"[*?[]", place)[0])
        self._matched = {path for path in matches if not os.path.isdir(path)}
        paths = self._matched.union(*map(_walk, filter(os.path.isdir, matches)))
        wanted = (p for p in paths if self.is_file or not any(map(_is_litter, self.parts(p))))
        self.paths = sorted(wanted, key=self.parts)

    def parts(self, path: str) -> list[str]:
        """Return the folders and the name of a file, from where the search began."""
        return path.removeprefix(self._root).lstrip(os.sep).split(os.sep)

    def of_kind(self, kind: str) -> list[str]:
        """Return the files that this reader takes."""
        if kind != "table":
            paths = (path for path in self.paths if kind_of(path) == kind)
            return [path for path in paths if self.is_folder or path in self._matched]
        tables = list(filter(self._is_table, self.paths))
        # Beside other tables a .json file holds settings, unless it is a shard like them.
        is_json = all(format_of(path) == "JSON" for path in tables)
        shards = [p for p in tables if is_json and (p in self._matched or f"{os.sep}part-" in p)]
        others = {path for path in tables if suffix_of(path) != ".json"}.union(shards)
        return sorted(others or tables, key=self.parts)

    def require(self, kind: str) -> list[str]:
        """Like `of_kind`, but there must be some. A named file may be media whatever its name."""
        if paths := self.paths if self.is_file and kind != "table" else self.of_kind(kind):
            return paths
        suffixes = " ".join(suffix for suffix, (own, _) in FORMATS.items() if own == kind)
        error = ValueError if self.is_file else FileNotFoundError
        raise error(f"Found no {kind} in {self.place!r}: no name ends in {suffixes}.")

    def _is_table(self, path: str) -> bool:
        is_named = path in self._matched and not self.place.endswith("*")
        # As in Spark, an underscore hides a folder that is no partition.
        is_hidden = any(name[:1] == "_" and "=" not in name for name in self.parts(path)[:-1])
        is_table = kind_of(path) == "table" or (is_named and suffix_of(path) == ".txt")
        return is_table and (is_named or not is_hidden) and bool(members_of(path))


def search(place: PathLike | Found) -> Found:
    return place if isinstance(place, Found) else Found(place)


def members_of(path: str) -> list[str]:
    """Return the tables in a zip file. Any other file is its own member, and has no name for it."""
    if format_of(path) != "zip":
        return [""]
    try:
        with zipfile.ZipFile(path) as archive:
            names = [n for n in archive.namelist() if not any(map(_is_litter, n.split("/")))]
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is damaged: {error}.") from None
    tables = sorted(name for name in names if kind_of(name) == "table" and format_of(name) != "zip")
    return [name for name in tables if suffix_of(name) != ".json"] or tables


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Links are followed, unless they lead in a circle."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in list(os.scandir(folder)):
            if not _is_litter(entry.name):
                yield from _walk(entry.path, (*above, real)) if entry.is_dir() else [entry.path]
