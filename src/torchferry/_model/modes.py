"""Put modules in eval mode for a while, and give each its own mode back."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from torch import nn

from torchferry._base.torch_private import all_modules

_lock = threading.RLock()
# Calls on several threads may share a model, so the last one to leave restores its modes.
_users: dict[int, int] = {}
_before: dict[int, tuple[list[nn.Module], list[nn.Module]]] = {}


class EvalMode:
    """A context that can be entered again, from any thread. It is a class for speed."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._roots = roots

    def __enter__(self) -> None:
        with _lock:
            for root in self._roots:
                key = id(root)
                if key not in _users:
                    modules = all_modules(root)
                    training = [module for module in modules if module.training]
                    _before[key] = modules, training
                    if training:
                        set_mode(root, False)
                _users[key] = _users.get(key, 0) + 1

    def __exit__(self, *error: object) -> None:
        with _lock:
            for root in reversed(self._roots):
                key = id(root)
                _users[key] -= 1
                if not _users[key]:
                    del _users[key]
                    modules, training = _before.pop(key)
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
