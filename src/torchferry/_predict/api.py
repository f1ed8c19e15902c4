"""`predict`, `predict_iter` and `Predictor`."""

import copy
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torchferry._base.files import PathLike
from torchferry._convert.devices import Device
from torchferry._convert.values import is_values
from torchferry._model.caller import Call, Prepare, read_model
from torchferry._predict import predictor as shortcut
from torchferry._predict.engine import Knowledge, Prediction
from torchferry._predict.options import Options

_MOST_PLANS = 256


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
    resume: bool = False,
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
        resume: Compute only the rows of `out` that a killed run left undone.
        tensors: Return CPU tensors.
        distributed: Under `torchrun`, share the rows out. Every rank gets the whole result.
        progress: `None` shows progress once the work has taken a second.
    """
    if resume and out is None:
        raise ValueError("resume=True continues a result on disk, so it needs out=.")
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
    prediction = Prediction(data, options, distributed)
    return prediction.whole() if out is None else prediction.to_disk(out, resume)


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
    return Prediction(data, options).pieces()


class _Arguments(tuple[Any, ...]):
    """Several inputs. Numbers, or tuples of them, would be one column in a plain tuple."""


def _call_with_both(model: Any, inputs: Any) -> Any:
    return model(*inputs[0], **inputs[1])


class Predictor:
    """A model and the options of `predict_iter`, as a picklable function of arrays.

    It probes the model once for each shape of row, and keeps the plan. It also serves as a
    decorator, with or without options.

    >>> @Predictor(batch_size=2)
    ... def add(a, b):
    ...     return a + b
    >>> add([1, 2, 3], [10, 20, 30])
    array([11, 22, 33])
    """

    def __init__(
        self,
        model: Any = None,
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
    ) -> None:
        self._options = Options(
            _undecided if model is None else model,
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
        self._known: dict[Any, Knowledge] = {}
        self._one_batch: dict[Any, int] = {}  # The most rows for which the shortcut will do.
        if inspect.isfunction(model):
            functools.update_wrapper(self, model, updated=())

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Predict. One argument is `predict`'s data; several are the model's inputs."""
        options = self._options
        if options.model is _undecided:
            return self._decorate(*inputs, **named)
        key = None if named or not shortcut.applies(options) else shortcut.signature(inputs)
        if key and 0 < (rows := inputs[0].shape[0]) <= self._one_batch.get(key, 0):
            try:
                return shortcut.predict_one_batch(options, inputs, rows)
            except shortcut.Unusual:
                pass
        data: Any = _Arguments(inputs) if len(inputs) > 1 and is_values(inputs) else inputs
        if not named:
            data = inputs[0] if len(inputs) == 1 else data
        elif not inputs:
            data = named
        elif options.call or options.prepare or options.has_label:
            raise TypeError("With call, prepare or has_label, give inputs by position or by name.")
        else:
            data, options = (_Arguments(inputs), named), copy.copy(options)
            options.call = _call_with_both
        if len(self._known) + len(self._one_batch) > _MOST_PLANS:
            self._known.clear()
            self._one_batch.clear()
        prediction = Prediction(data, options, known=self._known)
        result = prediction.whole()
        if key:
            self._one_batch[key] = prediction.plain_rows()
        return result

    def _decorate(self, model: Any) -> "Predictor":
        twin = Predictor(model)
        twin._options = copy.copy(self._options)
        twin._options.model = read_model(model, self._options.call)
        return twin

    def __get__(self, instance: Any, owner: type | None = None) -> "Predictor":
        """A decorated method predicts with its instance, and keeps a plan only within a call."""
        model = self._options.model
        if instance is None or not inspect.isfunction(model):
            return self
        return self._decorate(model.__get__(instance, owner))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A decorated function's name now leads to this object, so it is pickled by that name.
        name = vars(self).get("__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return super().__reduce_ex__(protocol)


def _undecided() -> None:
    """Stands in for the model of `@Predictor(...)` until the decorator is applied."""
