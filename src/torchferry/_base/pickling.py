"""Pickling through public names, so that moving a private module breaks no stored pickle."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any


class Public:
    """Stands for the public callable `torchferry.<name>`, and is pickled as that name."""

    def __init__(self, name: str) -> None:
        self._path = f"torchferry:{name}"

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        # `copy` and `deepcopy` call what `__reduce__` returns without pickling it.
        return pkgutil.resolve_name(self._path)(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)


def public_call(name: str, /, *args: Any, **keywords: Any) -> tuple[Callable[..., Any], Any]:
    """Return the `__reduce__` value that calls `torchferry.<name>(*args, **keywords)`.

    A subclass may have another constructor and more attributes, so a class that can be subclassed
    uses this in `__reduce_ex__` for its own instances only, and leaves the rest to `super()`.

    >>> import pickle
    >>> class Letters:
    ...     def __reduce__(self):
    ...         return public_call("Chunks", [["a"], ["b"]], lengths=[1, 1])
    >>> pickle.loads(pickle.dumps(Letters()))
    Chunks(2 rows in 2 chunks)
    """
    return functools.partial(Public(name), **keywords), args
