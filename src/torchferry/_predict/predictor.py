"""`Predictor`, and its shortcut for a request that planning would take longer than."""

import dataclasses
import functools
import inspect
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._base.pickling import public_call
from torchferry._batch.fields import Prepare
from torchferry._convert.arrays import from_array
from torchferry._convert.devices import Device, as_device, is_out_of_memory, supported
from torchferry._convert.move import move_and_cast
from torchferry._convert.values import is_values
from torchferry._model.calibration import Calibration
from torchferry._model.caller import Call, Caller
from torchferry._model.modes import EvalMode
from torchferry._model.sizing import PROBE_ROWS
from torchferry._predict.engine import Engine
from torchferry._predict.memory import collect, on_host
from torchferry._predict.options import Options
from torchferry.tasks._task import ModelTask
from torchferry.tree._walk import apply

_MOST_PLANS = 256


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
        self._known: dict[Any, Calibration] = {}
        self._one_batch: dict[Any, int] = {}  # The most rows for which the shortcut will do.
        if inspect.isfunction(model):
            functools.update_wrapper(self, model, updated=())

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Predict. One argument is `predict`'s data; several are the model's inputs."""
        options = self._options
        if options.model is _undecided:
            return self._decorate(*inputs, **named)
        key = None if named or not _allows_shortcut(options) else _signature(inputs)
        if key and 0 < (rows := inputs[0].shape[0]) <= self._one_batch.get(key, 0):
            try:
                return _predict_one_batch(options, inputs, rows)
            except _Unusual:
                pass
        data: Any = _Arguments(inputs) if len(inputs) > 1 and is_values(inputs) else inputs
        if not named:
            data = inputs[0] if len(inputs) == 1 else data
        elif not inputs:
            data = named
        elif options.call or options.prepare or options.has_label:
            raise TypeError("With call, prepare or has_label, give inputs by position or by name.")
        else:
            data = _Arguments(inputs), named
            options = dataclasses.replace(options, call=_call_with_both)
        if len(self._known) + len(self._one_batch) > _MOST_PLANS:
            self._known.clear()
            self._one_batch.clear()
        engine = Engine(options, is_first_call=not self._known)
        blocks = engine.open(data)
        if blocks.indexed is not None and (signature := blocks.indexed.signature()) is not None:
            known = self._known.setdefault((signature, engine.caller.device), Calibration())
            known.same_encoding.check(blocks.indexed.encoding())
            engine.calibrator.calibration = known
        result = collect(engine, blocks)
        if key:
            self._one_batch[key] = _shortcut_rows(engine, blocks.total)
        return result

    def _decorate(self, model: Any) -> "Predictor":
        twin = Predictor(model)
        twin._options = dataclasses.replace(self._options, model=model)
        return twin

    def __get__(self, instance: Any, owner: type | None = None) -> "Predictor":
        """A decorated method predicts with its instance, and keeps a plan only within a call."""
        model = self._options.model
        if instance is None or not inspect.isfunction(model):
            return self
        return self._decorate(model.__get__(instance, owner))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}, "_one_batch": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Plans are left behind: another process may have another device, or another release."""
        vars(self).update(state, _known={}, _one_batch={})

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A decorated function's name now leads to this object, so it is pickled by that name.
        name = vars(self).get("__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        if type(self) is not Predictor:
            return super().__reduce_ex__(protocol)
        options = dict(vars(self._options))
        model = options.pop("model")
        return public_call("Predictor", None if model is _undecided else model, **options)


def _undecided() -> None:
    """Stands in for the model of `@Predictor(...)` until the decorator is applied."""


class _Unusual(Exception):
    """This request needs the full path after all."""


def _signature(inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Equal for plain numeric arrays whose rows are alike. `None` for any other inputs."""
    key = []
    for value in inputs:
        is_array = type(value) is np.ndarray and value.dtype.kind in "biuf"
        if not is_array and not (type(value) is Tensor and value.layout is torch.strided):
            return None
        shape = value.shape
        if not shape or shape[0] != inputs[0].shape[0]:
            return None
        key.append((shape[1:], value.dtype))
    return tuple(key)


def _allows_shortcut(options: Options) -> bool:
    return (
        options.prepare is None
        and options.dtype is None
        and not (options.has_label or options.progress)
    )


def _shortcut_rows(finished: Engine, rows: int | None) -> int:
    """How many rows like these make one batch of plain tensors, with no check due."""
    assert finished.spec is not None
    dtypes = [leaf.dtype for leaf in finished.spec.leaf_specs if leaf.kind != "none"]
    is_plain = type(finished.task) is ModelTask and all(isinstance(d, torch.dtype) for d in dtypes)
    if finished.backoff.limit or not is_plain:
        return 0
    known = finished.calibrator.calibration
    if not known.is_checked:
        return 1 if rows == 1 else 0
    return finished.options.batch_size or (known.sizer() if known.sizer else PROBE_ROWS)


def _predict_one_batch(options: Options, inputs: tuple[Any, ...], rows: int) -> Any:
    """For inputs like some that the full path has checked, and that gave only arrays."""
    caller = Caller(options.model, options.call, as_device(options.device), options.autocast)

    if caller.is_dtype_in_doubt:
        raise _Unusual
    caller.needs_watching = False  # The full path has seen to that.

    def finish(leaf: Any) -> Any:
        if leaf is None:
            return None
        if type(leaf) is not Tensor or leaf.shape[:1] != (rows,):
            raise _Unusual
        return on_host(leaf, options.tensors)

    try:
        with EvalMode(caller.modules), torch.set_grad_enabled(False):
            batch = [_placed(value, caller) for value in inputs]
            output = caller(batch[0] if len(batch) == 1 else tuple(batch))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise _Unusual from None
    return apply(finish, output, name="output")


def _placed(value: Any, caller: Caller) -> Tensor:
    tensor = value.clone() if type(value) is Tensor else from_array(value, copy=True)
    dtype = supported(tensor.dtype, caller.device)
    return move_and_cast(
        tensor, caller.device, caller.floats if caller.floats and dtype.is_floating_point else dtype
    )
