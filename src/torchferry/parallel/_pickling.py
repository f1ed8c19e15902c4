"""Serialization between a pool and its workers: cloudpickle, with fixes for its pitfalls."""

import importlib
import io
import pickle
import random
import sys
import types
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, TypeGuard

import cloudpickle

if TYPE_CHECKING:
    from torch import Tensor

# A class from a script or notebook travels by value. Were it to come back by value too,
# cloudpickle would overwrite the original's methods with copies that see stale globals.
# So both ends number such classes, and a reply holds only the number.
Classes = dict[int, type]


def pack_request(value: object, classes: Classes) -> bytes:
    """Pickle `value` for a worker, and note in `classes` those that it copies."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, {})
    try:
        pickler.dump(value)
    except Exception as error:
        raise TypeError(
            f"The function or its input cannot be sent to a worker: {error}. "
            "Create such objects inside the function, or pass workers=0."
        ) from error
    pickler.dump(dict(pickler.copied))  # The memo makes these references to the same copies.
    classes.update(pickler.copied)
    return buffer.getvalue()


def unpack_request(data: bytes, classes: Classes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    classes.update(unpickler.load())
    return value


def pack_reply(value: object, classes: Classes) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, classes).dump(value)
    return buffer.getvalue()


def unpack_reply(data: bytes, classes: Classes) -> Any:
    unpickler = _ReplyUnpickler(io.BytesIO(data))
    unpickler.classes = classes
    return unpickler.load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, buffer: io.BytesIO, borrowed: Classes) -> None:
        super().__init__(buffer)
        self.numbers = {id(cls): number for number, cls in borrowed.items()}
        self.copied: Classes = {}
        self.ipc_reducers = ForkingPickler(io.BytesIO()).dispatch_table

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.numbers:
            return _original_class, (self.numbers[id(obj)],)
        if isinstance(obj, (type, types.FunctionType)):
            reduced = super().reducer_override(obj)
            if isinstance(obj, type) and reduced is not NotImplemented:
                self.copied[id(obj)] = obj
            return reduced
        if isinstance(obj, BaseException):
            return _reduce_error(obj)
        home = type(obj).__module__
        if home in _GENERATOR_MODULES and obj is _global_generator(_GENERATOR_MODULES[home]):
            # `from random import random` would otherwise give every worker the same state.
            return _global_generator, (_GENERATOR_MODULES[home],)
        if type(obj) in self.ipc_reducers and not home.startswith(
            ("builtins", "functools", "torch")
        ):
            # A copy of a pipe or a shared value is no use.
            return self.ipc_reducers[type(obj)](obj)
        if _is_narrow_view(obj):  # It would carry the whole tensor that it was cut from.
            copy = obj.detach().clone().requires_grad_(obj.requires_grad)
            vars(copy).update(vars(obj))
            return copy.__reduce_ex__(self.proto)
        return NotImplemented


class _ReplyUnpickler(pickle.Unpickler):
    classes: Classes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _original_class.__name__):
            return self.classes.__getitem__
        return super().find_class(module, name)


def _original_class(number: int) -> type:
    """Only a name to put in the pickle: `_ReplyUnpickler` swaps in its own look-up."""
    raise pickle.UnpicklingError(f"Class {number} is known only to the pool that sent it.")


_GENERATOR_MODULES = {
    "random": "random",
    "numpy.random": "numpy.random",
    "numpy.random.mtrand": "numpy.random",
}


def _global_generator(module: str) -> object:
    return importlib.import_module(module).random.__self__


def reseed() -> None:
    """Give each global generator that is loaded a fresh seed from the operating system."""
    random.seed()
    for name in ("numpy.random", "torch"):
        if module := sys.modules.get(name):
            module.seed()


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
    """Pickle calls an exception's class on its `args`, which suits few constructors."""
    cls = type(error)
    if _in_python(cls, "__reduce__", "__reduce_ex__") or not _in_python(cls, "__new__", "__init__"):
        return NotImplemented
    reduced = error.__reduce__()
    return rebuild_error, (cls, reduced[1]), *reduced[2:]


def _in_python(cls: type, *methods: str) -> bool:
    return any(isinstance(getattr(cls, name), types.FunctionType) for name in methods)


def rebuild_error(cls: type[BaseException], args: Iterable[object]) -> BaseException:
    """Make an exception with the constructor of its built-in base class."""
    bases = (base for base in cls.__mro__ if not _in_python(base, "__new__", "__init__"))
    base: Any = next(base for base in bases if issubclass(base, BaseException))
    error: BaseException = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error
