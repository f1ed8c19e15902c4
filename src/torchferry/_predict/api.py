"""`predict` and `predict_iter`."""

from collections.abc import Iterator
from typing import Any, Literal

from torchferry._base.files import PathLike
from torchferry._batch.fields import Prepare
from torchferry._convert.devices import Device
from torchferry._model.caller import Call
from torchferry._predict.engine import Engine
from torchferry._predict.memory import collect, in_order
from torchferry._predict.options import Options
from torchferry._strategy import choose_strategy


def predict(
    model: Any,
    data: Any,
    *,
    batch_size: int | None = None,
    device: Device = None,
    dtype: Any = None,
    has_label: bool = False,
    prepare: Prepare | None = None,
    call: Call | None = None,
    autocast: Any = None,
    threads: int = 1,
    out: PathLike | None = None,
    resume: bool | Literal["force"] = False,
    tensors: bool = False,
    distributed: bool = False,
    progress: bool | None = None,
) -> Any:
    """Run a model over all rows, in eval mode and without gradients.

    The result has the structure of the model's output, with each leaf joined over all rows, in
    input order, as NumPy arrays.

    >>> import numpy as np, torch
    >>> predict(torch.nn.Linear(3, 2), np.ones((1000, 3))).shape
    (1000, 2)

    Args:
        model: A module, or any function of tensors.
        data: Columns, a map-style Dataset, a DataLoader or another iterable of batches.
        batch_size: Rows in a batch. `None` picks a size from the memory that a probe call takes.
        device: Moves the model there first. By default, inputs go to where the model is.
        dtype: The inputs' dtype, or a tree of them. By default floats take that of the weights.
        has_label: The first item of a batch feeds the model; the result is `(output, *others)`.
        prepare: Reshapes or tokenizes each batch on the host.
        call: `call(model, inputs)` replaces the rule that spreads tuples and mappings.
        autocast: `"bfloat16"` or `"float16"`, for mixed precision.
        threads: Batches to run at once. The model and `prepare` must be thread-safe.
        out: A `.npy` path, or a folder for a tree. The result is then memory-mapped.
        resume: Compute only the rows of `out` that a killed run left undone. `"force"` keeps its
            rows although the model or its options have changed.
        tensors: Return CPU tensors.
        distributed: Under `torchrun`, share the rows out. Every rank gets the whole result.
        progress: `None` shows progress once the work has taken a second.
    """
    options = Options(
        model,
        batch_size=batch_size,
        device=device,
        dtype=dtype,
        has_label=has_label,
        prepare=prepare,
        call=call,
        autocast=autocast,
        threads=threads,
        tensors=tensors,
        progress=progress,
    )
    engine = Engine(options, choose_strategy(distributed, is_patient=True))
    if out is None and resume is False:
        return collect(engine, engine.open(data))
    from torchferry._predict.saved import predict_to_disk

    return predict_to_disk(engine, data, out, resume)


def predict_iter(
    model: Any,
    data: Any,
    *,
    batch_size: int | None = None,
    device: Device = None,
    dtype: Any = None,
    has_label: bool = False,
    prepare: Prepare | None = None,
    call: Call | None = None,
    autocast: Any = None,
    threads: int = 1,
    tensors: bool = False,
    progress: bool | None = None,
) -> Iterator[Any]:
    """Like `predict`, but yield results batch by batch, in input order and in bounded memory.

    Rows that are sorted by length come a window at a time. Between results the model is in its
    own mode, and gradients are as the caller set them.

    >>> [part.tolist() for part in predict_iter(lambda x: 2 * x, [1, 2, 3], batch_size=2)]
    [[2, 4], [6]]
    """
    options = Options(
        model,
        batch_size=batch_size,
        device=device,
        dtype=dtype,
        has_label=has_label,
        prepare=prepare,
        call=call,
        autocast=autocast,
        threads=threads,
        tensors=tensors,
        progress=progress,
    )
    engine = Engine(options)
    return in_order(engine, engine.open(data))
