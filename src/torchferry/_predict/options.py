"""The options of a prediction, checked when they are given."""

from dataclasses import dataclass
from typing import Any

from torchferry._base.options import check_callable, check_integer, optional_integer
from torchferry._batch.fields import Prepare
from torchferry._convert.devices import Device, as_device
from torchferry._convert.dtypes import parse_dtypes
from torchferry._model.caller import Call, check_model, parse_autocast


@dataclass
class Options:
    """The arguments that `predict`, `predict_iter`, `predict_table` and `Predictor` share."""

    model: Any
    batch_size: int | None = None
    device: Device = None  # As it was spelt: "auto" may mean another where this is unpickled.
    dtype: Any = None
    has_label: bool = False
    prepare: Prepare | None = None
    call: Call | None = None
    autocast: Any = None
    threads: int = 1
    tensors: bool = False
    progress: bool | None = None

    def __post_init__(self) -> None:
        as_device(self.device)
        check_callable(prepare=self.prepare)
        self.model = check_model(self.model, self.call)
        self.batch_size = optional_integer("batch_size", self.batch_size)
        self.dtype = parse_dtypes(self.dtype)
        self.autocast = parse_autocast(self.autocast)
        self.threads = check_integer("threads", self.threads)
