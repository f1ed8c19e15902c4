"""Give a finished `values` leaf the form of version 1, text or records, if its rows have one."""

import shutil
from contextlib import ExitStack, closing
from typing import Any

from torchferry._predict.stored import schema
from torchferry._predict.stored.npy import MAX_OPEN
from torchferry._predict.stored.ragged_file import RaggedFile
from torchferry._predict.stored.reading import mapped, read_leaves
from torchferry._predict.stored.values import MARK
from torchferry._predict.stored.workspace import Workspace
from torchferry.tree._paths import LeafError

_CHUNK_ROWS = 256


def narrowed(
    place: Workspace, node: schema.Node, path: tuple[Any, ...], rows: int, names: schema.Names
) -> schema.Node:
    """The node that is published. Only all rows can tell, so no batch size changes it."""
    files = [place.result / f"{node['name']}.{part}.npy" for part in ("values", "offsets")]
    if mapped(files[0]).max(initial=0) < MARK[0]:
        return node | {"kind": "text"}
    (values,) = read_leaves(place.result, {"tree": node, "rows": rows}, False)
    scratch = place.scratch / "records"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    with ExitStack() as stack:
        try:
            records = schema.records_node(values[0], path, names)
            fields = schema.stored_nodes(records)
            columns = [
                stack.enter_context(
                    closing(RaggedFile(scratch, field["name"], 0, keep=len(fields) <= MAX_OPEN))
                )
                for field in fields
            ]
            for start in range(0, rows, _CHUNK_ROWS):
                index = slice(start, min(start + _CHUNK_ROWS, rows))
                parts = schema.encoded(records, values[index], exact=True)
                for column, part in zip(columns, parts, strict=True):
                    column.write(index, part)
        except LeafError:
            return node
        del values
        for file in files:
            file.unlink()
        for column in columns:
            column.finalize(place.result, rows)
    return records
