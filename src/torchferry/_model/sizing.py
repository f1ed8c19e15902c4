"""Choose batch sizes from memory alone, so that the same call always gives the same bits."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchferry._base.torch_private import all_modules, all_tensors
from torchferry._batch.index import Index
from torchferry._convert.devices import free_memory, is_accelerator
from torchferry._data.source import IndexedSource
from torchferry._model.optimized import optimizations_in
from torchferry.tree import _spec

UNMEASURED_ROWS = 64
PROBE_ROWS = 2

_FILES_TRIED = 8
_MIB = 2**20
# Below this, the cost of a call shows. Far above, activations leave the cache and the allocator
# returns them to the system between batches.
_CPU_BUDGET = 8 * _MIB
# A deep model's sum is large, yet its matrix products are slow until one tensor is about this big.
_CPU_TENSOR = 4 * _MIB
# Large weights want more rows to be worth reading, until the allocator stops reusing the tensors.
_CPU_LARGEST_TENSOR = 10 * _MIB
_GENERATIVE_PASSES = 4
_ROWS_FOR_PRODUCTS = 1024  # With this many rows they are quick, however small the tensors.
_CPU_CEILING = 1024 * _MIB
# A GPU needs several batches in flight for its copies to overlap, each in pinned memory.
_GPU_COPY = 32 * _MIB
_GPU_ROWS = 65_535  # Attention and other kernels put rows on a grid axis that takes no more.
_EXPENSIVE_ROW = _MIB
_is_measuring = ContextVar("is_measuring", default=False)


class Cost(NamedTuple):
    """The bytes that one row takes: at a middling length, and at the shortest."""

    touched: float
    sent: float
    largest: float  # Of one tensor.
    returned: float = 0.0
    passes: float = 1.0  # Over the weights.
    length: int = 1
    shortest_touched: float = 0.0
    shortest_length: int = 0
    shortest_sent: float = 0.0

    @property
    def is_generative(self) -> bool:
        """Whether the model runs again and again for a batch, so that padding is the least cost."""
        return self.passes >= _GENERATIVE_PASSES

    @property
    def held(self) -> float:
        """At most what is alive at once. The last pass of a generation takes twice the mean."""
        return self.touched * 2 / self.passes if self.is_generative else self.touched

    def by_prepared_size(self) -> "Cost | None":
        """The same, with lengths in bytes of prepared input, if it pays to find those out.

        Characters predict tokens poorly, and cost half as much again in padding. Preparing each
        row alone tells its true size, which is cheap beside a row that takes this much memory.
        """
        if self.touched < _EXPENSIVE_ROW or not 0 < self.shortest_sent < self.sent:
            return None
        return self._replace(length=round(self.sent), shortest_length=round(self.shortest_sent))

    def scale(self, length: int) -> float:
        """How many middling rows one of this length is worth.

        Longer rows are taken to cost in proportion. Shorter ones are interpolated, since special
        tokens, or padding to a fixed length, make them more expensive than that.
        """
        if length >= self.length:
            return length / self.length
        least = min(self.shortest_touched / self.touched, 1.0)
        along = max(length - self.shortest_length, 0) / (self.length - self.shortest_length)
        return max(least + (1 - least) * along, 1 / self.length)


def measure(
    source: IndexedSource,
    load: Callable[[Index], Any],
    run: Callable[[Any], Any],
    modules: Sequence[nn.Module],
) -> Cost | None:
    """Probe `run(load(index))` on two rows. `None` means that the model cannot be measured."""

    def per_row(index: Index) -> Cost | None:
        inputs = load(index)
        sent = bytes_in(inputs)
        output, (sizes, passes) = _usage(lambda: run(inputs), modules)
        if not any(sizes):
            return None
        touched, largest = sum(sizes) + sent, max(sent, *sizes)
        returned = bytes_in(output) / PROBE_ROWS
        return Cost(touched / PROBE_ROWS, sent / PROBE_ROWS, largest / PROBE_ROWS, returned, passes)

    if not source.varies:
        # Files that are damaged must not decide the size of every batch.
        for row in range(min(len(source) - 1, _FILES_TRIED) if source.reads_files else 0):
            with suppress(Exception):
                return per_row(slice(row, row + PROBE_ROWS))
        return per_row(slice(0, PROBE_ROWS))
    lengths = source.lengths(slice(0, min(len(source), 4096)))
    order = np.argsort(lengths, kind="stable")
    middle, shortest = order[len(order) // 2], order[0]
    cost = per_row(np.full(PROBE_ROWS, middle))
    if cost is None:
        return None
    length, least = max(int(lengths[middle]), 1), int(lengths[shortest])
    if least >= length or cost.is_generative:
        return cost._replace(length=length, shortest_touched=cost.touched)
    short = Cost(0, 0, 0)
    with suppress(Exception):  # The shortest row may well be empty or damaged.
        short = per_row(np.full(PROBE_ROWS, shortest)) or short
    return cost._replace(
        length=length,
        shortest_touched=short.touched,
        shortest_length=least,
        shortest_sent=short.sent,
    )


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # Sparse and opaque tensors have no storage.
        return None


class _Usage(NamedTuple):
    """The bytes of each tensor that a call made, and how often it went over its weights."""

    sizes: list[int]
    passes: float = 1.0


class _Meter(TorchFunctionMode):
    """Notes the memory that operations allocate, but for what they make of weights alone."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.reads: Counter[tuple[int | None, int]] = Counter()  # By a weight's address and bytes.
        self._of_weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = list(_tensors([result]))
        inputs = list(_tensors([*args, *(kwargs or {}).values()])) if outputs else []
        weights = [t for t in inputs if isinstance(t, nn.Parameter) or id(t) in self._of_weights]
        if inputs and len(weights) == len(inputs):
            self._of_weights.update({id(tensor): tensor for tensor in outputs})
        else:
            old = {_address(tensor) for tensor in inputs} - {None}
            new = [tensor for tensor in outputs if _address(tensor) not in old]
            self.sizes += map(_bytes, new)
            if func is not nn.functional.embedding:  # It reads a few rows only.
                self.reads.update((_address(weight), _bytes(weight)) for weight in weights)
        return result


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _usage(fn: Callable[[], Any], modules: Sequence[nn.Module]) -> tuple[Any, _Usage]:
    """The result of `fn`, and the memory that it used, if that can be seen."""
    inner = (module for root in modules for module in all_modules(root))
    if any(isinstance(module, torch.jit.ScriptModule) for module in inner):
        return fn(), _Usage([])
    meter = _Meter()
    token = _is_measuring.set(True)
    try:
        with meter:
            result = fn()
    finally:
        _is_measuring.reset(token)
    read = sum(size * times for (_, size), times in meter.reads.items())
    return result, _Usage(meter.sizes, read / sum(size for _, size in meter.reads) if read else 1.0)


