"""The result of `predict(out=)`: a `.npy` file for each leaf, which needs no pyarrow."""

import functools
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from torchferry._batch import ragged
from torchferry._batch.index import Index, positions
from torchferry._batch.ragged import Ragged
from torchferry._convert.arrays import Array, as_array
from torchferry._predict.engine import Result
from torchferry._predict.memory import RaggedRows, check_alike, like, type_of
from torchferry._predict.spec import OutputSpec
from torchferry._store import manifest, values
from torchferry._store.log import Part
from torchferry._store.manifest import MANIFEST, Node
from torchferry._store.npy import NpyFile, as_bytes
from torchferry._store.store import PAYLOAD, Outputs, Store, places_in, rows_that_fit
from torchferry._store.workspace import Workspace
from torchferry.tree._paths import LeafError, located

_OTHER_FORMATS = (
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".parquet",
    ".xlsx",
    ".npz",
    ".h5",
    ".pt",
    ".pkl",
)
_CHUNK_BYTES = 2**25


class ArrayResult:
    """A form is the tree of nodes as JSON, and values are an array or a `Ragged` for each leaf.

    Rows of an array go straight to their place in its file, so that the result needs no second
    copy. Only if a stored row is in that place do they go to the log, as all other leaves do.
    """

    def __init__(self, space: Workspace, is_file: bool, is_shared: bool) -> None:
        self._space, self._is_file, self._is_shared = space, is_file, is_shared
        self._occupied = np.zeros(0, bool)
        self._spec: OutputSpec | None = None
        self._form = ""
        self._ragged_types: dict[str, tuple[int, str]] = {}  # By leaf, the axes and the dtype.

    def spare(self, parts: list[Part]) -> None:
        """Write over no row of these parts, and hold new ragged rows to the types of theirs."""
        for arrays in (part.about["arrays"] for part in parts):
            for name, (_, dtype, shape) in arrays.items():
                if f"{name}.shapes" in arrays and shape[0]:
                    self._ragged_types[name] = arrays[f"{name}.shapes"][2][1], np.dtype(dtype).name
        places = [places_in(part) for part in parts if part.about["checksum"] is not None]
        self._occupied = np.zeros(max((each.max() + 1 for each in places), default=0), bool)
        for each in places:
            self._occupied[each] = True

    def outputs_of(self, spec: OutputSpec, result: Result) -> list[Outputs]:
        if self._spec is not spec:
            self._spec, self._form = spec, json.dumps(self._describe(spec, result.value))
        columns = []
        leaves = ((number, leaf) for number, leaf in enumerate(result.value) if leaf is not None)
        for node, (number, leaf) in zip(_nodes(self._form), leaves, strict=True):
            with located(spec.name(number)):
                columns.append(column := column_of(leaf))
                if node["kind"] == "ragged" and column.values.size:
                    check_alike(
                        column, self._ragged_types.setdefault(node["name"], type_of(column))
                    )
        return [outputs_at(result.batch.places, result.keys, self._form, columns)]

    def _describe(self, spec: OutputSpec, leaves: list[Any]) -> Node:
        names = manifest.file_names(spec.paths)
        nodes = []
        for number, (leaf, name) in enumerate(zip(leaves, names, strict=True)):
            with located(spec.name(number)):
                nodes.append(_leaf_node(leaf, name))
        tree = manifest.tree_node(spec.tree, iter(nodes))
        if self._is_file and tree["kind"] != "array":
            kind = "list" if tree["kind"] == "values" else tree["kind"]
            raise ValueError(
                f"A .npy file holds one array, but the output is a {kind}. "
                "Give out a folder: a path without that ending."
            )
        return tree

    def rows_of(self, form: str, columns: list[Any]) -> list[Any]:
        decoded = [
            [values.decode(row.tobytes()) for row in column] if node["kind"] == "values" else column
            for node, column in zip(_nodes(form), columns, strict=True)
        ]
        return [{"form": form, "leaves": row} for row in zip(*decoded, strict=True)]

    def usable(self, parts: list[Part]) -> list[Part]:
        def is_intact(part: Part) -> bool:
            checksum = xxhash.xxh3_64()
            for node in _nodes(part.about["forms"][0]):
                if node["kind"] == "array":
                    checksum.update(as_bytes(self._in_place(node).read(places_in(part))).data)
            return bool(checksum.intdigest() == part.about["checksum"])

        return [part for part in parts if part.about["checksum"] is None or is_intact(part)]

    def held(self, values: Any) -> Any:
        return values

    def encode(self, batches: list[Outputs]) -> tuple[dict[str, Any], list[Any]]:
        places = np.concatenate([positions(batch.places) for batch in batches])
        is_in_place = not self._occupied[places[places < len(self._occupied)]].any()
        checksum = xxhash.xxh3_64()
        arrays: dict[str, Array] = {}
        for number, node in enumerate(_nodes(batches[0].form)):
            columns = [batch.values[number] for batch in batches]
            if node["kind"] != "array":
                rows = _joined(node, list(zip(_consecutive(columns), columns, strict=True)))
                arrays[node["name"]] = rows.values.reshape(-1)
                arrays[f"{node['name']}.shapes"] = ragged.row_shapes(rows)
            elif is_in_place:
                for batch, column in zip(batches, columns, strict=True):
                    self._in_place(node).write(batch.places, column)
                    checksum.update(as_bytes(column).data)
            else:
                arrays[node["name"]] = np.concatenate(columns)
        layout = {
            name: (section, array.dtype.str, array.shape)
            for section, (name, array) in enumerate(arrays.items(), PAYLOAD)
        }
        about = {"checksum": checksum.intdigest() if is_in_place else None, "arrays": layout}
        return about, [as_bytes(array) for array in arrays.values()]

    def decode(self, part: Part, rows: Array) -> list[Any]:
        return [self._read(part, node, rows) for node in _nodes(part.about["forms"][0])]

    def _read(self, part: Part, node: Node, rows: Array) -> Any:
        def array(name: str) -> Array:
            section, dtype, shape = part.about["arrays"][name]
            return np.frombuffer(part.section(section), dtype).reshape(shape)

        name = node["name"]
        if node["kind"] != "array":
            return ragged.from_flat(array(name), array(f"{name}.shapes"))[rows]
        if name in part.about["arrays"]:
            return array(name)[rows]
        return self._in_place(node).read(places_in(part)[rows])

    def _in_place(self, node: Node) -> NpyFile:
        path = self._space.in_place / f"{node['name']}.npy"
        return NpyFile(path, node["dtype"], node["shape"], self._is_shared)

    def export(self, store: Store, entries: Array, empty: Outputs | None) -> Node:
        """Write the draft of the result, and return its tree. `empty` shows one without rows."""
        forms = store.forms(entries)[0] if empty is None else [empty.form]
        if len(forms) > 1:
            raise ValueError(
                "The ranks' outputs have other keys, shapes or dtypes. Make them alike."
            )
        folder = self._space.scratch / "files" if self._is_file else self._space.draft
        folder.mkdir()
        is_in_place = all(
            part.about["checksum"] is not None and (places_in(part)[rows] == found).all()
            for found, part, rows in store.by_part(entries)
        )
        ready = []
        for number, node in enumerate(_nodes(forms[0])):
            chunks = self._chunks(store, entries, node)
            if empty is not None:
                chunks = iter([[(np.arange(0), empty.values[number])]])
            if node["kind"] != "array":
                _write_ragged(folder, node, (_joined(node, chunk) for chunk in chunks))
            elif is_in_place:
                ready.append(self._in_place(node))
            else:
                _write_array(
                    NpyFile(folder / f"{node['name']}.npy", node["dtype"], node["shape"]), chunks
                )
        for file in ready:  # Last, since a kill from here on loses their rows.
            file.finish(len(entries))
            os.replace(file.path, folder / file.path.name)
        tree: Node = json.loads(forms[0])
        if self._is_file:
            os.replace(folder / f"{tree['name']}.npy", self._space.draft)
        else:
            manifest.write_manifest(folder, tree, len(entries))
        return tree

    def _chunks(
        self, store: Store, entries: Array, node: Node
    ) -> Iterator[list[tuple[Array, Any]]]:
        """One leaf in the order of the result: for each chunk, groups of rows with their places."""
        size = rows_that_fit(_CHUNK_BYTES, store.bytes_a_row())
        for start in range(0, len(entries), size):
            groups = store.by_part(entries[start : start + size])
            yield [(found, self._read(part, node, rows)) for found, part, rows in groups]


