"""Run any PyTorch model over any data, on any device."""

import importlib
import typing

from torchferry._base import pickling as _pickling

__version__ = "0.1.0"

_pickling.register_old_modules()

# Names load on first use, so that a pool worker whose task needs no torch never imports it.
_MODULES = "autograd callbacks dist io models ops parallel plot read rng tasks tree typed"
_NAMES = {
    "_batch.chunks": "Chunks",
    "_batch.collate": "concat find_batch_size find_device first_leaf stack unbatch",
    "_batch.fields": "Field prepare_batch",
    "_batch.ragged": "Ragged",
    "_batch.rows": "Rows",
    "_convert.devices": "default_device set_default_device",
    "_convert.move": "detach to_cpu to_device to_float to_half",
    "_convert.tensors": "tensor to_numpy to_tensor",
    "_data.batches": "Batches",
    "_data.cache": "CachedDataset",
    "_data.pipeline": "prefetch",
    "_data.resume": "cycle",
    "_finetune.api": "finetune",
    "_finetune.report": "report",
    "_optimize": "optimize_for_inference",
    "_predict.api": "predict predict_iter",
    "_predict.predictor": "Predictor",
    "_progress": "progress_bar",
    "_store.reading": "load_predictions",
    "_table.api": "predict_table",
    "_train.evaluate": "evaluate",
    "_train.find_lr": "find_lr",
    "_train.fit": "fit",
    "_train.optimizer": "optimizer_step",
    "_train.recipe": "Recipe",
    "_train.state": "State",
    "callbacks._weights": "load_weights",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

if typing.TYPE_CHECKING:  # The same names. `as` tells a type checker that each is public.
    from torchferry import autograd as autograd
    from torchferry import callbacks as callbacks
    from torchferry import dist as dist
    from torchferry import io as io
    from torchferry import models as models
    from torchferry import ops as ops
    from torchferry import parallel as parallel
    from torchferry import plot as plot
    from torchferry import read as read
    from torchferry import rng as rng
    from torchferry import tasks as tasks
    from torchferry import tree as tree
    from torchferry import typed as typed
    from torchferry._batch.chunks import Chunks as Chunks
    from torchferry._batch.collate import concat as concat
    from torchferry._batch.collate import find_batch_size as find_batch_size
    from torchferry._batch.collate import find_device as find_device
    from torchferry._batch.collate import first_leaf as first_leaf
    from torchferry._batch.collate import stack as stack
    from torchferry._batch.collate import unbatch as unbatch
    from torchferry._batch.fields import Field as Field
    from torchferry._batch.fields import prepare_batch as prepare_batch
    from torchferry._batch.ragged import Ragged as Ragged
    from torchferry._batch.rows import Rows as Rows
    from torchferry._convert.devices import default_device as default_device
    from torchferry._convert.devices import set_default_device as set_default_device
    from torchferry._convert.move import detach as detach
    from torchferry._convert.move import to_cpu as to_cpu
    from torchferry._convert.move import to_device as to_device
    from torchferry._convert.move import to_float as to_float
    from torchferry._convert.move import to_half as to_half
    from torchferry._convert.tensors import tensor as tensor
    from torchferry._convert.tensors import to_numpy as to_numpy
    from torchferry._convert.tensors import to_tensor as to_tensor
    from torchferry._data.batches import Batches as Batches
    from torchferry._data.cache import CachedDataset as CachedDataset
    from torchferry._data.pipeline import prefetch as prefetch
    from torchferry._data.resume import cycle as cycle
    from torchferry._finetune.api import finetune as finetune
    from torchferry._finetune.report import report as report
    from torchferry._optimize import optimize_for_inference as optimize_for_inference
    from torchferry._predict.api import predict as predict
    from torchferry._predict.api import predict_iter as predict_iter
    from torchferry._predict.predictor import Predictor as Predictor
    from torchferry._progress import progress_bar as progress_bar
    from torchferry._store.reading import load_predictions as load_predictions
    from torchferry._table.api import predict_table as predict_table
    from torchferry._train.evaluate import evaluate as evaluate
    from torchferry._train.find_lr import find_lr as find_lr
    from torchferry._train.fit import fit as fit
    from torchferry._train.optimizer import optimizer_step as optimizer_step
    from torchferry._train.recipe import Recipe as Recipe
    from torchferry._train.state import State as State
    from torchferry.callbacks._weights import load_weights as load_weights
else:
    __all__ = sorted([*_HOMES, *_MODULES.split()])

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'torchferry' has no attribute {name!r}")
        module = importlib.import_module(f"torchferry.{_HOMES.get(name, name)}")
        globals()[name] = value = getattr(module, name) if name in _HOMES else module
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
