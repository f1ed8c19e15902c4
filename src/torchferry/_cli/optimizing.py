"""`--optimize`: rank 0 chooses the steps, and the other ranks and a rerun take the same."""

import copy
from typing import Any

from torch import nn

from torchferry._cli.messages import say
from torchferry._model.adapters import foreign_model
from torchferry._optimize.api import optimize_for_inference, with_steps
from torchferry._optimize.module import Optimized
from torchferry._optimize.steps import Steps
from torchferry._predict.engine import Prediction
from torchferry._predict.options import Options
from torchferry._strategy import Strategy
from torchferry._table.api import TableJob
from torchferry._table.inputs import open_table

_EXAMPLE_ROWS, _ROWS_TRIED = 16, 1000


def optimized(
    options: Options,
    data: Any,
    job: TableJob,
    tolerance: float | None,
    earlier: Steps | None,
    strategy: Strategy,
) -> Options:
    """The options with the fast model. `earlier` has the steps of the run that is resumed."""
    model = options.model
    if options.call is not None or not (isinstance(model, nn.Module) or foreign_model(model)):
        raise TypeError(
            "--optimize needs MODEL to be a module, a task, or a Predictor of a module without "
            "call=. Put a function's work in the forward method of a module."
        )
    if (example := _example(options, data, job)) is None:
        return options  # The job itself will say why no row works.
    found: list[Optimized] = []

    def search() -> Steps:
        found.append(optimize_for_inference(model, example, tolerance=tolerance))
        for line in found[0].report.splitlines():
            say(line)
        return found[0].steps

    steps = strategy.broadcast(search) if earlier is None else earlier
    options = copy.copy(options)
    options.model = found[0] if found else with_steps(model, example, steps, tolerance)
    return options


def _example(options: Options, data: Any, job: TableJob) -> Any:
    """The first rows that work, as the model gets them."""
    table = open_table(data, job.inputs, job.keep, options.prepare is not None, ranks=1)
    prediction = Prediction(table.data, options)
    if (block := next(iter(prediction.blocks), None)) is None:
        return None
    gaps = table.missing(block).values()
    rows = range(min(len(block.source), _ROWS_TRIED))
    present = [row for row in rows if not any(is_missing[row] for is_missing in gaps)]
    return prediction.calibrator.working_batch(block.source, present, _EXAMPLE_ROWS)
