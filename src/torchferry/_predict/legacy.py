"""Unfinished work of formats 1 and 2, which has no keys.

Its rows are taken over by position, after the checks that they were stored with. The files stay as
they are until the result is whole. docs/formats.md has their layout.
"""

import itertools
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from torchferry._base.torch_private import all_modules, own_tensors
from torchferry._batch.digest import digest
from torchferry._batch.fields import Prepare
from torchferry._batch.ragged import Ragged
from torchferry._data.blocks import Block
from torchferry._data.source import IndexedSource
from torchferry._model.optimized import optimizations_in
from torchferry._model.probe import fork_rng
from torchferry._predict.arrays import column_of, outputs_at
from torchferry._store import manifest, values
from torchferry._store.earlier import Saving
from torchferry._store.manifest import Node
from torchferry._store.npy import NpyFile
from torchferry._store.store import Outputs
from torchferry.tree import _spec

CUT_SHORT = "one of its files has been cut short"
_DECODED_FILES = 3
_ROWS_AT_ONCE = 256
# Where a ragged row is: in which writer's log, at which byte, and with which dtype and shape.
_ENTRY = np.dtype(
    [("log", "<i8"), ("at", "<i8"), ("dtype", "S7"), ("axes", "u1"), ("shape", "<i8", 4)]
)


class OldWork:
    """The run that `run.json` describes. `read` gives its finished rows."""

    def __init__(
        self, saving: Saving, rows: int | None, read: Callable[["OldWork"], Iterator[Outputs]]
    ) -> None:
        self.saving, self._rows, self._read = saving, rows, read
        self.run = manifest.read_manifest(saving.space.folder / "run.json")
        self.done: dict[Path, list[list[int]]] = {}  # By writer, each run's start and stop.
        self.samples: dict[int, str] = {}
        for journal in sorted((saving.space.folder / "scratch").glob("*.journal")):
            for line in journal.read_bytes().splitlines():
                checksum, _, text = line.partition(b" ")
                if text and checksum == b"%08x" % zlib.crc32(text):
                    entry = json.loads(text)
                    self.done.setdefault(journal, []).extend(entry["rows"])
                    self.samples |= {int(row): found for row, found in entry["samples"].items()}

    @classmethod
    def find(
        cls, saving: Saving, rows: int | None, read: Callable[["OldWork"], Iterator[Outputs]]
    ) -> "OldWork | None":
        """A run that was killed after its last rename has left no result to finish."""
        space = saving.space
        if not (saving.resume and (space.folder / "run.json").exists() and space.in_place.exists()):
            return None
        work = cls(saving, rows, read)
        is_published = work.run["tree"]["kind"] in ("array", "table") and not any(
            space.in_place.iterdir()
        )
        return work if any(work.done.values()) and not is_published else None

    def refuse_unless(self, is_same: bool, reason: str) -> None:
        if not is_same and self.saving.resume != "force":
            raise self.saving.refusal(reason)

    def outputs(self, modules: Sequence[nn.Module]) -> Iterator[Outputs]:
        """The finished rows, if these are the modules that computed them."""
        run, rows = self.run, self._rows
        is_alike = None in (run["rows"], rows) or run["rows"] == rows
        self.refuse_unless(is_alike, f"it had {run['rows']} rows and the data has {rows}")
        precision = sorted({name for each in optimizations_in(modules) for name in each.precision})
        self.refuse_unless(precision == run.get("precision", []), "the model's precision differs")
        layers = enumerate(layer for root in modules for layer in all_modules(root))
        weights = [
            tensor
            for number, layer in layers
            for name, tensor in own_tensors(layer)
            if f"{number}.{name}" not in run.get("caches", [])
        ]
        self.refuse_unless(digest(weights) == run["weights"], "the model's weights differ")
        return self._read(self)

    def check_rows(self, block: Block, prepare: Prepare | None) -> None:
        """Compare the sampled rows of a block, as they are and as `prepare` leaves them."""
        with fork_rng():
            for row, stored in self.samples.items():
                if block.start <= row < block.start + len(block.source):
                    found = _sample(block.source, row - block.start, prepare)
                    reason = f"row {row} of the data differs, or is prepared differently"
                    self.refuse_unless(found in (None, stored), reason)


def _sample(source: IndexedSource, row: int, prepare: Prepare | None) -> str | None:
    rows = slice(row, row + 1) if source.can_split() else slice(0, len(source))
    if source.reads_files and row >= _DECODED_FILES:
        return digest(source.peek(rows))
    try:
        sample = source.take(rows) if source.reads_files else source.peek(rows)
        is_final = prepare is None or source.is_prepared
        return digest(sample if is_final else [digest(sample), prepare(sample)])  # type: ignore[misc]
    except Exception:  # Its batch will show the fault.
        return None


def read_arrays(work: OldWork) -> Iterator[Outputs]:
    old_tree = work.run["tree"]
    if old_tree["kind"] == "table":
        raise work.saving.refusal("it is a table", may_force=False)
    nodes = manifest.leaf_nodes(old_tree)
    _, spec = _spec.split(manifest.rebuilt(old_tree, itertools.repeat(None)))
    form = json.dumps(_with_values(old_tree, iter(manifest.file_names(_spec.paths(spec)))))
    for start, stop in (span for spans in work.done.values() for span in spans):
        for first in range(start, stop, _ROWS_AT_ONCE):
            rows = slice(first, min(first + _ROWS_AT_ONCE, stop))
            columns = [_column(work, node, rows) for node in nodes if node["kind"] != "none"]
            yield outputs_at(rows, None, form, columns)


def _with_values(node: Node, names: Iterator[str]) -> Node:
    """The tree as it is described now. Format 1 had kinds of its own for text and mappings."""
    if "items" in node:
        return node | {"items": [_with_values(item, names) for item in node["items"]]}
    name = next(names)
    return {"kind": "values", "name": name} if node["kind"] in ("text", "records") else node


def _column(work: OldWork, node: Node, rows: slice) -> Any:
    if node["kind"] == "array":
        file = NpyFile(
            work.saving.space.in_place / f"{node['name']}.npy", node["dtype"], node["shape"]
        )
        if not file.has_rows(rows.stop):
            raise work.saving.refusal(CUT_SHORT, may_force=False)
        return file.read(rows)
    found = _rows(work, node, rows)
    return Ragged(found) if node["kind"] == "ragged" else column_of(found)


def _rows(work: OldWork, node: Node, rows: slice) -> list[Any]:
    if node["kind"] == "records":
        fields = [_rows(work, field, rows) for field in manifest.leaf_nodes(node["record"])]
        return [manifest.rebuilt(node["record"], iter(row)) for row in zip(*fields, strict=True)]
    scratch, found = work.saving.space.folder / "scratch", []
    for entry in NpyFile(scratch / f"{node['name']}.index", _ENTRY).read(rows):
        shape = entry["shape"][: entry["axes"]]
        log = scratch / f"{node['name']}.{entry['log']:x}.log"
        row = np.fromfile(log, entry["dtype"].decode(), shape.prod(), offset=entry["at"])
        if not entry["axes"] or row.size != shape.prod():
            raise work.saving.refusal(CUT_SHORT, may_force=False)
        if node["kind"] in ("text", "values"):
            found.append(values.decode(row.tobytes()))
        else:
            found.append(row[0] if node["kind"] == "scalar" else row.reshape(shape))
    return found
