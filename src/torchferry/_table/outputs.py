"""A model's output as Arrow tables, and those as the parts of a store."""

import base64
import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from torch import Tensor

from torchferry._batch.index import Index, count, positions, take
from torchferry._batch.ragged import Ragged
from torchferry._convert.arrays import Array, as_array
from torchferry._predict.engine import Result
from torchferry._predict.spec import OutputSpec
from torchferry._store import log
from torchferry._store.log import Part
from torchferry._store.store import PAYLOAD, Outputs
from torchferry._store.workspace import Workspace
from torchferry.tree._paths import Path

ERROR = "error"
FAILED = "failed"  # The form of rows that have a message in place of an output.
ERRORS = pa.schema({ERROR: pa.string()})
NOTHING = pa.schema({"output": pa.null()})  # The columns of a row whose output is `None`.


class TableResult:
    """Values are an Arrow table, and a form is its schema as text.

    Each row keeps the types that it would have alone. The table's own types are settled at the end,
    so they depend neither on the batches nor on rows that have since been deleted.
    """

    def __init__(self, space: Workspace | None) -> None:
        self._space = space
        self._copies: dict[int, Part] = {}

    def outputs_of(self, spec: OutputSpec, result: Result) -> list[Outputs]:
        places, keys, leaves = result.batch.places, result.keys, result.value
        leaves = [[_plain(row) for row in leaf] if type(leaf) is list else leaf for leaf in leaves]
        groups: dict[object, list[int]] = {}
        for number, row in enumerate(zip(*(x for x in leaves if type(x) is list), strict=True)):
            groups.setdefault(tuple(map(_type_of, row)), []).append(number)
        if len(groups) < 2:
            return [outputs_at(places, keys, _table_of(spec, leaves, count(places)))]
        return [
            outputs_at(
                positions(places)[rows],
                None if keys is None else keys[rows],
                _table_of(spec, take_leaves(leaves, np.array(rows)), len(rows)),
            )
            for rows in groups.values()
        ]

    def rows_of(self, form: str, table: pa.Table) -> list[Any]:
        return list(table.to_pylist())

    def usable(self, parts: list[Part]) -> list[Part]:
        return [part for part in parts if part.about["forms"] != [FAILED]]

    def held(self, table: pa.Table) -> bytes:
        # Arrow's small objects would lie between the model's freed tensors, and keep glibc from
        # using that memory again. Each batch would then get fresh pages, which is slow.
        return b"".join(batch.serialize() for batch in table.to_batches())

    def encode(self, batches: list[Outputs]) -> tuple[dict[str, Any], list[Any]]:
        form = batches[0].form
        schema = ERRORS if form == FAILED else schema_of(form)
        return {}, [b"".join([schema.serialize(), *(batch.values for batch in batches)])]  # IPC.

    def decode(self, part: Part, rows: Array) -> pa.Table:
        if "row_group" in part.about:
            table = deserialized(self._copy_from_parquet(part).section(0))
        else:
            table = deserialized(part.section(PAYLOAD))
        is_run = rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all()
        return table.slice(rows[0], len(rows)) if is_run else table.take(rows)

    def _copy_from_parquet(self, part: Part) -> Part:
        """The outputs in a row group of the finished file, decoded once however often asked for."""
        assert self._space is not None
        if id(part) not in self._copies:
            names = part.about["columns"]
            with pa.parquet.ParquetFile(self._space.out / part.about["file"]) as file:
                table = file.read_row_group(part.about["row_group"], list(names.values()))
            data = serialized(table.select(list(names.values())).rename_columns(list(names)))
            path = self._space.scratch / f"copies-{os.urandom(6).hex()}"
            self._copies[id(part)] = log.append(path, {}, [data])
        return self._copies[id(part)]


def outputs_at(places: Index, keys: Array | None, table: pa.Table) -> Outputs:
    return Outputs(places, keys, _form_of(table.schema), table, table.get_total_buffer_size())


def failure_at(places: Index, message: str) -> Outputs:
    return Outputs(
        places, None, FAILED, pa.table([pa.repeat(message, count(places))], schema=ERRORS)
    )


def take_leaves(leaves: list[Any], rows: Array) -> list[Any]:
    return [
        None if x is None else x[rows] if isinstance(x, Ragged) else take(x, rows) for x in leaves
    ]


