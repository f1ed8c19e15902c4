"""Metrics that are exact over all rows, on any number of ranks."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchferry._batch.collate import concat
from torchferry._batch.placing import copied
from torchferry._convert.move import detach, to_device
from torchferry._train.state import State
from torchferry.dist._gather import exchange_trees
from torchferry.tree._walk import apply


def _is_stateful(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("reset", "update", "compute"))


class Metrics:
    """A callback for one pass. Objects are updated as it goes; functions get all rows last."""

    def __init__(
        self, metrics: Mapping[str, Any] | None, device: torch.device | None, shared: bool
    ) -> None:
        if metrics is not None and not hasattr(metrics, "items"):
            raise TypeError('metrics must map names to metrics: metrics={"accuracy": accuracy}.')
        self.named = dict(metrics.items()) if metrics is not None else {}
        for name, metric in self.named.items():
            if isinstance(metric, type) or not (_is_stateful(metric) or callable(metric)):
                raise TypeError(
                    f"metrics[{name!r}] must be a torchmetrics object or a function of "
                    f"(output, target), not {metric!r}."
                )
            if name == "loss":
                raise ValueError('metrics["loss"] would hide the loss. Give it another name.')
            if isinstance(metric, nn.Module) and device is not None:
                metric.to(device)
        self._objects = list({id(m): m for m in self.named.values() if _is_stateful(m)}.values())
        self._keeps_rows = not all(map(_is_stateful, self.named.values()))
        self._shared = shared
        self._kept: list[Any] = []

    def on_run_start(self, state: State) -> None:
        self._kept = []
        for metric in self._objects:
            metric.reset()

    def update(self, output: Any, target: Any) -> None:
        if not self.named:
            return
        output, target = apply(_widened, (output, target))
        are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
        if are_tensors and target.shape[:1] == (1,) != output.shape[:1]:
            output = output[None]  # The model squeezed a batch of one row.
        for metric in self._objects:
            metric.update(output, target)
        if self._keeps_rows:
            self._kept.append(copied(detach((output, target), cpu=True)))

    def on_epoch_end(self, state: State) -> None:
        rows = None
        if self._keeps_rows:
            shards = exchange_trees(self._kept) if self._shared else [self._kept]
            rows = concat([batch for shard in shards for batch in shard], ragged=True)
            self._kept = []
        for name, metric in self.named.items():
            value = (
                self._computed(metric) if _is_stateful(metric) else _called(metric, *copied(rows))
            )
            items = value.items() if isinstance(value, Mapping) else [(None, value)]
            for key, item in items:
                plain = (
                    item.tolist() if isinstance(item, Tensor | np.ndarray | np.generic) else item
                )
                full_name = name if key is None else f"{name}_{key}"
                if full_name in state.metrics:
                    raise ValueError(
                        f"metrics[{name!r}] would hide another value called {full_name!r}, from "
                        "the loss, the step or a metric. Give one of them another name."
                    )
                state.metrics[full_name] = plain

    def _computed(self, metric: Any) -> Any:
        """torchmetrics gathers its states itself, but gloo cannot if a rank has had no rows."""
        parts: Any = metric.modules() if isinstance(metric, nn.Module) else ()
        before = [(part, part.dist_sync_fn) for part in parts if hasattr(part, "dist_sync_fn")]
        try:
            for part, _ in before:
                part.dist_sync_fn = _from_all_ranks if self._shared else _from_this_rank
            with warnings.catch_warnings():
                if self._shared:
                    warnings.filterwarnings("ignore", message=".*was called before the ``update``")
                return metric.compute()
        finally:
            for part, fn in before:
                part.dist_sync_fn = fn


def _called(metric: Any, output: Any, target: Any) -> Any:
    """scikit-learn and Keras put the truth first. Swapped, most of their scores would be wrong."""
    try:
        first = next(iter(inspect.signature(metric).parameters), None)
    except ValueError:  # A built-in function with no signature.
        first = None
    return metric(target, output) if first in ("y_true", "labels_true") else metric(output, target)


def _widened(leaf: Any) -> Any:
    is_narrow = isinstance(leaf, Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)
    return leaf.float() if is_narrow else leaf


def _from_all_ranks(tensor: Tensor, group: Any = None) -> list[Tensor]:
    parts = exchange_trees(tensor)
    return to_device([part for part in parts if part.shape != (0,)] or parts, tensor.device)


def _from_this_rank(tensor: Tensor, group: Any = None) -> list[Tensor]:
    return [tensor]
