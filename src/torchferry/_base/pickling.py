"""Pickles that survive a move: new ones name public things, and a table opens the old ones."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Modules that are gone. A public name in one of them is found under that name.
_OLD_MODULES = """
    _batches _batches.cache _batches.chunks _batches.cursor _batches.fields _batches.find
    _batches.join _batches.loader _batches.pipeline _batches.ragged _batches.sources
    _calling _calling.sizing _inference _inference.api _inference.optimize
    _inference.optimize.module _inference.optimize.search _inference.options _inference.prediction
    _inference.stored _inference.stored.reading _training _training.evaluate _training.fit
    _training.optimizer _training.periodic _training.state _transfer _transfer.convert
    _transfer.devices _transfer.move

    _batch.find _batch.samples _data.cycle _data.hugging_face _data.prefetch _optimize.api
    _optimize.module
    _predict.stored _predict.stored.reading _strategy.strategy _train.kept_rows _train.range_test
    callbacks._averages callbacks._best_weights callbacks._log callbacks._schedule_builder
    dist._gather dist._shard dist._wrap
    parallel._api tree._mappings
"""
_PUBLIC_MODULES = ("", ".callbacks", ".dist", ".parallel")
# Where the private classes in those are now.
_PRIVATE_NAMES = {
    "ArrowDatasetSource": "_data.dataset.ArrowDatasetSource",
    "BestWeights": "callbacks._stopping.BestWeights",
    "Cycle": "_data.resume.Cycle",
    "DatasetRows": "_data.dataset.DatasetSource",
    "Kept": "_train.metrics.Kept",
    "LocalLoader": "dist.LocalLoader",
    "Optimized": "_model.optimized.Optimized",
    "OptimizedWhole": "_model.optimized.Optimized",
    "Options": "_predict.options.Options",
    "Prefetcher": "_data.pipeline.Prefetcher",
    "OwnForward": "_optimize.runner.OwnForward",
    "Preparer": "_batch.fields.Preparer",
    "RangeTest": "_train.find_lr.RangeTest",
    "SingleProcess": "_strategy.Strategy",
    "_Required": "_batch.fields._Required",
    "_Shell": "tree._nodes._MappingState",
}
_GONE = ("Builder", "Cost", "Cursor", "Knowledge", "Sizer", "_Shelf")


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


class _Gone:
    """Takes the place of a class that is gone, and keeps only its attributes."""

    def __new__(cls, *fields: object) -> "_Gone":
        return super().__new__(cls)


def _upgrade_cache(cached: Any, state: dict[str, Any]) -> None:
    cached.__init__(state["dataset"], transform=state["transform"], device=state["_device"])
    cached._items = state["_items"]


def _upgrade_cycle(cycle: Any, state: dict[str, Any]) -> None:
    old = state["_cursor"]
    cycle.__init__(old.loader)
    cursor = {"passes": old.passes, "position": old.position, "is_open": old.is_open}
    cycle.load_state_dict(cycle.state_dict() | cursor | {"opening": old._opening})


# Classes whose state was another in the first release.
_UPGRADES = {
    "_batches.cache.CachedDataset": _upgrade_cache,
    "_batches.cursor.Cycle": _upgrade_cycle,
}


def _upgrading(cls: type, upgrade: Callable[[Any, dict[str, Any]], None]) -> type:
    """Return a subclass whose instances become ordinary ones as they are unpickled."""

    def set_state(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = cls
        upgrade(self, state)

    return type(cls.__name__, (cls,), {"__setstate__": set_state})


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _GONE:
            return _Gone
        found = _find(name)
        upgrade = _UPGRADES.get(f"{self.__name__.partition('.')[2]}.{name}")
        return found if upgrade is None else _upgrading(found, upgrade)


def _find(name: str) -> Any:
    if name in _PRIVATE_NAMES:
        module, _, name = _PRIVATE_NAMES[name].rpartition(".")
        return getattr(importlib.import_module(f"torchferry.{module}"), name)
    for suffix in () if name.startswith("_") else _PUBLIC_MODULES:
        if name in (home := importlib.import_module(f"torchferry{suffix}")).__all__:
            return getattr(home, name)
    raise AttributeError(name)


def register_old_modules() -> None:
    for name in _OLD_MODULES.split():
        sys.modules[f"torchferry.{name}"] = _OldModule(f"torchferry.{name}")
