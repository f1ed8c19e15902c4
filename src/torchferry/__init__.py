"""Run any PyTorch model over any data, on any device."""

import importlib
import typing

from torchferry import _compat

__version__ = "0.1.0"

_compat.register_old_modules()

# Names load on first use, so that a pool worker whose task needs no torch never imports it.
_HOMES = {
    "CachedDataset": "_data.cache",
    "Chunks": "_batch.chunks",
    "cycle": "_data.loaders",
    "Field": "_batch.fields",
    "prepare_batch": "_batch.fields",
    "find_batch_size": "_batch.collate",
    "find_device": "_batch.collate",
    "first_leaf": "_batch.collate",
    "concat": "_batch.collate",
    "stack": "_batch.collate",
    "unbatch": "_batch.collate",
    "Batches": "_data.batches",
    "prefetch": "_data.loaders",
    "Ragged": "_batch.ragged",
    "Rows": "_batch.rows",
    "Predictor": "_predict.predictor",
    "predict": "_predict.api",
    "predict_iter": "_predict.api",
    "predict_table": "_table.api",
    "optimize_for_inference": "_optimize",
    "load_predictions": "_store.reading",
    "progress_bar": "_progress",
    "evaluate": "_train.evaluate",
    "fit": "_train.fit",
    "finetune": "_finetune.api",
    "report": "_finetune.report",
    "find_lr": "_train.find_lr",
    "load_weights": "callbacks._weights",
    "optimizer_step": "_train.optimizer",
    "Recipe": "_train.recipe",
    "State": "_train.state",
    "tensor": "_convert.tensors",
    "to_numpy": "_convert.tensors",
    "to_tensor": "_convert.tensors",
    "default_device": "_convert.devices",
    "set_default_device": "_convert.devices",
    "detach": "_convert.move",
    "to_cpu": "_convert.move",
    "to_device": "_convert.move",
    "to_float": "_convert.move",
    "to_half": "_convert.move",
}

__all__ = [
    "Batches",
    "CachedDataset",
    "Chunks",
    "Field",
    "Predictor",
    "Ragged",
    "Recipe",
    "Rows",
    "State",
    "autograd",
    "callbacks",
    "concat",
    "cycle",
    "default_device",
    "detach",
    "dist",
    "evaluate",
    "find_batch_size",
    "find_device",
    "find_lr",
    "finetune",
    "first_leaf",
    "fit",
    "io",
    "load_predictions",
    "load_weights",
    "models",
    "ops",
    "optimize_for_inference",
    "optimizer_step",
    "parallel",
    "plot",
    "predict",
    "predict_iter",
    "predict_table",
    "prefetch",
    "prepare_batch",
    "progress_bar",
    "read",
    "report",
    "rng",
    "set_default_device",
    "stack",
    "tasks",
    "tensor",
    "to_cpu",
    "to_device",
    "to_float",
    "to_half",
    "to_numpy",
    "to_tensor",
    "tree",
    "typed",
    "unbatch",
]

if typing.TYPE_CHECKING:
    from torchferry import (
        autograd,
        callbacks,
        dist,
        io,
        models,
        ops,
        parallel,
        plot,
        read,
        rng,
        tasks,
        tree,
        typed,
    )
    from torchferry._batch.chunks import Chunks
    from torchferry._batch.collate import (
        concat,
        find_batch_size,
        find_device,
        first_leaf,
        stack,
        unbatch,
    )
    from torchferry._batch.fields import Field, prepare_batch
    from torchferry._batch.ragged import Ragged
    from torchferry._batch.rows import Rows
    from torchferry._convert.devices import default_device, set_default_device
    from torchferry._convert.move import detach, to_cpu, to_device, to_float, to_half
    from torchferry._convert.tensors import tensor, to_numpy, to_tensor
    from torchferry._data.batches import Batches
    from torchferry._data.cache import CachedDataset
    from torchferry._data.loaders import cycle, prefetch
    from torchferry._finetune.api import finetune
    from torchferry._finetune.report import report
    from torchferry._optimize import optimize_for_inference
    from torchferry._predict.api import predict, predict_iter
    from torchferry._predict.predictor import Predictor
    from torchferry._progress import progress_bar
    from torchferry._store.reading import load_predictions
    from torchferry._table.api import predict_table
    from torchferry._train.evaluate import evaluate
    from torchferry._train.find_lr import find_lr
    from torchferry._train.fit import fit
    from torchferry._train.optimizer import optimizer_step
    from torchferry._train.recipe import Recipe
    from torchferry._train.state import State
    from torchferry.callbacks._weights import load_weights
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'torchferry' has no attribute {name!r}")
        module = importlib.import_module(f"torchferry.{_HOMES.get(name, name)}")
        globals()[name] = value = getattr(module, name) if name in _HOMES else module
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