@functools.lru_cache(maxsize=256)
def _form_of(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def schema_of(form: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(form)))


def widened(schema: pa.Schema, form: str) -> pa.Schema:
    """A schema that also holds rows of this form: integers widen to floats, and fields join."""
    other = schema_of(form)
    try:
        schemas = [schema] if other == NOTHING else [schema, other]
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise TypeError(
            f"The output has another type than in earlier rows: {error}. Make them alike."
        ) from None


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The same values under another schema, which may be wider or narrower."""
    columns = []
    for field in schema:
        column = table[field.name] if field.name in table.schema.names else None
        if column is None or column.null_count == len(column):
            column = pa.nulls(len(table), field.type)
        elif column.type != field.type:  # Arrow's own cast neither adds nor drops nested fields.
            try:
                column = pa.array(column.to_pylist(), field.type)
            except pa.ArrowInvalid as error:
                raise ValueError(
                    f"The output's column {field.name!r} has floats, and an integer that they "
                    f"would round: {error}. Return one type in every row, such as text."
                ) from None
        columns.append(column)
    return pa.table(columns, schema=schema)


def serialized(table: pa.Table) -> pa.Buffer:
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_stream(buffer, table.schema) as stream:
        stream.write_table(table.combine_chunks())
    return buffer.getvalue()


def deserialized(data: Any) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()


def _table_of(spec: OutputSpec, leaves: list[Any], rows: int) -> pa.Table:
    """A column for each leaf. A bare list of one mapping a row gives one for each key."""
    columns: dict[str, pa.Array] = {}
    for number, (path, leaf) in enumerate(zip(spec.paths, leaves, strict=True)):
        if leaf is None:
            continue
        try:
            column = _column(leaf)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise TypeError(
                f"{spec.name(number)} cannot be a column of a table: {error}. Return numbers, "
                "text, and lists or mappings of those, with one type in each place."
            ) from None
        found = {_name(path): column}
        if not path and pa.types.is_struct(column.type):
            found = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        if twice := found.keys() & columns.keys():
            raise ValueError(f"Two parts of the output would be the column {min(twice)!r}.")
        columns |= found
    return pa.table(columns or {"output": pa.nulls(rows)})


def _type_of(value: Any) -> object:
    """Equal for plain values that Arrow gives one type."""
    if type(value) is dict:
        return tuple((key, _type_of(item)) for key, item in value.items())
    if type(value) is list:
        kinds = frozenset(map(type, value))
        return frozenset(map(_type_of, value)) if kinds & {dict, list} else kinds
    return type(value)


def _name(path: Path) -> str:
    is_named = bool(path) and isinstance(path[0], str)
    return "_".join(map(str, path if is_named else ("output", *path)))


def _column(leaf: Any) -> pa.Array:
    if isinstance(leaf, Ragged):
        if leaf.shapes is None:
            values = _fixed_size(as_array(leaf.values))
            return pa.ListArray.from_arrays(pa.array(leaf.offsets, pa.int32()), values)
        kind = pa.from_numpy_dtype(as_array(leaf.values).dtype)
        for _ in range(leaf.shapes.shape[1]):
            kind = pa.list_(kind)
        return pa.array(leaf.tolist(), kind)
    if isinstance(leaf, list):
        return pa.array(leaf)
    return _fixed_size(as_array(leaf))


def _fixed_size(rows: Array) -> pa.Array:
    """Each further axis is a fixed-size list."""
    column = pa.array(np.ascontiguousarray(rows, rows.dtype.newbyteorder("=")).reshape(-1))
    for axis in range(rows.ndim - 1, 0, -1):
        lists = int(np.prod(rows.shape[:axis]))
        if rows.shape[axis]:
            column = pa.FixedSizeListArray.from_arrays(column, rows.shape[axis])
        else:
            column = pa.ListArray.from_arrays(np.zeros(lists + 1, np.int32), column)
    return column


def _plain(value: Any) -> Any:
    """Python's own values, so that a row's type does not depend on the library that made it."""
    if value is None or type(value) in (str, float, int, bool):
        return value
    if isinstance(value, Tensor | np.ndarray | np.number | np.bool_):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()} or None  # No empty struct.
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
