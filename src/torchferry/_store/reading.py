"""Memory-mapped loading of stored predictions."""

import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, SupportsIndex

import numpy as np
import torch

from torchferry._base.files import PathLike
from torchferry._batch.ragged import Ragged, Scalar, assemble
from torchferry._convert.arrays import from_array, is_numeric
from torchferry._store.manifest import (
    MANIFEST,
    Node,
    leaf_nodes,
    read_manifest,
    rebuilt,
    stored_nodes,
)
from torchferry._store.npy import HEADER_BYTES
from torchferry._store.values import decode

_MOST_MAPS = 64  # Of NumPy's. A process often has only 256 or 1,024 file descriptors.


class StoredRows(Sequence[Any]):
    """A read-only list of values on disk, which builds each row on access."""

    def __init__(self, rows: int, read: Callable[[int], Any]) -> None:
        self._rows, self._read = rows, read

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return [self._read(row) for row in range(self._rows)[index]]
        return self._read(range(self._rows)[operator.index(index)])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | StoredRows):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<{self._rows} stored rows>"


def load_predictions(out: PathLike, *, tensors: bool = False) -> Any:
    """Open what `predict(..., out=out)` wrote, memory-mapped and without unpickling anything.

    No class is stored, so mappings, named tuples and dataclasses come back as dicts.
    """
    path = Path(out)
    if not path.exists() and path.with_name(f"{path.name}.partial").exists():
        raise FileNotFoundError(f"{path} is not finished. Run predict again with resume=True.")
    if not path.is_dir():
        return mapped(path, tensors)
    manifest = read_manifest(path / MANIFEST)
    return rebuilt(manifest["tree"], iter(read_leaves(path, manifest, tensors)))


def read_leaves(folder: Path, manifest: dict[str, Any], tensors: bool) -> list[Any]:
    tree = manifest["tree"]
    keep = len(stored_nodes(tree)) <= _MOST_MAPS
    return [_leaf(folder, node, manifest["rows"], tensors, keep) for node in leaf_nodes(tree)]


def mapped(path: Path, tensors: bool = False, keep: bool = True) -> Any:
    """A `.npy` file's array. NumPy's map keeps a descriptor, so without `keep` torch maps it."""
    # A tensor cannot be read-only, so its map is private: a write changes memory, not the file.
    mode: Literal["c", "r"] | None = "c" if tensors else "r"
    if (size := path.stat().st_size) == HEADER_BYTES:
        mode = None  # Before 2.2, NumPy cannot map such an empty array.
    array = np.load(path, mmap_mode=mode, allow_pickle=False)
    if mode and not keep:
        data = torch.from_file(str(path), False, size, dtype=torch.uint8, device="cpu").numpy()
        array = np.ndarray(array.shape, array.dtype, data, array.offset).view(np.memmap)
        array.flags.writeable = tensors
    return from_array(array) if tensors and is_numeric(array.dtype) else array


def _leaf(folder: Path, node: Node, rows: int, tensors: bool, keep: bool) -> Any:
    kind = node["kind"]
    if kind == "none":
        return None
    if kind == "records":
        fields = [_leaf(folder, field, rows, tensors, keep) for field in leaf_nodes(node["record"])]
        return StoredRows(rows, lambda row: rebuilt(node["record"], (f[row] for f in fields)))
    name = node["name"]
    if Path(name).name != name:
        raise ValueError(f"{folder / MANIFEST} names {name!r}, which is outside its folder.")
    if kind == "array":
        return mapped(folder / f"{name}.npy", tensors, keep)
    is_encoded = kind in ("text", "values")
    ragged = _ragged(folder, name, node.get("pad", 0), tensors and not is_encoded, keep)
    if is_encoded:
        data, at = np.asarray(ragged.values), np.asarray(ragged.offsets)  # They index faster.
        return StoredRows(rows, lambda row: decode(data[at[row] : at[row + 1]].tobytes(), tensors))
    return ragged.values if kind == "scalar" else ragged


def _ragged(folder: Path, name: str, pad: Scalar, tensors: bool, keep: bool) -> Ragged:
    shapes = folder / f"{name}.shapes.npy"
    return assemble(
        mapped(folder / f"{name}.values.npy", tensors, keep),
        mapped(folder / f"{name}.offsets.npy", keep=keep),
        mapped(shapes, keep=keep) if shapes.exists() else None,
        pad,
    )
