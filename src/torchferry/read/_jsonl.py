"""JSON Lines files. Any line may bring a new key or type, so a first pass reads them all."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from torchferry._base.messages import option
from torchferry.read._cells import REFUSALS, common_type, convert, first_refused
from torchferry.read._table_file import Column, Run, TableFile, in_pieces


class JsonLinesFile(TableFile):
    def columns(self) -> list[str]:
        return list(self._types)

    def type_of(self, name: str) -> Any:
        kind = self._types[name]
        if isinstance(kind, str):
            raise ValueError(kind)
        return kind

    def runs(self, names: list[str], group: int) -> Iterator[Run]:
        for numbers, lines in in_pieces(self._filled_lines()):
            objects = functools.cache(functools.partial(self._parse, numbers, lines))
            yield Run(len(lines), functools.partial(self._read, numbers, objects))

    def _read(self, numbers: list[int], objects: Any, name: str, column: Column) -> Any:
        values = [row.get(name) for row in objects()]
        if column.is_declared and not pa.types.is_nested(column.type):
            array = pa.array(map(_as_text, values), pa.string())
        else:
            kind = self.type_of(name) if column.is_declared else column.type
            try:
                array = pa.array(values, kind)
            except REFUSALS:
                row = first_refused(values, lambda part: pa.array(part, kind))
                raise ValueError(self._misfit(numbers[row], name, values[row])) from None
        return convert(array, column, lambda row: f"{self.path}, line {numbers[row]}")

    @functools.cached_property
    def _types(self) -> dict[str, Any]:
        """Each key's type, or else the error to raise if that column is used."""
        types: dict[str, Any] = {}
        for numbers, lines in in_pieces(self._filled_lines()):
            objects = self._parse(numbers, lines)
            for name in dict.fromkeys(key for row in objects for key in row):
                if isinstance(known := types.get(name, pa.null()), str):
                    continue
                values, widen = [row.get(name) for row in objects], functools.partial(_widen, known)
                try:
                    types[name] = widen(values)
                except REFUSALS:
                    row = first_refused(values, widen)
                    types[name] = self._misfit(numbers[row], name, values[row])
        return types

    def _misfit(self, number: int, name: str, value: Any) -> str:
        return (
            f"{self.path}, line {number} has {value!r:.100} in the column {name!r}, and no type "
            "holds both that and the values above it. Correct them, or pass "
            f"{option('types', {name: str})} or {option('types', {name: float})}."
        )

    def _filled_lines(self) -> Iterator[tuple[int, int, str]]:
        skip = self.options.skip_rows or 0
        for number, line in enumerate(self.lines(), 1):
            if number > skip and not line.isspace():
                yield number, len(line), line

    def _parse(self, numbers: list[int], lines: list[str]) -> list[dict[str, Any]]:
        objects = []
        for number, line in zip(numbers, lines, strict=True):
            try:
                objects.append(json.loads(line))
                if not isinstance(objects[-1], dict):
                    raise ValueError(f"it is {line.strip():.40}")
            except (ValueError, RecursionError) as error:
                raise ValueError(
                    f"{self.path}, line {number} is not a JSON object: "
                    f"{getattr(error, 'msg', error)}. Write one whole object on each line. "
                    f"{option('skip_rows')} passes over lines at the top."
                ) from None
        return objects


def _widen(known: Any, values: list[Any]) -> Any:
    try:
        array = pa.array(values)
    except UnicodeError as error:  # JSON can escape half of a surrogate pair.
        raise pa.ArrowInvalid(str(error)) from None
    if pa.types.is_floating(array.type) and bool in map(type, values):
        raise pa.ArrowInvalid("Arrow would read true as 1.0")
    return common_type(known, array.type)


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()
