"""`--optimize`: rank 0 chooses the steps, and the other ranks and a rerun take the same."""

import itertools
from typing import Any

import numpy as np
from torch import nn

from torchferry._cli.messages import say
from torchferry._data.source import BatchRef
from torchferry._model.probe import probe_context
from torchferry._optimize import optimize_for_inference, with_steps
from torchferry._predict.engine import Engine
from torchferry._predict.options import Options
from torchferry._strategy import Strategy
from torchferry._table.inputs import TableInput
from torchferry._table.run import TableOptions
from torchferry.tasks._library import library_task

_EXAMPLE_ROWS, _ROWS_TRIED = 16, 1000


def optimized(
    options: Options,
    data: Any,
    job: TableOptions,
    tolerance: float | None,
    earlier: dict[str, Any],
    strategy: Strategy,
) -> Any:
    """Return the fast model. `earlier` has the notes of the run that is resumed."""
    model = fast = options.model
    if options.call is not None or not (isinstance(model, nn.Module) or library_task(model)):
        raise TypeError(
            "--optimize needs MODEL to be a module, a task, or a Predictor of a module without "
            "call=. Put a function's work in the forward method of a module."
        )
    if (example := _example(options, data, job)) is None:
        return model  # The job itself will say why no row works.

    def choose_steps() -> Any:
        nonlocal fast
        if "steps" in earlier and earlier["tolerance"] == tolerance:
            return tuple(earlier["steps"])  # Another search might choose other ones.
        fast = optimize_for_inference(model, example, tolerance=tolerance)
        for line in fast.report.splitlines():
            say(line)
        return fast.steps

    steps = strategy.on_rank_zero(choose_steps)
    return with_steps(model, example, steps, tolerance) if fast is model else fast


def _example(options: Options, data: Any, job: TableOptions) -> Any:
    """The first rows that work, as the model gets them."""
    engine = Engine(options)
    block = next(TableInput(data, job.inputs, job.keep, engine).blocks(), None)
    if block is None:
        return None

    def works(row: int) -> bool:
        try:
            engine.forward(engine.pipeline.load(BatchRef(block.source, slice(row, row + 1))))
        except Exception:
            return False
        return not any(is_missing[row] for is_missing in block.missing.values())

    with probe_context():
        working = filter(works, range(min(len(block.source), _ROWS_TRIED)))
        rows = np.array(list(itertools.islice(working, _EXAMPLE_ROWS)))
        return engine.pipeline.load(BatchRef(block.source, rows))[0] if len(rows) else None
