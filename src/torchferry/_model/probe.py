"""Small extra calls, which measure a model or check its output and leave no trace."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchferry import rng
from torchferry._base.torch_private import all_modules, compiler_is_loaded


class _Eager:
    """Turns compiled code off. torch has one stance for all threads, which the last restores."""

    def __init__(self) -> None:
        self.users = 0
        self._lock = threading.Lock()
        self._stance = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self.users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self.users -= 1
            if not self.users:
                self._stance.close()


_eager = _Eager()
_is_measuring = ContextVar("is_measuring", default=False)


def fork_rng() -> AbstractContextManager[None]:
    """`rng.fork` on the main thread. On another, it would make the main thread repeat its draws."""
    return rng.fork() if threading.current_thread() is threading.main_thread() else nullcontext()


@contextmanager
def probe_context() -> Iterator[None]:
    """Restore the RNG state on exit, and disable torch.compile: this size will not come again."""
    with fork_rng(), _eager if compiler_is_loaded() else nullcontext():
        yield


def runs_eagerly() -> bool:
    """Whether no compiled code can run now."""
    return not compiler_is_loaded() or _eager.users > 0


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # Sparse and opaque tensors have no storage.
        return None


class Usage(NamedTuple):
    """The bytes of each tensor that a call made, and how often it went over its weights."""

    sizes: list[int]
    passes: float = 1.0


class _Meter(TorchFunctionMode):
    """Notes the memory that operations allocate, but for what they make of weights alone."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.reads: Counter[tuple[int | None, int]] = Counter()  # By a weight's address and bytes.
        self._of_weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = list(_tensors([result]))
        inputs = list(_tensors([*args, *(kwargs or {}).values()])) if outputs else []
        weights = [t for t in inputs if isinstance(t, nn.Parameter) or id(t) in self._of_weights]
        if inputs and len(weights) == len(inputs):
            self._of_weights.update({id(tensor): tensor for tensor in outputs})
        else:
            old = {_address(tensor) for tensor in inputs} - {None}
            new = [tensor for tensor in outputs if _address(tensor) not in old]
            self.sizes += map(_bytes, new)
            if func is not nn.functional.embedding:  # It reads a few rows only.
                self.reads.update((_address(weight), _bytes(weight)) for weight in weights)
        return result


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def usage(fn: Callable[[], Any], modules: Sequence[nn.Module]) -> tuple[Any, Usage]:
    """The result of `fn`, and the memory that it used, if that can be seen."""
    inner = (module for root in modules for module in all_modules(root))
    if any(isinstance(module, torch.jit.ScriptModule) for module in inner):
        return fn(), Usage([])
    meter = _Meter()
    token = _is_measuring.set(True)
    try:
        with meter:
            result = fn()
    finally:
        _is_measuring.reset(token)
    read = sum(size * times for (_, size), times in meter.reads.items())
    return result, Usage(meter.sizes, read / sum(size for _, size in meter.reads) if read else 1.0)


def is_measuring() -> bool:
    """Whether a model should now run in plain torch, where its memory can be seen."""
    return _is_measuring.get()
