"""`Field` and `prepare_batch`, which select, convert and move the fields of a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

from torchferry._base.options import check_callable
from torchferry._base.pickling import public_call
from torchferry._convert.devices import Device
from torchferry._convert.dtypes import parse_dtypes
from torchferry._convert.move import to_device
from torchferry._convert.tensors import to_tensor
from torchferry.tree import leaves
from torchferry.tree._paths import Attribute, Path

Prepare = Callable[[Any], Any]


class _Required:
    def __repr__(self) -> str:
        return "<required>"


@dataclass
class Marked:
    """A field that the model call must leave on the host, or leave in the dtype it was given."""

    value: Any
    move: bool


class Field:
    """One field of a batch: select it by `path`, apply `then`, cast it to `dtype`, and move it.

    Each step of the path is an index, a key or an attribute, and an empty path is the whole
    batch. A slice at its end is spliced into the result. A missing field gives `default`.
    `predict` and `fit` keep `dtype`, whatever that of the weights.
    """

    def __init__(
        self,
        *path: Any,
        dtype: Any = None,
        then: Callable[[Any], Any] | None = None,
        move: bool = True,
        default: Any = _Required(),  # noqa: B008
    ) -> None:
        check_callable(then=then)
        self.path = path
        self.dtype = parse_dtypes(dtype)
        self.then = then
        self.move = move
        self.default = default

    def __repr__(self) -> str:
        return f"Field({', '.join(map(repr, self.path))})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if type(self) is not Field:
            return super().__reduce_ex__(protocol)
        options = {"dtype": self.dtype, "then": self.then, "move": self.move}
        if not isinstance(self.default, _Required):
            options["default"] = self.default
        return public_call("Field", *self.path, **options)

    def _select(self, batch: Any) -> Any:
        value = batch
        walked = Path()
        for key in self.path:
            try:
                value, step = _look_up(value, key)
            except LookupError:
                if not isinstance(self.default, _Required):
                    return self.default
                raise _missing(value, key, walked) from None
            walked = Path((*walked, step))
        if value is None:
            return None
        if self.then is not None:
            value = self.then(value)
        return value if self.dtype is None else to_tensor(value, dtype=self.dtype)


def _look_up(value: Any, key: Any) -> tuple[Any, Any]:
    by_name = isinstance(key, str)
    if isinstance(value, Mapping):
        # Checking first keeps a defaultdict from growing.
        if isinstance(key, slice) or key not in value:
            raise KeyError(key)
        return value[key], key
    if by_name and hasattr(value, "columns") and hasattr(value, "__getitem__"):
        if key not in getattr(value, "column_names", value.columns):
            raise KeyError(key)
        return value[key], key
    if by_name and hasattr(value, key):
        return getattr(value, key), Attribute(key)
    if not hasattr(value, "__getitem__") or (
        by_name and (isinstance(value, Sequence) or hasattr(value, "shape"))
    ):
        raise KeyError(key)
    return value[key], key


def _missing(value: object, key: object, path: Path) -> LookupError:
    found = f"a {type(value).__name__}"
    if isinstance(value, Mapping):
        found += f" with keys {list(value)}"
    elif isinstance(value, Sequence):
        found += f" of {len(value)} items"
    kind = IndexError if isinstance(key, int) and not isinstance(value, Mapping) else KeyError
    return kind(f"batch{path} is {found}, which has no {key!r}. Fix the path or give a default.")


class Preparer:
    """The picklable function that `prepare_batch` returns."""

    def __init__(self, layout: Any) -> None:
        self._layout = layout

    def __call__(self, batch: Any, device: Device = None, non_blocking: bool = False) -> Any:
        def finish(field: Field, value: Any) -> Any:
            if not field.move:
                return value
            return to_device(to_tensor(value), device, non_blocking=non_blocking)

        return _fill(self._layout, batch, finish)

    def marked(self, batch: Any) -> Any:
        """Pick the fields on the host, and wrap in `Marked` those not to be moved or cast."""

        def finish(field: Field, value: Any) -> Any:
            return value if field.move and field.dtype is None else Marked(value, field.move)

        return _fill(self._layout, batch, finish)

    def __repr__(self) -> str:
        return f"prepare_batch({self._layout!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return public_call("prepare_batch", self._layout)


def columns_used(prepare: Prepare | None) -> frozenset[str] | None:
    """Return the keys that a `prepare_batch` picks, or `None` if `prepare` may read any."""
    preparer = getattr(prepare, "__self__", prepare)
    if type(preparer) is not Preparer:
        return None
    keys = [field.path[0] if field.path else None for field in leaves(preparer._layout)]
    return frozenset(map(str, keys)) if all(isinstance(key, str) for key in keys) else None


def _is_slice(part: object) -> bool:
    return isinstance(part, Field) and bool(part.path) and isinstance(part.path[-1], slice)


def _fill(layout: Any, batch: Any, finish: Callable[[Field, Any], Any]) -> Any:
    if isinstance(layout, Field):
        return finish(layout, layout._select(batch))
    if isinstance(layout, dict):
        return {name: _fill(part, batch, finish) for name, part in layout.items()}
    values = []
    for part in layout:
        if _is_slice(part):
            piece = part._select(batch)
            items = piece if isinstance(piece, list | tuple) else [piece]
            values += [finish(part, item) for item in items]
        else:
            values.append(_fill(part, batch, finish))
    return type(layout)(values)


def _layout(field: object) -> Any:
    if isinstance(field, Field):
        return field
    if isinstance(field, Mapping):
        return {name: _layout(part) for name, part in field.items()}
    if type(field) is tuple or type(field) is list:
        return type(field)(map(_layout, field))
    if isinstance(field, int | str | slice):
        return Field(field)
    raise TypeError(
        f"{field!r} is not a field. Give an index, a name, a slice, a Field, or a group of them."
    )


def prepare_batch(*fields: Any, **named: Any) -> Preparer:
    """Build a picklable `(batch, device=None, non_blocking=False)` function that picks fields.

    One field comes back bare, several as a tuple and named ones as a dict. Tuples, lists and
    dicts of fields regroup. It serves as `prepare=` here and as ignite's `prepare_batch`.

    >>> prepare = prepare_batch(("ids", "mask"), Field("label", dtype="int64"))
    >>> prepare({"ids": [7], "mask": [1], "label": [1.0]})
    ((tensor([7]), tensor([1])), tensor([1]))
    """
    if fields and named:
        raise TypeError(
            "Give fields by position or by name. To have both, nest a dict: (0, {...})."
        )
    layout = _layout(named or fields or Field())
    is_single = len(fields) == 1 and not _is_slice(layout[0])
    return Preparer(layout[0] if is_single else layout)
