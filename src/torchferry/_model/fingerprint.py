"""Fingerprints of a model's weights and of its output for the first rows, to tell a change."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from torchferry import rng
from torchferry._base.torch_private import all_modules, own_tensors
from torchferry._batch.digest import digest
from torchferry._batch.ragged import Ragged
from torchferry._convert.arrays import as_array, is_numeric
from torchferry._convert.values import is_records
from torchferry._model.optimized import optimizations_in
from torchferry._model.probe import probe_context
from torchferry.tree import _spec, leaves

_VALUES = 16
_TOLERANCE = 0.03  # Of a leaf's largest value. Another device, or bfloat16, stays within it.

_Numbers = list[list[float]]
"""For each row, some evenly spaced values."""


class Weights:
    """The parameters and buffers of modules. A buffer that running changes is a cache."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._before = self._buffers()

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        inner = (module for root in self._modules for module in all_modules(root))
        for number, module in enumerate(inner):
            yield from ((f"{number}.{name}", tensor) for name, tensor in own_tensors(module))

    def _buffers(self) -> dict[str, str]:
        return {name: digest(t) for name, t in self._tensors() if not isinstance(t, nn.Parameter)}

    def precision(self) -> list[str]:
        return sorted(
            {name for found in optimizations_in(self._modules) for name in found.precision}
        )

    def caches(self) -> list[str]:
        """The buffers that have come, gone or changed since this object was made."""
        return sorted({name for name, _ in self._before.items() ^ self._buffers().items()})

    def digest(self, caches: Container[str]) -> str:
        return digest([tensor for name, tensor in self._tensors() if name not in caches])


class Output(NamedTuple):
    """An output fingerprint. Results of version 1 may have `arrays` alone.

    For each leaf, `leaves` has its numbers, and for each row a digest of everything else.
    """

    arrays: list[_Numbers]
    leaves: list[tuple[_Numbers, list[str]]]

    def repeated_in(self, other: "Output") -> "Output":
        """Leave out what two calls do not share: a model may have a generator, or a clock."""
        pairs = zip(self.leaves, other.leaves, strict=False)
        shared = [leaf if leaf == again else ([], []) for leaf, again in pairs]
        return Output(self.arrays if self.arrays == other.arrays else [], shared)

    def differs(self, new: "Output") -> bool:
        """Whether values have changed. Other leaves and shapes are for the schema to find."""
        if len(self.arrays) == len(new.arrays) and any(map(_differ, self.arrays, new.arrays)):
            return True
        # A stream's first piece may now have fewer rows, so only those of both are compared.
        return len(self.leaves) == len(new.leaves) and any(
            _differ(numbers, new_numbers) or any(map(str.__ne__, rest, new_rest))
            for (numbers, rest), (new_numbers, new_rest) in zip(
                self.leaves, new.leaves, strict=True
            )
        )


def of_output(run: Callable[[], Any], rows: int, split: Callable[[Any, int], list[Any]]) -> Output:
    """Of `run()`, an output for `rows` rows, which `split` cuts into the leaves of a result.

    It is empty if the run fails or draws random numbers.
    """
    with probe_context():
        before = digest(rng.state())
        output = run()
        if output is None or digest(rng.state()) != before:
            return Output([], [])
    found = leaves(output, is_leaf=is_records)
    arrays = [[_spaced(row) for row in leaf] for leaf in found if _has_rows(leaf, rows)]
    return Output(arrays, [_of_leaf(leaf) for leaf in split(output, rows)])


def _of_leaf(leaf: Any) -> tuple[_Numbers, list[str]]:
    if leaf is None:
        return [], []
    if _has_rows(leaf, len(leaf)) and not isinstance(leaf, list):
        return [_spaced(row) for row in leaf], []
    rows = [_of_row(row) for row in leaf]
    return [numbers for numbers, _ in rows], [rest for _, rest in rows]


def _of_row(row: Any) -> tuple[list[float], str]:
    """Floats and numeric arrays may be rounded otherwise. Keys, text and ids must be the same."""
    parts, spec = _spec.split(row)
    numbers, floats, rest = [], [], []
    for path, part in zip(_spec.paths(spec), parts, strict=True):
        if isinstance(part, float | np.floating):
            floats.append(part)
            part = "float"
        elif isinstance(part, Tensor | np.ndarray) and is_numeric((array := as_array(part)).dtype):
            numbers += _spaced(array)
            part = array.dtype
        rest.append(f"{[str(key) for key in path]}{isinstance(part, str)}{part}")
    return numbers + _spaced(floats), digest(sorted(rest))


def _has_rows(leaf: Any, rows: int) -> bool:
    if isinstance(leaf, Tensor):
        return not (leaf.is_nested or leaf.is_meta) and leaf.shape[:1] == (rows,)
    if isinstance(leaf, np.ndarray):
        return is_numeric(leaf.dtype) and leaf.shape[:1] == (rows,)
    return (isinstance(leaf, Ragged) or is_records(leaf)) and len(leaf) == rows


def _spaced(row: Any) -> list[float]:
    if isinstance(row, Mapping):
        fields = [field for field in leaves(row) if isinstance(field, Tensor)]
        return [value for field in fields for value in _spaced(field)]
    values = np.ravel(as_array(row)).real
    picked = values[np.linspace(0, len(values) - 1, min(len(values), _VALUES), dtype=np.int64)]
    return [value if np.isfinite(value) else 0.0 for value in picked.astype(float).tolist()]


def _differ(old: _Numbers, new: _Numbers) -> bool:
    largest = max((abs(value) for row in old for value in row), default=0.0)
    return any(
        len(before) == len(now) and not np.allclose(before, now, 0, _TOLERANCE * largest)
        for before, now in zip(old, new, strict=False)
    )
