"""Callbacks for `fit` and `Recipe`.

A callback is any object with some of `on_run_start`, `on_epoch_start`, `on_batch_start`,
`on_batch_end`, `on_epoch_end` and `on_run_end`, each of which takes the state. One that has a
`state_dict` is saved in checkpoints. `every_steps=None` means each epoch.
"""

from torchferry._train.periodic import Call, Evaluate
from torchferry.callbacks._checkpoint import Checkpoint
from torchferry.callbacks._ema import EMA
from torchferry.callbacks._logs import CSVLogger, Log, TensorBoard
from torchferry.callbacks._metrics import Average, Metrics, Throughput
from torchferry.callbacks._schedule import Schedule
from torchferry.callbacks._stopping import EarlyStopping
from torchferry.callbacks._unfreeze import Unfreeze

__all__ = [
    "EMA",
    "Average",
    "CSVLogger",
    "Call",
    "Checkpoint",
    "EarlyStopping",
    "Evaluate",
    "Log",
    "Metrics",
    "Schedule",
    "TensorBoard",
    "Throughput",
    "Unfreeze",
]
