"""`DiskSink`: the result in `.npy` files, written so that a killed run can be continued."""

from contextlib import ExitStack, closing, suppress
from typing import Any

from torchferry._base.files import PathLike, sync
from torchferry._batch.index import Index, count
from torchferry._batch.placing import copied
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block, Blocks
from torchferry._model.calibration import Calibrator
from torchferry._predict.sinks.ledger import Ledger
from torchferry._predict.sinks.sink import Sink
from torchferry._predict.spec import OutputSpec
from torchferry._predict.stored import schema
from torchferry._predict.stored.journal import Journal, new_writer, read_journals
from torchferry._predict.stored.npy import MAX_OPEN, NpyFile, RawFile
from torchferry._predict.stored.ragged_file import RaggedFile
from torchferry._predict.stored.reading import mapped, read_leaves
from torchferry._predict.stored.records import narrowed
from torchferry._predict.stored.workspace import Workspace
from torchferry._strategy import Strategy
from torchferry.tree import _spec
from torchferry.tree._paths import LeafError, located


class DiskSink(Sink):
    """One process's view of a result on disk. All ranks of the strategy write one `out`."""

    def __init__(
        self,
        out: PathLike,
        resume: bool,
        tensors: bool,
        blocks: Blocks,
        calibrator: Calibrator,
        strategy: Strategy,
    ) -> None:
        self._place, self._tensors, self._strategy = Workspace(out), tensors, strategy
        self._total = blocks.total
        self._rows = blocks.total or 0
        self._files: dict[str, NpyFile | RaggedFile] = {}
        self._journal: Journal | None = None
        self._is_one_batch = self._is_published = False
        with ExitStack() as stack:
            stack.callback(self._place.release)
            strategy.broadcast(self._place.acquire)
            self._ledger = Ledger(self._place, resume, blocks.total, calibrator, strategy)
            self._stack = stack.pop_all()

    def done(self, block: Block) -> Array | None:
        self._rows = max(self._rows, block.start + len(block.source))
        return self._ledger.check(block)

    def open(self, spec: OutputSpec, example: list[Any]) -> None:
        self._spec, self._tree = spec, schema.describe(example, spec, self._ledger.version)
        self._nodes = schema.leaf_nodes(self._tree)
        if self._place.is_file and self._tree["kind"] != "array":
            kind = "list" if self._tree["kind"] == "values" else self._tree["kind"]
            raise ValueError(
                f"A .npy file holds one array, but the output is a {kind}. "
                "Give out a folder: a path without that ending."
            )

    def write(self, places: Index, leaves: list[Any]) -> None:
        if self._journal is None:
            # A result that comes whole leaves nothing to resume, and so needs no fingerprints.
            self._is_one_batch = count(places) == self._total and self._strategy.world_size == 1
            if not self._is_one_batch:
                leaves = copied(leaves)  # A probe may write into the model's own buffer.
                self._ledger.take_fingerprints()
            self._journal = self._open_files()
        if not count(places):
            return
        for number, (node, leaf) in enumerate(zip(self._nodes, leaves, strict=True)):
            try:
                pairs = zip(schema.stored_nodes(node), schema.encoded(node, leaf), strict=True)
                for stored, rows in pairs:
                    self._files[stored["name"]].write(places, rows)
            except LeafError as error:
                raise error.at(self._spec.name(number)) from None
        if not self._is_one_batch:
            self._journal.record_samples(self._ledger.pop_new_samples())
            self._journal.record_rows(places)

    def _open_files(self) -> Journal:
        self._ledger.begin(self._tree)
        writer = new_writer()
        handles = []
        nodes = schema.stored_nodes(self._tree)
        keep, shared = len(nodes) <= MAX_OPEN, self._strategy.world_size > 1
        for node in nodes:
            file: NpyFile | RaggedFile
            if node["kind"] == "array":
                opened = [RawFile(self._place.result / f"{node['name']}.npy", keep, shared)]
                file = NpyFile(opened[0], node["dtype"], tuple(node["shape"]))
            else:
                file = RaggedFile(self._place.scratch, node["name"], writer, keep, shared)
                opened = file.files
            handles += [self._stack.enter_context(closing(handle)) for handle in opened]
            self._files[node["name"]] = file
            if not file.has_rows(self._ledger.end_of_done):
                raise self._ledger.mismatch("one of its files has been cut short")
            if isinstance(file, RaggedFile):
                file.resume(self._ledger.done)
        sync(self._place.result)
        return Journal(self._place.scratch, writer, handles)

    def finish(self) -> Any:
        """Publish the result, and return it memory-mapped."""
        assert self._journal is not None
        self._journal.close()
        rows = max(self._strategy.all_gather_object(self._rows))
        tree = self._strategy.broadcast(lambda: self._publish(rows))
        out, manifest = self._place.out, {"tree": tree, "rows": rows}
        if self._place.is_file:
            leaves = [mapped(out, self._tensors)]
        else:
            leaves = read_leaves(out, manifest, self._tensors)
        self._strategy.barrier()  # No rank may replace the result before the others have opened it.
        return self._spec.build(leaves)

    def _publish(self, rows: int) -> schema.Node:
        done, _ = read_journals(self._place.scratch)
        if done and done[-1][1] > rows:
            raise self._ledger.mismatch(f"it had more rows than the data's {rows}")
        if not self._is_one_batch and done != ([(0, rows)] if rows else []):
            raise RuntimeError(
                f"Rows are missing from {self._place.folder}. "
                "With several machines, out must be on a folder that they all share."
            )
        for name, file in self._files.items():
            if isinstance(file, NpyFile):
                file.finalize(rows)
            else:
                with located(f"The output stored as {name!r}"):
                    file.finalize(self._place.result, rows)
        nodes = list(self._nodes)
        for number, path in enumerate(_spec.paths(self._spec.tree)):
            if (node := nodes[number])["kind"] == "values":
                taken = schema.stored_nodes({"items": nodes})
                names = schema.Names(other["name"] for other in taken if other is not node)
                nodes[number] = narrowed(self._place, node, path, rows, names)
        tree = schema.tree_node(self._spec.tree, iter(nodes))
        self._place.publish(tree, rows)
        self._is_published = True
        return tree

    def close(self) -> None:
        with self._stack:
            if self._journal is not None:
                with suppress(OSError):  # The error that brought us here says more.
                    self._journal.close()
                if self._strategy.rank == 0 and not self._is_published:
                    with suppress(OSError, RuntimeError):  # The device may be what failed.
                        self._ledger.record_caches()
