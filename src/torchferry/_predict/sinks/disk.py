"""Collect results on disk, so that a killed run can be continued."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import numpy as np
from torch import nn

from torchferry import rng
from torchferry._base.files import PathLike, sync
from torchferry._base.torch_private import all_tensors
from torchferry._batch.digest import digest
from torchferry._batch.index import Index
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block, LoaderBatch, can_split
from torchferry._model import fingerprint as witness
from torchferry._model.caller import Prepare
from torchferry._predict.spec import Layout
from torchferry._predict.stored import schema
from torchferry._predict.stored.journal import Journal, Ranges, read_journals
from torchferry._predict.stored.npy import NpyFile
from torchferry._predict.stored.ragged_file import RaggedFile
from torchferry._predict.stored.reading import mapped, read_leaves
from torchferry._predict.stored.workspace import Workspace
from torchferry._strategy.group import barrier, exchange, from_main, is_main
from torchferry.tree._paths import LeafError, located

T = TypeVar("T")

_SAMPLES = 64
_STREAM_STRIDE = 4096


class DiskSink:
    """One process's view of a result on disk. With `shared`, all ranks write one `out`."""

    def __init__(
        self,
        out: PathLike,
        resume: bool,
        modules: Sequence[nn.Module],
        total: int | None,
        shared: bool,
    ) -> None:
        if os.name != "posix":
            raise NotImplementedError("out= needs POSIX file locks. On Windows, use predict_iter.")
        self._place = Workspace(out)
        self._resume, self._modules, self._total, self._shared = resume, modules, total, shared
        self._rows = total or 0
        self._files: dict[str, NpyFile | RaggedFile] = {}
        self._journal: Journal | None = None
        self._new_samples: dict[int, str] = {}
        self._witness: witness.Witness = []
        self._stack = ExitStack()

    def _once(self, fn: Callable[[], T]) -> T:
        return from_main(fn) if self._shared else fn()

    def __enter__(self) -> "DiskSink":
        with ExitStack() as stack:
            stack.callback(self._place.release)
            self._run, done, self._samples = self._once(self._take_over)
            self._done = np.array(done, np.int64).reshape(-1, 2)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        with self._stack:
            if self._journal is not None:
                with suppress(OSError):  # The error that brought us here says more.
                    self._journal.close()

    def _take_over(self) -> tuple[dict[str, Any] | None, Ranges, dict[int, str]]:
        self._place.acquire()
        run = self._place.earlier_run() if self._resume else None
        if run is None:
            return None, [], {}
        if run["weights"] != self._weights():
            raise self._refusal("the model's weights differ")
        if None not in (run["rows"], self._total) and run["rows"] != self._total:
            raise self._refusal(f"it had {run['rows']} rows and the data has {self._total}")
        return run, *read_journals(self._place.scratch)

    def _weights(self) -> str:
        return digest([tensor for module in self._modules for tensor in all_tensors(module)])

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"The unfinished result in {self._place.folder} cannot be resumed: {reason}. "
            "Restore what it was made with, or pass resume=False to start again."
        )

    def visit(self, block: Block, prepare: Prepare | None) -> Array | None:
        """Check that a block is the data it was before, and tell which of its rows are done."""
        start, stop = block.start, block.start + block.source.rows
        self._rows = max(self._rows, stop)
        self._compare_samples(block, None if type(block.source) is LoaderBatch else prepare)
        first = np.searchsorted(self._done[:, 1], start, side="right")
        spans = self._done[first : np.searchsorted(self._done[:, 0], stop)]
        if not len(spans):
            return None
        done = np.zeros(block.source.rows, bool)
        for low, high in np.clip(spans - start, 0, None).tolist():
            done[low:high] = True
        return done

    def _compare_samples(self, block: Block, prepare: Prepare | None) -> None:
        source, start, stop = block.source, block.start, block.start + block.source.rows
        rows = {0, *(2**power for power in range(_STREAM_STRIDE.bit_length()))}
        if self._total is None:
            rows.update(range(start + -start % _STREAM_STRIDE, stop, _STREAM_STRIDE))
        else:
            rows.update(np.linspace(0, self._total - 1, _SAMPLES, dtype=np.int64).tolist())
        wanted = sorted(row for row in rows if start <= row < stop)
        if not wanted:
            return
        with rng.fork():
            for row in wanted:
                one = slice(row - start, row - start + 1)
                sample = source.take(one if can_split(source) else slice(0, source.rows))
                found = digest(sample if prepare is None else [digest(sample), prepare(sample)])
                if row not in self._samples:
                    self._new_samples[row] = found
                elif self._samples[row] != found:
                    raise self._refusal(
                        f"row {row} of the data differs, or is prepared differently"
                    )

    def check_model(self, run: Callable[[], Any], rows: int) -> None:
        """Note what `run` gives for the first rows, or check that it still gives the same."""
        if self._run is None:
            found = witness.observe(run, rows) if is_main() or not self._shared else []
            # A model may have a generator of its own, and then never repeats itself.
            self._witness = found if found and found == witness.observe(run, rows) else []
        elif (old := self._run.get("witness")) and witness.differ(old, witness.observe(run, rows)):
            raise self._refusal("the model or call now gives other values for the first rows")

    @property
    def is_open(self) -> bool:
        return self._journal is not None

    def open(self, leaves: list[Any], layout: Layout) -> None:
        """Make or reopen the files, now that the output's layout is known."""
        self._tree = tree = schema.describe(leaves, layout)
        self._nodes = schema.leaf_nodes(tree)
        if self._place.is_file and tree["kind"] != "array":
            raise ValueError(
                f"A .npy file holds one array, but the output is a {tree['kind']}. "
                "Give out a folder: a path without that ending."
            )
        if self._run is None:
            self._once(lambda: self._begin(tree))
        elif json.dumps(self._run["tree"]) != json.dumps(tree):
            raise self._refusal("the output has other keys, shapes or dtypes")
        elif self._shared:
            barrier()  # No rank may write while another can still refuse.
        writer = int.from_bytes(os.urandom(6), "big")
        handles = []
        for node in schema.stored_nodes(tree):
            file: NpyFile | RaggedFile
            if node["kind"] == "array":
                path = self._place.result / f"{node['name']}.npy"
                file = NpyFile(path, node["dtype"], tuple(node["shape"]))
                opened = [file.file]
            else:
                file = RaggedFile(self._place.scratch, node["name"], writer)
                opened = file.files
            handles += [self._stack.enter_context(handle) for handle in opened]
            self._files[node["name"]] = file
            if len(self._done) and not file.holds(int(self._done[-1, 1])):
                raise self._refusal("one of its files has been cut short")
        sync(self._place.result)
        self._journal = Journal(self._place.scratch, writer, handles)

    def _begin(self, tree: schema.Node) -> None:
        self._place.clear()
        run = {"weights": self._weights(), "rows": self._total, "tree": tree}
        self._place.begin(run | {"witness": self._witness})

    def put(self, index: Index, leaves: list[Any], layout: Layout) -> None:
        if self._journal is None:
            self.open(leaves, layout)
        assert self._journal is not None
        for number, (node, leaf) in enumerate(zip(self._nodes, leaves, strict=True)):
            try:
                pairs = zip(schema.stored_nodes(node), schema.encoded(node, leaf), strict=True)
                for stored, rows in pairs:
                    self._files[stored["name"]].write(index, rows)
            except LeafError as refusal:
                raise refusal.error(layout.name(number)) from None
        self._journal.note_samples(self._new_samples)
        self._new_samples = {}
        self._journal.note_rows(index)

    def finish(self, tensors: bool) -> list[Any]:
        """Publish the result, and return its leaves, memory-mapped."""
        assert self._journal is not None
        self._journal.close()
        if self._shared:
            self._rows = max(exchange(self._rows))
        self._once(self._publish)
        out, manifest = self._place.out, {"tree": self._tree, "rows": self._rows}
        leaves = (
            [mapped(out, tensors)] if self._place.is_file else read_leaves(out, manifest, tensors)
        )
        if self._shared:
            barrier()  # No rank may replace the result before the others have opened it.
        return leaves

    def _publish(self) -> None:
        done, _ = read_journals(self._place.scratch)
        if done and done[-1][1] > self._rows:
            raise self._refusal(f"it had more rows than the data's {self._rows}")
        if done != ([(0, self._rows)] if self._rows else []):
            raise RuntimeError(
                f"Rows are missing from {self._place.folder}. "
                "With several machines, out must be on a folder that they all share."
            )
        for name, file in self._files.items():
            if isinstance(file, NpyFile):
                file.seal(self._rows)
            else:
                with located(f"The output stored as {name!r}"):
                    file.seal(self._place.result, self._rows)
        self._place.publish(self._tree, self._rows)
