"""The order of a frame's columns and categories, on which the meaning of its numbers depends."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

from torchferry._convert import frames


class Meaning(NamedTuple):
    """Column names and categories. `is_converted` if they become numbers without `prepare`."""

    order: object
    is_converted: bool


Encoding = dict[str, Meaning]


def encoding_of(tables: Mapping[str, "frames.Table"], *, by_name: bool) -> Encoding:
    """With `by_name`, `prepare` picks a frame's columns, so their order does not matter."""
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
        self._first_name, self._lenient = first_name, lenient
        self._first: Encoding | None = None

    def check(self, found: Encoding) -> None:
        wanted = self._first = found if self._first is None else self._first
        names = sorted(found.keys() & wanted.keys(), key=lambda name: not found[name].is_converted)
        for name in names:
            if found[name].order != wanted[name].order:
                message = (
                    f"{name} has other columns or categories than in {self._first_name}: "
                    f"{found[name].order!r:.200} against {wanted[name].order!r:.200}. "
                    "Give both the same, in the same order."
                )
                if found[name].is_converted and not self._lenient:
                    raise ValueError(message)
                warnings.warn(message, RuntimeWarning, stacklevel=4)
                self._first = {}
                return
