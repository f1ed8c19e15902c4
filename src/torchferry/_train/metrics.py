"""Metrics that are exact over all rows, on any number of ranks."""

import inspect
import warnings
from collections.abc import Callable, Container, Mapping
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from torchferry._batch.placing import copied
from torchferry._convert.arrays import Array
from torchferry._convert.move import detach, to_device
from torchferry._strategy import Strategy
from torchferry._train.broadcast import call_watching, may_broadcast
from torchferry._train.kept_rows import Kept, joined
from torchferry._train.state import State
from torchferry.tree._walk import apply


class StatefulMetric(Protocol):
    """A metric that is updated batch by batch, as those of torchmetrics are."""

    def reset(self) -> object: ...

    def update(self, output: Any, target: Any, /) -> object: ...

    def compute(self) -> Any: ...


Metric = StatefulMetric | Callable[..., Any]


def is_stateful(metric: object) -> TypeGuard[StatefulMetric]:
    return all(hasattr(metric, method) for method in ("reset", "update", "compute"))


class Metrics:
    """An evaluation's metrics. Objects are updated as it goes; functions get all rows last."""

    def __init__(
        self, metrics: Mapping[str, Metric] | None, device: torch.device | None, strategy: Strategy
    ) -> None:
        if metrics is not None and not hasattr(metrics, "items"):
            raise TypeError('metrics must map names to metrics: metrics={"accuracy": accuracy}.')
        self.named: dict[str, Any] = dict(metrics.items()) if metrics is not None else {}
        for name, metric in self.named.items():
            if isinstance(metric, type) or not (is_stateful(metric) or callable(metric)):
                raise TypeError(
                    f"metrics[{name!r}] must be a torchmetrics object or a function of "
                    f"(output, target), not {metric!r}."
                )
            if name == "loss":
                raise ValueError('metrics["loss"] would hide the loss. Give it another name.')
            if isinstance(metric, nn.Module) and device is not None:
                metric.to(device)
        self.objects = list({id(m): m for m in self.named.values() if is_stateful(m)}.values())
        self._keeps_rows = not all(map(is_stateful, self.named.values()))
        self._strategy = strategy
        self.kept: list[Kept] = []

    def on_run_start(self, state: State) -> None:
        self.reset()

    def reset(self) -> None:
        self.kept = []
        for metric in self.objects:
            metric.reset()

    def update(
        self, output: Any, target: Any, rows: int | None = None, places: Array | None = None
    ) -> None:
        if not self.named:
            return
        output, target = apply(_widened, (output, target))
        are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
        if are_tensors and target.shape[:1] == (1,) != output.shape[:1]:
            output = output[None]  # The model squeezed a batch of one row.
        for metric in self.objects:
            metric.update(output, target)
        if self._keeps_rows:
            output, target = copied(detach((output, target), cpu=True))
            self.kept.append(Kept(output, target, rows, places))

    def update_from(self, results: Any, rows: int) -> Any:
        """Take "output" and "target" out of what a user's step returned, if there are metrics."""
        if not self.named:
            return results
        self.update(*output_and_target(results), rows)
        return {key: value for key, value in results.items() if key not in ("output", "target")}

    def on_epoch_end(self, state: State) -> None:
        state.metrics.update(self.compute(state.metrics))
        self.kept = []

    def compute(self, taken: Container[str]) -> dict[str, Any]:
        """The values so far, under names that are not `taken`. Every rank calls this."""
        values: dict[str, Any] = {}
        rows = self._all_rows() if self._keeps_rows else None
        for name, metric in self.named.items():
            value = (
                self._computed(metric)
                if is_stateful(metric)
                else _called(name, metric, *copied(rows))
            )
            items = value.items() if isinstance(value, Mapping) else [(None, value)]
            for key, item in items:
                plain = (
                    item.tolist() if isinstance(item, Tensor | np.ndarray | np.generic) else item
                )
                full_name = name if key is None else f"{name}_{key}"
                if full_name in taken or full_name in values:
                    raise ValueError(
                        f"metrics[{name!r}] would hide another value called {full_name!r}, from "
                        "the loss, the step or a metric. Give one of them another name."
                    )
                values[full_name] = plain
        return values

    def _all_rows(self) -> tuple[Any, Any]:
        return joined([batch for shard in self._strategy.all_gather(self.kept) for batch in shard])

    def _gather(self, tensor: Tensor, group: object = None) -> list[Tensor]:
        parts = self._strategy.all_gather(tensor)
        return to_device([part for part in parts if part.shape != (0,)] or parts, tensor.device)

    def _computed(self, metric: StatefulMetric) -> Any:
        """torchmetrics gathers its states itself, but gloo cannot if a rank has had no rows."""
        parts: Any = metric.modules() if isinstance(metric, nn.Module) else ()
        before = [(part, part.dist_sync_fn) for part in parts if hasattr(part, "dist_sync_fn")]
        try:
            for part, _ in before:
                part.dist_sync_fn = self._gather
            with warnings.catch_warnings():
                if self._strategy.world_size > 1:
                    warnings.filterwarnings("ignore", message=".*was called before the ``update``")
                return metric.compute()
        finally:
            for part, fn in before:
                part.dist_sync_fn = fn


def output_and_target(results: object) -> tuple[Any, Any]:
    if not isinstance(results, Mapping) or not results.keys() >= {"output", "target"}:
        found = list(results) if isinstance(results, Mapping) else type(results).__name__
        raise ValueError(
            f'For metrics, step must return a dict with "output" and "target", but gave {found}.'
        )
    return results["output"], results["target"]


def _called(name: str, metric: Callable[..., Any], output: Any, target: Any) -> Any:
    """scikit-learn and Keras put the truth first. Swapped, most of their scores would be wrong."""
    try:
        first = next(iter(inspect.signature(metric).parameters), None)
    except ValueError:  # A built-in function with no signature.
        first = None
    if first in ("y_true", "labels_true"):
        return metric(target, output)
    if may_broadcast(output, target):
        return call_watching(metric, f"metrics[{name!r}]", output, target)
    return metric(output, target)


def _widened(leaf: Any) -> Any:
    is_narrow = isinstance(leaf, Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)
    return leaf.float() if is_narrow else leaf
