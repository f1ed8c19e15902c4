"""Small extra calls, which measure a model or check its output and leave no trace."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchferry import rng
from torchferry._base.torch_private import all_modules, compiler_is_loaded


class _Eager:
    """torch has one stance for all threads, so the last of them to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_eager = _Eager()


def may_rewind_rng() -> bool:
    """Only on the main thread: from another, it would make the main thread repeat its draws."""
    return threading.current_thread() is threading.main_thread()


def fork_rng() -> AbstractContextManager[None]:
    return rng.fork() if may_rewind_rng() else nullcontext()


@contextmanager
def probe_context() -> Iterator[None]:
    """Restore the RNG state on exit, and disable torch.compile: this size will not come again."""
    with fork_rng(), _eager if compiler_is_loaded() else nullcontext():
        yield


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


class _Meter(TorchFunctionMode):
    """Notes the memory that operations allocate, but for what they make of weights alone."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self._of_weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = list(_tensors([result]))
        inputs = list(_tensors([*args, *(kwargs or {}).values()])) if outputs else []
        if inputs and all(isinstance(t, nn.Parameter) or id(t) in self._of_weights for t in inputs):
            self._of_weights.update({id(tensor): tensor for tensor in outputs})
        else:
            old = {_address(tensor) for tensor in inputs} - {None}
            new = [tensor for tensor in outputs if _address(tensor) not in old]
            self.sizes += [tensor.numel() * tensor.element_size() for tensor in new]
        return result


def allocations(fn: Callable[[], Any], modules: Sequence[nn.Module]) -> tuple[Any, list[int]]:
    """The result of `fn`, and the bytes of each tensor that it made, if they can be seen."""
    inner = (module for root in modules for module in all_modules(root))
    if any(isinstance(module, torch.jit.ScriptModule) for module in inner):
        return fn(), []
    meter = _Meter()
    with meter:
        return fn(), meter.sizes
