"""`predict(out=)`: run a prediction into `.npy` files, and map them."""

from pathlib import Path
from typing import Any

import numpy as np

from torchferry._batch.ragged import Ragged
from torchferry._convert.values import is_values
from torchferry._predict.arrays import ArrayResult, check_out
from torchferry._predict.engine import Engine, Result
from torchferry._predict.job import Job
from torchferry._predict.legacy import OldWork, read_arrays
from torchferry._store.earlier import Resume, Saving, check_resume
from torchferry._store.manifest import Node
from torchferry._store.reading import mapped, read_leaves
from torchferry._store.workspace import Workspace
from torchferry.tree import _spec


def predict_to_disk(engine: Engine, data: Any, out: Any, resume: Resume) -> Any:
    check_resume(resume, out)
    check_out(out)
    space, is_file = Workspace(out), Path(out).suffix == ".npy"
    _check_is_not_read(data, space.out)
    saving = Saving(space, resume, engine.options.progress)
    blocks, strategy = engine.open(data), engine.strategy
    kind = ArrayResult(space, is_file, is_shared=strategy.world_size > 1)
    old_work = OldWork.find(saving, blocks.total, read_arrays)

    with Job(engine, kind, saving, blocks.about_data, old_work) as job:
        kind.spare(job.earlier.parts)
        stored_forms = {part.about["forms"][0] for part in job.earlier.parts}

        def keep(result: Result) -> None:
            assert engine.spec is not None
            (outputs,) = kind.outputs_of(engine.spec, result)
            if stored_forms - {outputs.form}:
                raise saving.refusal("the output has other keys, shapes or dtypes", may_force=False)
            job.store.put(outputs)

        def publish() -> Node:
            tree = kind.export(job.store, entries, None if job.rows else empty)
            check_out(out)
            space.publish()
            return tree

        entries, empty = job.compute(blocks, blocks.expected, keep), None
        if engine.spec is None:  # No row was computed here, and the result needs its classes.
            no_rows = engine.empty_result()
            assert engine.spec is not None
            (empty,) = kind.outputs_of(engine.spec, no_rows)
        strategy.barrier()  # Publishing removes the logs, which the other ranks may be reading.
        manifest = {"tree": strategy.on_rank_zero(publish), "rows": job.rows}
        tensors = engine.options.tensors
        leaves = (
            [mapped(space.out, tensors)] if is_file else read_leaves(space.out, manifest, tensors)
        )
        strategy.barrier()  # No rank may replace the result before the others have opened it.
    return engine.spec.build(leaves)


def _check_is_not_read(data: Any, out: Path) -> None:
    for leaf in _spec.split(data, is_values)[0]:
        array = leaf.values if isinstance(leaf, Ragged) else leaf
        while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
            array = array.base
        name = array.filename if isinstance(array, np.memmap) else None
        if name is not None and Path(name).resolve().is_relative_to(out):
            raise ValueError(f"out would replace {name}, which is an input. Give it another path.")
