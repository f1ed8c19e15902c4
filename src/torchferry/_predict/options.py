"""The options of a prediction, checked when they are given."""

from typing import Any

from torchferry._base.options import check_integer, optional_integer
from torchferry._batch.fields import Prepare
from torchferry._convert.devices import Device, as_device
from torchferry._convert.dtypes import parse_dtypes
from torchferry._model.caller import Call, read_autocast, read_model, read_prepare


class Options:
    """The arguments that `predict`, `predict_iter` and `Predictor` share."""

    def __init__(
        self,
        model: Any,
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
        self.model, self.call = read_model(model, call), call
        self.batch_size = optional_integer("batch_size", batch_size)
        as_device(device)
        self.device = device  # As it was spelt: "auto" may mean another where this is unpickled.
        self.dtype = parse_dtypes(dtype)
        self.prepare = read_prepare(prepare)
        self.autocast = read_autocast(autocast)
        self.threads = check_integer("threads", threads)
        self.has_label, self.tensors, self.progress = has_label, tensors, progress
