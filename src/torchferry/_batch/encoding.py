"""The order of a frame's columns and categories, on which the meaning of its numbers depends."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchferry._convert import frames
from torchferry._convert.values import is_values
from torchferry.tree import _spec


class Meaning(NamedTuple):
    """Column names and categories in order. `is_converted`: they become numbers unprepared."""

    order: object
    is_converted: bool
    fix: str = "Give both the same, in the same order."


Encoding = dict[str, Meaning]


def encoding_of(tables: Mapping[str, "frames.Table"], *, by_name: bool) -> Encoding:
    """Describe each table. With `by_name`, `prepare` picks columns, so their order is left out."""
    found: Encoding = {}
    for name, table in tables.items():
        if not frames.is_frame(table):
            found[name] = Meaning(frames.categories(table), True)
        elif by_name:
            for series in table.iter_columns():
                found[f"{name}[{series.name!r}]"] = Meaning(frames.categories(series), False)
        else:
            columns = [(series.name, frames.categories(series)) for series in table.iter_columns()]
            found[name] = Meaning(columns, True)
    return found


class SameEncoding:
    """Refuses frames whose numbers would mean something else than those of the first did.

    A column that `prepare` reads only warns, once, since `prepare` may encode it by value.
    """

    def __init__(self, first_name: str, *, lenient: bool = False) -> None:
        self._first_name = first_name
        self._lenient = lenient
        self._first: Encoding = {}
        self._has_warned = False

    def check(self, found: Encoding, *, only_order_raises: bool = False) -> None:
        for name in sorted(found, key=lambda name: not found[name].is_converted):
            order = found[name].order
            wanted = self._first.setdefault(name, found[name]).order
            if order == wanted:
                continue
            message = (
                f"{name} has other columns or categories than in {self._first_name}: "
                f"{order!r:.200} against {wanted!r:.200}. {found[name].fix}"
            )
            is_wrong = not only_order_raises or _unordered(order) == _unordered(wanted)
            if is_wrong and found[name].is_converted and not self._lenient:
                raise ValueError(message)
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(message, RuntimeWarning, stacklevel=4)

    def after_prepare(self) -> "SameEncoding":
        """Return a check for what `prepare` returns, which does not repeat this one's warning."""
        other = SameEncoding(self._first_name, lenient=self._has_warned)
        other._has_warned = self._has_warned
        return other

    def check_batch(self, batch: Any) -> None:
        """Check a loader's batch. Other column names only warn, since they may be rolling dates."""
        leaves, spec = _spec.split(batch, is_values)
        pairs = zip(_spec.paths(spec), leaves, strict=True)
        tables = {f"data{p}": frames.wrap(x) for p, x in pairs if frames.is_tabular(x) and len(x)}
        self.check(encoding_of(tables, by_name=False), only_order_raises=True)


def _unordered(order: object) -> str:
    return repr(sorted(map(_unordered, order)) if isinstance(order, list | tuple) else order)
