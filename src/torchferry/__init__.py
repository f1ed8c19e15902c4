"""Run any PyTorch model over any data, on any device."""

import importlib
import typing

__version__ = "0.1.0"

# Names load on first use, so that a pool worker whose task needs no torch never imports it.
_HOMES = {
    "CachedDataset": "_batches.cache",
    "Chunks": "_batches.chunks",
    "cycle": "_batches.cursor",
    "Field": "_batches.fields",
    "prepare_batch": "_batches.fields",
    "find_batch_size": "_batches.find",
    "find_device": "_batches.find",
    "first_leaf": "_batches.find",
    "concat": "_batches.join",
    "stack": "_batches.join",
    "unbatch": "_batches.join",
    "Batches": "_batches.loader",
    "prefetch": "_batches.pipeline",
    "Ragged": "_batches.ragged",
    "Predictor": "_inference.api",
    "predict": "_inference.api",
    "predict_iter": "_inference.api",
    "optimize_for_inference": "_inference.optimize",
    "load_predictions": "_inference.stored",
    "progress_bar": "_progress",
    "evaluate": "_training.evaluate",
    "fit": "_training.fit",
    "optimizer_step": "_training.optimizer",
    "Recipe": "_training.recipe",
    "State": "_training.state",
    "tensor": "_transfer.convert",
    "to_numpy": "_transfer.convert",
    "to_tensor": "_transfer.convert",
    "default_device": "_transfer.devices",
    "set_default_device": "_transfer.devices",
    "detach": "_transfer.move",
    "to_cpu": "_transfer.move",
    "to_device": "_transfer.move",
    "to_float": "_transfer.move",
    "to_half": "_transfer.move",
}

__all__ = [
    "Batches",
    "CachedDataset",
    "Chunks",
    "Field",
    "Predictor",
    "Ragged",
    "Recipe",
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
    "first_leaf",
    "fit",
    "io",
    "load_predictions",
    "models",
    "ops",
    "optimize_for_inference",
    "optimizer_step",
    "parallel",
    "plot",
    "predict",
    "predict_iter",
    "prefetch",
    "prepare_batch",
    "progress_bar",
    "rng",
    "set_default_device",
    "stack",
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
        rng,
        tree,
        typed,
    )
    from torchferry._batches.cache import CachedDataset
    from torchferry._batches.chunks import Chunks
    from torchferry._batches.cursor import cycle
    from torchferry._batches.fields import Field, prepare_batch
    from torchferry._batches.find import find_batch_size, find_device, first_leaf
    from torchferry._batches.join import concat, stack, unbatch
    from torchferry._batches.loader import Batches
    from torchferry._batches.pipeline import prefetch
    from torchferry._batches.ragged import Ragged
    from torchferry._inference.api import Predictor, predict, predict_iter
    from torchferry._inference.optimize import optimize_for_inference
    from torchferry._inference.stored import load_predictions
    from torchferry._progress import progress_bar
    from torchferry._training.evaluate import evaluate
    from torchferry._training.fit import fit
    from torchferry._training.optimizer import optimizer_step
    from torchferry._training.recipe import Recipe
    from torchferry._training.state import State
    from torchferry._transfer.convert import tensor, to_numpy, to_tensor
    from torchferry._transfer.devices import default_device, set_default_device
    from torchferry._transfer.move import detach, to_cpu, to_device, to_float, to_half
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'torchferry' has no attribute {name!r}")
        module = importlib.import_module(f"torchferry.{_HOMES.get(name, name)}")
        globals()[name] = value = getattr(module, name) if name in _HOMES else module
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
