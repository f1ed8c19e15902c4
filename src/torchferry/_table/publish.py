"""Write a table as one file, or as a folder of Parquet parts, and put it in the place of `out`."""

import itertools
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pyarrow as pa

from torchferry._base.files import file_digest, sync
from torchferry._base.messages import option
from torchferry._data.ordered_map import ordered_map
from torchferry._formats.tables import WRITERS
from torchferry._predict.job import Job
from torchferry._store.workspace import Workspace
from torchferry._table.export import Export, Span

FOLDER = "/"

_PART_ROWS = 2**16  # Of data that does not come in row groups.
_PART_NAME = "part-{:07}-ferry.parquet"
_PART_PATTERN = re.compile(r"part-\d+-ferry\.parquet")


def check_folder(out: Path) -> None:
    """Raise if replacing this folder would lose anything but an earlier result."""
    if out.exists() and not out.is_dir():
        raise FileExistsError(f"The file {str(out)!r} is in the way of the folder.")
    if others := [path.name for path in out.glob("*") if not _PART_PATTERN.fullmatch(path.name)]:
        raise FileExistsError(
            f"{out} holds {min(others)!r}, which is not part of a result and would be lost. "
            f"Give {option('out')} a new or empty folder."
        )


def publish(job: Job, export: Export, suffix: str, starts: list[int]) -> bool:
    """Replace `out`, unless it has this content already. Returns whether it was replaced.

    A folder gets a part for each of the rows `starts`. The ranks write them in turn, and a part
    that the earlier result has is linked.
    """
    assert job.saving is not None
    space, strategy, record = job.saving.space, job.strategy, job.earlier.record
    files = {"": (0, job.rows)}
    if suffix == FOLDER:
        bounds = itertools.pairwise([*(starts or range(0, job.rows, _PART_ROWS) or [0]), job.rows])
        files = {_PART_NAME.format(number): span for number, span in enumerate(bounds)}
    own = dict(list(files.items())[strategy.rank :: strategy.world_size])
    # What each file holds, and the file of the earlier result that holds the same.
    contents = {name: export.digest(*span) for name, span in own.items() if job.saving.has_keys}
    finished = sum(part.about["rows"] for part in job.earlier.parts if part.home == space.sidecar)
    earlier = {content: name for name, content in record["contents"].items()}
    twins = {
        name: earlier[content]
        for name, content in contents.items()
        if content in earlier and export.is_among_first(finished, *own[name])
    }
    is_same = len(files) == len(record["contents"]) and all(twins.get(n) == n for n in own)
    if all(strategy.all_gather_object(is_same)):
        strategy.on_rank_zero(lambda: space.keep_out(job.final_record()))
        return False

    sidecar = space.scratch / f"sidecar-{strategy.rank}" if job.saving.has_keys else None
    if suffix == FOLDER:
        space.draft.mkdir(exist_ok=True)
    for name, span in own.items():
        if name in twins:
            with suppress(OSError):  # Some file systems have no links.
                os.link(space.out / twins[name], space.draft / name)
        _write(export, span, space.draft, name, ".parquet" if name else suffix, sidecar)
    if sidecar is not None:
        _complete_sidecar(job, space, sidecar, contents)
    strategy.barrier()

    def replace_out() -> None:
        if suffix == FOLDER:
            check_folder(space.out)
        space.publish()

    strategy.on_rank_zero(replace_out)
    return True


def _write(
    export: Export, span: Span, draft: Path, name: str, suffix: str, sidecar: Path | None
) -> None:
    """Write one file unless it has been linked, and add the keys of its rows to the sidecar."""
    chunks, path = export.chunks(*span), draft / name

    def table_of(chunk: Span) -> pa.Table:
        table, outputs = export.table(*chunk)
        if sidecar is not None and suffix != ".parquet":
            export.record(sidecar, chunk, outputs)
        if chunk != chunks[0] and path.exists():
            sync(path)  # What is written so far, so that the end need not wait for it all.
        return table

    if not path.exists():
        # A writer keeps one core busy, so another joins the next chunk meanwhile.
        with closing(ordered_map(table_of, chunks, ThreadPoolExecutor(1), 1)) as tables:
            WRITERS[suffix](path, export.schema, tables)
    sync(path)
    if sidecar is not None and suffix == ".parquet":  # It holds the outputs exactly.
        for number, chunk in enumerate(chunks):
            export.record(sidecar, chunk, {"file": name, "row_group": number})


def _complete_sidecar(job: Job, space: Workspace, own: Path, contents: dict[str, str]) -> None:
    """Join the ranks' sidecars, and end them with the record of the job and of all its files."""
    strategy, digests = job.strategy, {name: file_digest(space.draft / name) for name in contents}
    for turn in range(strategy.world_size):
        if turn == strategy.rank and own.exists():
            with own.open("rb") as file, space.draft_sidecar.open("ab") as whole:
                shutil.copyfileobj(file, whole)
        strategy.barrier()
    about: dict[str, dict[str, str]] = {"contents": {}, "files": {}}
    for its_contents, its_digests in strategy.all_gather_object((contents, digests)):
        about["contents"] |= its_contents
        about["files"] |= its_digests
    strategy.on_rank_zero(
        lambda: space.write_record(job.final_record() | about, space.draft_sidecar)
    )