def check_out(out: Any) -> None:
    """Raise if `out` is no name for arrays, or holds anything but an earlier result."""
    path = Path(out)
    if path.suffix.lower() in _OTHER_FORMATS and not path.is_dir():
        raise ValueError(
            f"out={os.fspath(out)!r} names a format that predict does not write. Give a .npy "
            "file for one array, or a folder. For a table, use predict_table."
        )
    if not path.exists() or (path.suffix == ".npy" and path.is_file()):
        return
    if path.suffix == ".npy" or not path.is_dir():
        raise FileExistsError(
            f"{path} is in the way: out is a .npy file for one array, or else a folder."
        )
    names = set(os.listdir(path))
    if MANIFEST in names:
        parts = ("", ".values", ".offsets", ".shapes")
        nodes = manifest.stored_nodes(manifest.read_manifest(path / MANIFEST)["tree"])
        names -= {MANIFEST, *(f"{node['name']}{part}.npy" for node in nodes for part in parts)}
    if names:
        raise FileExistsError(
            f"{path} holds {min(names)!r}, which is not part of a result and would be lost. "
            "Give out a new or empty folder."
        )


def outputs_at(places: Index, keys: Array | None, form: str, columns: list[Any]) -> Outputs:
    nbytes = sum((each.values if isinstance(each, Ragged) else each).nbytes for each in columns)
    return Outputs(places, keys, form, columns, nbytes)


