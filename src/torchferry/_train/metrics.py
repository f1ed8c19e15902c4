"""Metrics that are exact over all rows, on any number of ranks."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from torchferry._batch.collate import concat
from torchferry._batch.index import take
from torchferry._batch.placing import copied
from torchferry._batch.ragged import Ragged
from torchferry._batch.rows import count_rows, is_joined_list, is_leaf, rows_in
from torchferry._convert.arrays import Array
from torchferry._convert.move import detach, to_device
from torchferry._convert.values import is_values
from torchferry._strategy import ALONE, Strategy
from torchferry._train.epochs import MicroBatch
from torchferry._train.state import State
from torchferry._train.supervised import BroadcastGuard, may_broadcast
from torchferry.tree import _spec
from torchferry.tree._walk import apply


class StatefulMetric(Protocol):
    """A metric that is updated batch by batch, as those of torchmetrics are."""

    def reset(self) -> object: ...

    def update(self, output: Any, target: Any, /) -> object: ...

    def compute(self) -> Any: ...


Metric = StatefulMetric | Callable[..., Any]


def is_stateful(metric: object) -> TypeGuard[StatefulMetric]:
    return all(hasattr(metric, method) for method in ("reset", "update", "compute"))


class Kept(NamedTuple):
    """One batch that metric functions wait for, with the row indices that it had before sorting."""

    output: Any
    target: Any
    rows: int | None = None
    row_indices: Array | None = None


class Metrics:
    """The metrics of one epoch. Objects are updated as it goes, and functions get all rows last.

    As a callback of an evaluation's loop, it reports them at the epoch's end.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric] | None,
        device: torch.device | None = None,
        strategy: Strategy = ALONE,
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
        self, output: Any, target: Any, batch: MicroBatch | None = None, order: Array | None = None
    ) -> None:
        """Take in one batch. `order` has the indices that its rows had before sorting."""
        if not self.named:
            return
        if self._keeps_rows and batch is not None and batch.is_time_first:
            raise ValueError(
                "The batches have their rows on axis 1, but a metric function gets them joined "
                "along axis 0. Put the rows first, or use a metric object, as of torchmetrics."
            )
        output, target = apply(_widened, (output, target))
        are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
        if are_tensors and target.shape[:1] == (1,) != output.shape[:1]:
            output = output[None]  # The model squeezed a batch of one row.
        for metric in self.objects:
            metric.update(output, target)
        if self._keeps_rows:
            output, target = copied(detach((output, target), cpu=True))
            self.kept.append(Kept(output, target, batch.rows if batch else None, order))

    def on_epoch_end(self, state: State) -> None:
        state.metrics.update(self.compute(state.metrics))
        self.kept = []

    def compute(self, taken: Container[str]) -> dict[str, Any]:
        """Return the values so far, under names that are not `taken`. Every rank calls this."""
        values: dict[str, Any] = {}
        rows = None
        if self._keeps_rows:
            rows = _join([batch for kept in self._strategy.all_gather(self.kept) for batch in kept])
        for name, metric in self.named.items():
            if is_stateful(metric):
                value = self._compute_object(metric)
            else:
                value = _call_function(name, metric, *copied(rows))
            for key, item in value.items() if isinstance(value, Mapping) else [(None, value)]:
                full_name = name if key is None else f"{name}_{key}"
                if full_name in taken or full_name in values:
                    raise ValueError(
                        f"metrics[{name!r}] would hide another value called {full_name!r}, from "
                        "the loss, the step or a metric. Give one of them another name."
                    )
                is_array = isinstance(item, Tensor | np.ndarray | np.generic)
                values[full_name] = item.tolist() if is_array else item
        return values

    def _gather(self, tensor: Tensor, group: object = None) -> list[Tensor]:
        parts = self._strategy.all_gather(tensor)
        return to_device([part for part in parts if part.shape != (0,)] or parts, tensor.device)

    def _compute_object(self, metric: StatefulMetric) -> Any:
        # torchmetrics gathers its states itself, but gloo cannot if a rank has had no rows.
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
    """Return what a user's step gave for the metrics."""
    if not isinstance(results, Mapping) or not results.keys() >= {"output", "target"}:
        found = list(results) if isinstance(results, Mapping) else type(results).__name__
        raise ValueError(
            f'For metrics, step must return a dict with "output" and "target", but gave {found}.'
        )
    return results["output"], results["target"]


def _call_function(name: str, metric: Callable[..., Any], output: Any, target: Any) -> Any:
    """Call a metric function, with the target first if it asks so, as scikit-learn's do."""
    try:
        first = next(iter(inspect.signature(metric).parameters), None)
    except ValueError:  # A built-in function with no signature.
        first = None
    if first in ("y_true", "labels_true"):
        return metric(target, output)
    if may_broadcast(output, target):
        with BroadcastGuard(f"metrics[{name!r}]", output, target):
            return metric(output, target)
    return metric(output, target)


def _widened(leaf: Any) -> Any:
    is_narrow = isinstance(leaf, Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)
    return leaf.float() if is_narrow else leaf


def _join(batches: Sequence[Kept]) -> tuple[Any, Any]:
    """Return all outputs and all targets, in the order of the data."""
    order = None
    if batches[0].row_indices is not None:
        order = np.argsort(np.concatenate([batch.row_indices for batch in batches]))
        order = None if (np.diff(order) > 0).all() else order
    counts = [batch.rows for batch in batches]
    outputs = _join_trees([batch.output for batch in batches], counts, order, "output")
    return outputs, _join_trees([batch.target for batch in batches], counts, order, "target")


def _join_trees(trees: list[Any], counts: list[int | None], order: Array | None, name: str) -> Any:
    def unsort(leaf: Any) -> Any:
        if order is None or rows_in(leaf) != len(order):
            return leaf
        return leaf[order] if isinstance(leaf, Ragged) else take(leaf, order)

    def join(parts: Sequence[Any]) -> Any:
        if _are_lists_of_rows(parts, counts):
            return unsort(list(itertools.chain.from_iterable(parts)))
        whole = concat(parts, ragged=True)
        return whole if order is None else apply(unsort, whole, is_joined_list)

    _, spec = _spec.split(trees[0], is_leaf, name)
    names = (f"the first batch's {name}", f"a later batch's {name}")
    leaves = [_spec.align(spec, tree, is_leaf, names=names) for tree in trees]
    return _spec.build(spec, [join(parts) for parts in zip(*leaves, strict=True)])


def _are_lists_of_rows(parts: Sequence[Any], counts: list[int | None]) -> bool:
    """Whether each list has an item for each row, and not one for each head of the model."""
    pairs = list(zip(parts, counts, strict=True))
    if not all(type(part) is list and rows in (None, len(part)) for part, rows in pairs):
        return False
    return any(
        is_values(item) or rows not in (None, count_rows(item))
        for part, rows in pairs
        for item in part
    )