def is_measuring() -> bool:
    """Whether a model should now run in plain torch, where its memory can be seen."""
    return _is_measuring.get()


def bytes_in(inputs: Any) -> int:
    return sum(leaf.nbytes for leaf in _spec.split(inputs)[0] if _is_dense(leaf))


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested


class Sizer(NamedTuple):
    """Tells how many rows of a length make a batch."""

    rows: float
    cost: Cost | None = None
    most: float = math.inf
    ceiling: float = math.inf  # In middling rows, if cost grew with the square of the length.

    def __call__(self, length: int | None = None) -> int:
        scale = 1 if length is None or self.cost is None else self.cost.scale(length)
        return max(round(min(self.rows / scale, self.most, self.ceiling / max(scale, scale**2))), 1)


def gpu_sizer(cost: Cost, free: int) -> Sizer:
    # The probe adds up memory that is never all alive at once, so this leaves much room.
    for_memory = free / 4 / cost.held
    # A small batch would slow a model more than a large output costs, so outputs get more room.
    for_copies = _GPU_COPY / max(cost.sent, cost.returned / 8, 1)
    return Sizer(min(for_memory, for_copies), cost, _GPU_ROWS)


def sizer_for(
    cost: Cost | None, modules: Sequence[nn.Module], device: torch.device | None
) -> Sizer:
    if cost is None:
        return Sizer(UNMEASURED_ROWS)
    if device is not None and is_accelerator(device):
        return gpu_sizer(cost, free_memory(device))
    # Each batch reads all the weights, so it should do at least that much other work.
    tensors = (tensor for module in modules for tensor in all_tensors(module))
    weights = sum(t.numel() * t.element_size() for t in tensors if not nn.parameter.is_lazy(t))
    tensor = min(max(weights / 4, _CPU_TENSOR), _CPU_LARGEST_TENSOR)
    if any(found.reuses_memory for found in optimizations_in(modules)):
        tensor *= 2
    for_products = min(tensor / cost.largest, _ROWS_FOR_PRODUCTS)
    rows = max(max(_CPU_BUDGET, weights * cost.passes) / cost.touched, for_products)
    # Attention costs the square of the length, and on the CPU there is no error to back off from.
    return Sizer(rows, cost, ceiling=_CPU_CEILING / cost.held)