def column_of(leaf: Any) -> Any:
    """A leaf of an output as an array or a `Ragged`, in memory of its own."""
    if isinstance(leaf, Ragged):
        rows = as_array(leaf.values).copy()
        return ragged.assemble(rows, leaf.offsets, leaf.shapes, leaf.pad)
    if not isinstance(leaf, list):
        return as_array(leaf).copy()
    encoded = [values.encode(row) for row in leaf]
    offsets = ragged.offsets_of([len(row) for row in encoded])
    return Ragged.from_offsets(np.frombuffer(b"".join(encoded), np.uint8), offsets)


@functools.lru_cache(maxsize=16)
def _nodes(form: str) -> list[Node]:
    return manifest.stored_nodes(json.loads(form))


def _leaf_node(leaf: Any, name: str) -> Node:
    if leaf is None:
        return {"kind": "none"}
    if isinstance(leaf, Ragged):
        return {"kind": "ragged", "name": name, "pad": np.asarray(leaf.pad).item()}
    if isinstance(leaf, list):
        return {"kind": "values", "name": name}
    array = as_array(leaf[:0])
    if array.dtype.names:
        raise LeafError(
            TypeError, "is a structured array, which cannot be stored. Return a dict of arrays."
        )
    return {"kind": "array", "name": name, "dtype": array.dtype.str, "shape": [*array.shape[1:]]}


def _consecutive(columns: list[Any]) -> list[slice]:
    offsets = ragged.offsets_of([len(column) for column in columns]).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(offsets)]


def _joined(node: Node, groups: list[tuple[Any, Ragged]]) -> Ragged:
    joined = RaggedRows(tensors=False)
    with located(f"The output stored as {node['name']!r}"):
        for places, rows in groups:
            joined.put(places, rows)
    return joined.result(sum(len(rows) for _, rows in groups))


def _write_array(file: NpyFile, chunks: Iterator[list[tuple[Array, Array]]]) -> None:
    done = 0
    for groups in chunks:
        chunk = np.empty((sum(len(rows) for _, rows in groups), *file.shape), file.dtype)
        for places, rows in groups:
            chunk[places] = rows
        file.write(slice(done, done + len(chunk)), chunk)
        done += len(chunk)
    file.finish(done)


def _write_ragged(folder: Path, node: Node, chunks: Iterator[Ragged]) -> None:
    """Write the values, the offsets, and the shapes if rows differ beyond their first axis."""
    path = folder / f"{node['name']}.values.npy"
    first, elements = None, 0
    layouts: list[Ragged | Array] = []  # Rows without values may have any dtype and axes.
    for rows in chunks:
        layouts.append(ragged.row_shapes(rows) if rows.values.size else rows)
        if rows.values.size:
            first = first or rows[:1]
            with located(f"The output stored as {node['name']!r}"):
                check_alike(rows, type_of(first))
            flat = rows.values.reshape(-1)
            NpyFile(path, flat.dtype).write(slice(elements, elements + len(flat)), flat)
            elements += len(flat)
    first = first or rows
    shapes = np.concatenate(
        [
            ragged.row_shapes(like(each, first)) if isinstance(each, Ragged) else each
            for each in layouts
        ]
    )
    whole = ragged.from_flat(np.broadcast_to(np.zeros((), first.values.dtype), elements), shapes)
    NpyFile(path, whole.values.dtype, whole.values.shape[1:]).finish(len(whole.values))
    for name, array in (("offsets", whole.offsets), ("shapes", whole.shapes)):
        if array is not None:
            file = NpyFile(folder / f"{node['name']}.{name}.npy", np.int64, array.shape[1:])
            _write_array(file, iter([[(np.arange(len(array)), array)]]))
