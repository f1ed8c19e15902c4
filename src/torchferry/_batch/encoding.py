"""The order of a frame's columns and categories, on which the meaning of its numbers depends."""

from collections.abc import Mapping
from typing import Any

from torchferry._convert import frames
from torchferry._convert.values import is_values
from torchferry.tree import _spec

Encoding = dict[str, list[tuple[Any, list[Any] | None]]]
"""For each table, its columns in order, each with its categories in the order of their codes."""


def encoding_of(tables: Mapping[str, "frames.Table"], *, by_name: bool) -> Encoding:
    """Describe each table. With `by_name`, `prepare` picks columns, so their order is left out."""
    found: Encoding = {}
    for name, table in tables.items():
        if not frames.is_frame(table):
            found[name] = [(None, frames.categories(table))]
        elif by_name:
            for column in table.iter_columns():
                if (categories := frames.categories(column)) is not None:
                    found[f"{name}[{column.name!r}]"] = [(None, categories)]
        else:
            found[name] = [(each.name, frames.categories(each)) for each in table.iter_columns()]
    return found


class SameEncoding:
    """Refuses frames whose numbers would mean something else than those of the first did.

    With `may_rename`, columns of other names pass, as a window over dates has them. Those that were
    there before must keep their order and their categories.
    """

    def __init__(self, first_name: str, *, may_rename: bool = False) -> None:
        self._first_name = first_name
        self._may_rename = may_rename
        self._first: Encoding = {}

    def check(self, found: Encoding, *, may_rename: bool = False) -> None:
        for name, columns in found.items():
            first = self._first.setdefault(name, columns)
            shared = dict(columns).keys() & dict(first).keys()
            now, before = ([each for each in c if each[0] in shared] for c in (columns, first))
            if now != before or (columns != first and not (may_rename or self._may_rename)):
                fix = "Give both the same, in the same order, or turn categories into text."
                if name.endswith(".classes"):
                    fix = "Read it with labels=train.classes, so that both number them alike."
                raise ValueError(
                    f"{name} has other columns or categories than in {self._first_name}: "
                    f"{_shown(columns):.200} against {_shown(first):.200}. {fix}"
                )

    def check_batch(self, batch: Any) -> None:
        """Check the frames in a loader's batch, or in what `prepare` has returned."""
        leaves, spec = _spec.split(batch, is_values)
        pairs = zip(_spec.paths(spec), leaves, strict=True)
        tables = {f"data{p}": frames.wrap(x) for p, x in pairs if frames.is_tabular(x) and len(x)}
        self.check(encoding_of(tables, by_name=False), may_rename=True)


def _shown(columns: list[tuple[Any, list[Any] | None]]) -> str:
    if len(columns) == 1 and columns[0][0] is None:  # A series.
        return repr(columns[0][1])
    return repr(
        [name if categories is None else {name: categories} for name, categories in columns]
    )
