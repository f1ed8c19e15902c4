"""Keeps the pickles of earlier releases loading, which name private modules that have moved."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and where its classes are now.
_MOVED = {
    "_batches.cache": "_data.cache",
    "_batches.chunks": "_batch.chunks",
    "_batches.cursor": "_data.cycle",
    "_batches.fields": "_batch.fields",
    "_batches.find": "_batch.find",
    "_batches.join": "_batch.collate",
    "_batches.loader": "_data.batches",
    "_batches.pipeline": "_data.prefetch",
    "_batches.ragged": "_batch.ragged",
    "_batches.sources": "_data.dataset",
    "_calling.sizing": "_model.sizing",
    "_inference.api": "_predict.api",
    "_inference.optimize.module": "_optimize.module",
    "_inference.optimize.search": "_optimize.api",
    "_inference.options": "_predict.options",
    "_inference.prediction": "_predict.engine",
    "_inference.stored.reading": "_predict.stored.reading",
    "_training.evaluate": "_train.evaluate",
    "_training.fit": "_train.fit",
    "_training.optimizer": "_train.optimizer",
    "_training.periodic": "_train.periodic",
    "_training.state": "_train.state",
    "_transfer.convert": "_convert.tensors",
    "_transfer.devices": "_convert.devices",
    "_transfer.move": "_convert.move",
}


class _Attributes:
    """Takes the place of a class that is gone, and keeps only its attributes."""


def _upgrade_predictor(predictor: Any, state: dict[str, Any]) -> None:
    vars(predictor).update(state, _known={}, _one_batch={})


def _upgrade_cache(cached: Any, state: dict[str, Any]) -> None:
    cached.__init__(state["dataset"], transform=state["transform"], device=state["_device"])
    cached._items = state["_items"]


def _upgrade_cycle(cycle: Any, state: dict[str, Any]) -> None:
    old = state["_cursor"]
    cycle.__init__(old.loader)
    place = {"passes": old.passes, "position": old.position, "is_open": old.is_open}
    cycle.load_state_dict(cycle.state_dict() | place | {"opening": old._opening})


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"torchferry.{module}"), name)


def _upgrading(cls: type, upgrade: Callable[[Any, dict[str, Any]], None]) -> type:
    """A subclass whose instances become ordinary ones as they are unpickled."""

    def set_state(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = cls
        upgrade(self, state)

    return type(cls.__name__, (cls,), {"__setstate__": set_state})


_CHANGED: dict[str, Callable[[], Any]] = {
    "CachedDataset": lambda: _upgrading(_find("_data.cache", "CachedDataset"), _upgrade_cache),
    "Cycle": lambda: _upgrading(_find("_data.cycle", "Cycle"), _upgrade_cycle),
    "Predictor": lambda: _upgrading(_find("_predict.predictor", "Predictor"), _upgrade_predictor),
    "DatasetRows": lambda: _find("_data.dataset", "DatasetSource"),
    **dict.fromkeys(("Cursor", "Knowledge", "_Shelf"), lambda: _Attributes),
}


class _OldModules:
    """A finder and loader for the old names, and for no others."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package == "torchferry" and any(f"{old}.".startswith(f"{inner}.") for old in _MOVED):
            return ModuleSpec(name, self, is_package=inner not in _MOVED)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def look_up(name: str) -> Any:
            if new is None or name.startswith("__"):
                raise AttributeError(name)
            return _CHANGED[name]() if name in _CHANGED else _find(new, name)

        new = _MOVED.get(module.__name__.partition(".")[2])
        vars(module)["__getattr__"] = look_up


def serve_old_modules() -> None:
    sys.meta_path.append(_OldModules())
