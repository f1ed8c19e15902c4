"""Requests to workers and their replies: cloudpickle, with fixes for its pitfalls."""

import importlib
import io
import itertools
import pickle
import random
import sys
import traceback
import types
import weakref
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, TypeGuard

import cloudpickle

if TYPE_CHECKING:
    from torch import Tensor

# A class from a script or notebook travels by value. Were it to come back by value too,
# cloudpickle would overwrite the original's methods with copies that see stale globals.
# So a reply names such a class by the original's id.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_original_ids: dict[type, int] = {}  # In a worker, of the classes that it has received.

_GENERATOR_MODULES = {
    "random": "random",
    "numpy.random": "numpy.random",
    "numpy.random.mtrand": "numpy.random",
}
# Reading an item from one of these cannot change an earlier item.
_STEADY_ITERATORS: tuple[type, ...] = (
    type(iter([])),
    type(iter(())),
    type(iter(range(0))),
    itertools.repeat,
)


def pack_request(value: object, sent_classes: set[type]) -> bytes:
    """Pickle `value` for a worker. `sent_classes` keeps the classes that it copies alive."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, {})
    try:
        pickler.dump(value)
    except Exception as error:
        raise cannot_send(error) from error
    copied = dict(pickler.copied_classes)
    pickler.dump(copied)  # The pickler's memo makes these references to the same copies.
    _sent_classes.update(copied)
    sent_classes.update(copied.values())
    return buffer.getvalue()


def cannot_send(reason: object) -> TypeError:
    return TypeError(
        f"The function or its input cannot be sent to a worker: {reason}. "
        "Create such objects inside the function, or pass workers=0."
    )


class LazyRequest:
    """Packs `value` only when it is pickled itself, and unpickles as the packed bytes."""

    def __init__(self, value: object, sent_classes: set[type]) -> None:
        self._value = value
        self._sent_classes = sent_classes

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (pack_request(self._value, self._sent_classes),)


class _Copy:
    """Packs an item at once, and unpickles as the item was then."""

    def __init__(self, item: object, sent_classes: set[type]) -> None:
        self._data = pack_request(item, sent_classes)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack_request, (self._data,)


def copied_as_read(items: Iterator[Any], sent_classes: set[type]) -> Iterator[Any]:
    """Copy each item before the next is read, since a source may refill one buffer."""
    if isinstance(items, _STEADY_ITERATORS):
        return items
    return (item if _is_immutable(item) else _Copy(item, sent_classes) for item in items)


def _is_immutable(item: object) -> bool:
    if type(item) is tuple:
        return all(map(_is_immutable, item))
    return type(item) in (int, float, str, bytes)


def unpack_request(data: bytes) -> Any:
    modules_before = len(sys.modules)
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    _original_ids.update({cls: original for original, cls in unpickler.load().items()})
    if len(sys.modules) != modules_before:
        # A module that seeds on import has seeded every worker alike.
        random.seed()
        for name in ("numpy.random", "torch"):
            if module := sys.modules.get(name):
                module.seed()
    return value


class Reply:
    """Packs a result at once, and unpickles as that result."""

    def __init__(self, value: object) -> None:
        try:
            self.data = _dumps(value, _original_ids)
        except Exception as error:
            raise TypeError(
                f"The result cannot be sent back: {error}. Return plain data."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


class WorkerTraceback(Exception):
    """The cause of an error from a worker. It shows where the error was raised."""


class ErrorReply(Exception):
    """Unpickles as the closest copy of `error` that can be pickled, with its traceback."""

    def __init__(self, error: BaseException) -> None:
        self._traceback = "".join(traceback.format_exception(error)).rstrip()
        summary = "".join(traceback.format_exception_only(error)).strip()
        self._error: BaseException = RuntimeError(f"A task raised {summary}")
        if not isinstance(error, SystemExit):  # It would end the caller silently.
            with suppress(Exception):
                self._error = _picklable_copy(error)

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_traceback, (Reply(self._error), self._traceback)


def _with_traceback(error: BaseException, text: str) -> BaseException:
    BaseException.__setattr__(error, "__cause__", WorkerTraceback(f"\n{text}"))  # Even if frozen.
    return error


def _picklable_copy(error: BaseException) -> BaseException:
    """Return `error`, or a copy without the arguments and attributes that cannot be pickled."""
    if _is_picklable(error):
        return error
    copy = _new_error(type(error), error.args if _is_picklable(error.args) else (str(error),))
    vars(copy).update({name: value for name, value in vars(error).items() if _is_picklable(value)})
    str(copy)  # It raises if the message needs an attribute that was dropped.
    return copy


def _is_picklable(value: object) -> bool:
    try:
        return type(pickle.loads(_dumps(value, {}))) is type(value)
    except Exception:
        return False


def _dumps(value: object, original_ids: dict[type, int]) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, original_ids).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, buffer: io.BytesIO, original_ids: dict[type, int]) -> None:
        super().__init__(buffer)
        self._original_ids = original_ids
        self._ipc_reducers = ForkingPickler(io.BytesIO()).dispatch_table
        self.copied_classes: dict[int, type] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in self._original_ids:
            return _original_class, (self._original_ids[obj],)
        if isinstance(obj, (type, types.FunctionType)):
            reduced = super().reducer_override(obj)
            if isinstance(obj, type) and reduced is not NotImplemented:
                self.copied_classes[id(obj)] = obj
            return reduced
        if isinstance(obj, BaseException):
            return _reduce_error(obj)
        home = type(obj).__module__
        if home in _GENERATOR_MODULES and obj is _global_generator(_GENERATOR_MODULES[home]):
            # `from random import random` would otherwise give every worker the same state.
            return _global_generator, (_GENERATOR_MODULES[home],)
        is_copied = home.startswith(("builtins", "functools", "torch"))
        if type(obj) in self._ipc_reducers and not is_copied:
            return self._ipc_reducers[type(obj)](obj)  # A copy of a pipe or a lock is no use.
        if _is_narrow_view(obj):  # It would carry the whole tensor that it was cut from.
            copy = obj.detach().clone().requires_grad_(obj.requires_grad)
            vars(copy).update(vars(obj))
            return copy.__reduce_ex__(self.proto)
        return NotImplemented


def _original_class(original_id: int) -> type:
    return _sent_classes[original_id]


def _global_generator(module: str) -> object:
    return importlib.import_module(module).random.__self__


def _is_narrow_view(obj: object) -> "TypeGuard[Tensor]":
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and isinstance(obj, torch.Tensor)
        and not isinstance(obj, (torch.nn.Parameter, torch.nn.UninitializedBuffer))
        and obj.layout == torch.strided
        and not obj.is_nested
        and obj.untyped_storage().nbytes() > obj.nbytes
    )


def _reduce_error(error: BaseException) -> Any:
    """Reduce an exception so that it is rebuilt without its own constructor."""
    # Pickle would call the class on `error.args`, which suits few constructors.
    cls = type(error)
    if _in_python(cls, "__reduce__", "__reduce_ex__") or not _in_python(cls, "__new__", "__init__"):
        return NotImplemented
    reduced = error.__reduce__()
    return _new_error, (cls, reduced[1]), *reduced[2:]


def _new_error(cls: type[BaseException], args: tuple[object, ...]) -> BaseException:
    """Make an exception with the constructor of its built-in base class."""
    bases = (base for base in cls.__mro__ if not _in_python(base, "__new__", "__init__"))
    base: Any = next(base for base in bases if issubclass(base, BaseException))
    error: BaseException = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def _in_python(cls: type, *methods: str) -> bool:
    return any(isinstance(getattr(cls, name), types.FunctionType) for name in methods)
