"""`RowCheck`: a row's result must be the one that it has alone, whatever batch we put it in."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchferry._batch.digest import digest
from torchferry._batch.index import count, positions
from torchferry._batch.placing import copied, unmarked
from torchferry._batch.ragged import Ragged
from torchferry._batch.rows import Rows, is_leaf, rows_in
from torchferry._convert import frames
from torchferry._convert.arrays import Array
from torchferry._convert.values import is_values
from torchferry._data.pipeline import InputPipeline
from torchferry._data.source import BatchRef, IndexedSource
from torchferry._model.probe import agree, is_always_wrong, probe_context
from torchferry.tree import _spec
from torchferry.tree._nodes import node_of

_CLEAR_PADDING = 0.8  # A row this much shorter than its neighbour shows any leak.
_FLOAT32_ROUNDING = 1e-4


@dataclass
class Findings:
    """What the checks have shown so far. `None` is not known yet. A `Predictor` keeps it."""

    mixes_rows: bool | None = None
    leaks: bool | None = None
    least: float = math.inf  # The sizes of rows between which no leak was found.
    most: float = 0


@dataclass
class RowCheck:
    """Runs a row alone and beside another, which shows rows that mix and padding that leaks.

    `run(source, rows)` gives a probe's output, and `tolerance()` the model's rounding.
    """

    pipeline: InputPipeline
    run: Callable[[IndexedSource, tuple[int, ...]], Any]
    tolerance: Callable[[], float]
    findings: Findings

    def mixes_rows(self, source: IndexedSource) -> bool:
        """Whether a row's output depends on the other rows of its batch."""
        findings = self.findings
        if findings.mixes_rows is None and len(source) > 1 and source.can_split():
            last = len(source) - 1
            # Equal rows show little, and rows that fail nothing.
            pairs = sorted({(0, 1), (last // 2, last)}, key=lambda p: (_are_equal(source, p), p))
            for pair in pairs:
                if (mixes := self._mixes(source, pair)) is not None:
                    break
            # A near tie may round the other way for one row, but not for two.
            others = (other for other in (pair[::-1], (0, last)) if other != pair)
            findings.mixes_rows = bool(mixes) and any(self._mixes(source, p) for p in others)
        return bool(findings.mixes_rows)

    def check_source(self, source: IndexedSource) -> None:
        """Raise if the model mixes rows. A loader's batches are the user's, and then stay whole."""
        if self.mixes_rows(source) and source.is_prepared:
            source.keep_whole()
        elif self.findings.mixes_rows:
            raise ValueError(
                "A row's output depends on the other rows of its batch, so the result would change "
                "with the batch size. If the model takes another axis for the batch, as nn.GRU "
                "does without batch_first=True, put the rows first. If you mean it to see groups "
                "of rows, or one at a time, pass those as batches: ferry.Batches(data, size)."
            )

    def groups(self, batch: BatchRef, read: Any) -> list[Array]:
        """If padding leaks, the groups of the batch's rows that need none. Otherwise nothing."""
        if self.findings.leaks is False or count(batch.rows) < 2 or batch.source.is_prepared:
            return []
        if self.findings.leaks is None:
            self._look_for_a_leak(batch, read)
        if not self.findings.leaks:
            return []
        by_shape: dict[object, list[int]] = {}
        for number, row in enumerate(positions(batch.rows).tolist()):
            shapes = self._shapes(batch.source, row, _row(read, number))
            by_shape.setdefault(shapes, []).append(number)
        return [np.array(group) for group in by_shape.values()] if len(by_shape) > 1 else []

    def _mixes(self, source: IndexedSource, rows: tuple[int, int]) -> bool | None:
        """Whether the second row changes beside the first, with no padding to blame."""
        if len({self._shapes(source, row) for row in rows}) > 1:
            rows = rows[-1], rows[-1]
        return self._differs(source, rows, self.tolerance())

    def _look_for_a_leak(self, batch: BatchRef, read: Any) -> None:
        """Try the smallest row beside a larger one, whenever a batch has new extremes."""
        source, findings = batch.source, self.findings
        sizes = source.lengths(batch.rows) if source.varies else _sizes(read, count(batch.rows))
        least, most = sizes.min(), sizes.max()
        if least == most or (findings.least <= least and most <= findings.most):
            return
        rows = positions(batch.rows)
        large = np.where(sizes >= min(2 * least + 1, most), sizes, np.inf).argmin()
        pair = int(rows[large]), int(rows[sizes.argmin()])
        shapes = [self._shapes(source, rows[n], _row(read, n)) for n in (large, sizes.argmin())]
        # Texts of several lengths may have equally many tokens, which says nothing of others.
        if shapes[0] != shapes[1] or least <= _CLEAR_PADDING * most:
            findings.least = min(findings.least, least)
            findings.most = max(findings.most, most)
        if shapes[0] != shapes[1]:
            # To find a leak where there is none costs only time.
            is_exact = self.pipeline.streams is None and self.tolerance() < 0.01
            if self._differs(source, pair, _FLOAT32_ROUNDING if is_exact else self.tolerance()):
                findings.leaks = True
            elif least <= _CLEAR_PADDING * most:
                findings.leaks = False

    def _shapes(self, source: IndexedSource, row: int, read: Any = None) -> object:
        """The shapes of a row that is prepared alone. A row that fails is like no other."""
        prepare = None if source.is_prepared else self.pipeline.prepare
        if not source.varies and (prepare is None or source.is_prepared):
            return None
        with probe_context(), suppress(Exception):
            alone = source.take(np.array([row])) if read is None else read
            leaves = _spec.split(unmarked(prepare(alone) if prepare else alone), is_values)[0]
            return tuple(_shape(leaf) for leaf in leaves)
        return row

    def _differs(
        self, source: IndexedSource, rows: tuple[int, int], tolerance: float
    ) -> bool | None:
        """Whether the last row's output is another alone, not by sampling. `None` if it raises."""

        def compared() -> list[tuple[Any, Any]]:
            return list(last_rows(self.run(source, rows), self.run(source, rows[-1:]), len(rows)))

        def all_agree(pairs: list[tuple[Any, Any]]) -> bool:
            return all(agree(together, alone, tolerance) for together, alone in pairs)

        return is_always_wrong(compared, all_agree)


def _are_equal(source: IndexedSource, rows: tuple[int, int]) -> bool:
    with suppress(Exception):  # Its batch will show the fault.
        if source.is_deterministic:  # Other rows may be slow to read.
            return len({digest(source.take(slice(row, row + 1))) for row in rows}) == 1
    return False


def _row(read: Any, number: Any) -> list[Any] | None:
    """One row of a list of rows, which saves decoding it again."""
    return [copied(read[number])] if type(read) is list else None


def last_rows(together: Any, alone: Any, rows: int) -> Iterator[tuple[Any, Any]]:
    """For each part of an output that has rows, its last row in the batch and alone."""
    if rows_in(together) == rows and rows_in(alone) == 1 and not frames.is_tabular(together):
        yield _unwrapped(together[rows - 1]), _unwrapped(alone[0])
    elif (node := node_of(type(together))) and type(alone) is type(together):
        for pair in zip(node.split(together)[1], node.split(alone)[1], strict=False):
            yield from last_rows(*pair, rows)


def _unwrapped(row: Any) -> Any:
    return list(row) if isinstance(row, Ragged | Rows) else row


def _shape(leaf: Any) -> object:
    if isinstance(leaf, Ragged):
        return leaf.values.shape
    return np.shape(leaf) if is_values(leaf) else getattr(leaf, "shape", None)


def _sizes(read: Any, rows: int) -> Array:
    """How much each row of a batch holds before `prepare`, in any unit."""
    sizes = np.zeros(rows)
    for leaf in _spec.split(read, is_leaf)[0]:
        columns = [leaf] if type(leaf) is list and len(leaf) == rows else []
        if frames.is_tabular(leaf):
            series = frames.series_of(frames.wrap(leaf))
            columns = [each.to_list() for each in series if frames.kind_of(each) == "list"]
        for column in columns:
            sizes += [_size(value) for value in column]
    return sizes


def _size(value: Any) -> int:
    """An array counts by its elements, an image by its pixels, and text or a list by length."""
    total = 0
    for leaf in _spec.split(value, is_values)[0]:
        shape = getattr(leaf, "shape", getattr(leaf, "size", None))
        if isinstance(shape, tuple):
            total += math.prod(shape)
        elif isinstance(leaf, str | bytes | list | tuple):
            total += len(leaf)
    return total
