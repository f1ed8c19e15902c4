"""Temporary eval mode that restores each submodule's own mode."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from torch import nn

from torchferry._base.torch_private import all_modules

_lock = threading.RLock()
# Calls on several threads may share a model, so the last one to leave restores its modes.
_entry_counts: dict[int, int] = {}
_saved_modes: dict[int, tuple[list[nn.Module], list[nn.Module]]] = {}


class EvalMode:
    """A reentrant, thread-safe context that puts modules in eval mode. A class, for speed."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._roots = roots

    def __enter__(self) -> None:
        with _lock:
            for root in self._roots:
                key = id(root)
                if key not in _entry_counts:
                    modules = all_modules(root)
                    training = [module for module in modules if module.training]
                    _saved_modes[key] = modules, training
                    if training:
                        set_mode(root, False)
                _entry_counts[key] = _entry_counts.get(key, 0) + 1

    def __exit__(self, *error: object) -> None:
        with _lock:
            for root in reversed(self._roots):
                key = id(root)
                _entry_counts[key] -= 1
                if not _entry_counts[key]:
                    del _entry_counts[key]
                    modules, training = _saved_modes.pop(key)
                    # A `call` may have switched dropout on.
                    if training or [module for module in modules if module.training]:
                        restore_modes(root, training)


def set_mode(root: nn.Module, training: bool) -> None:
    """`root.train(training)`, which is skipped where it would only set flags, slowly."""
    modules = all_modules(root)
    if not any(map(_has_own_train, modules)):
        for module in modules:
            _set_flag(module, training)
    else:
        with suppress(NotImplementedError):  # An exported module has its mode built in.
            root.train(training)


def restore_modes(root: nn.Module, training: Sequence[nn.Module]) -> None:
    """Leave just these modules in train mode. A `train` of their own may have work to undo."""
    wanted = set(map(id, training))
    for module in all_modules(root):
        flag = id(module) in wanted
        if module.training != flag:
            if _has_own_train(module):
                with suppress(NotImplementedError):
                    module.train(flag)
            _set_flag(module, flag)


def _has_own_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train or "train" in vars(module)


def _set_flag(module: nn.Module, training: bool) -> None:
    if type(module).__setattr__ is nn.Module.__setattr__:
        vars(module)["training"] = training
    else:
        module.training = training
