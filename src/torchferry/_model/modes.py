"""Eval mode: for a while, with each submodule's own mode restored, or for good in a copy."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from torchferry._base.torch_private import all_modules, compiled_original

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
                    training = [module for module in modules if getattr(module, "training", False)]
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
                    if _saved_modes:
                        training = _left_by_others(training)
                    # A `call` may have switched dropout on.
                    if training or [m for m in modules if getattr(m, "training", False)]:
                        restore_modes(root, training)


def _left_by_others(training: list[nn.Module]) -> list[nn.Module]:
    """Hand each module that is also part of a model still in use to that one, to restore later."""
    for modules, their_training in _saved_modes.values():
        shared = set(map(id, modules))
        their_training += [module for module in training if id(module) in shared]
        training = [module for module in training if id(module) not in shared]
    return training


@contextmanager
def refusing_train_mode(known: Sequence[nn.Module], refusals: list[str]) -> Iterator[None]:
    """Raise before, on this thread, an unknown layer that minds its mode runs in train mode."""
    ours = {id(module) for root in known for module in all_modules(root)}
    thread = threading.get_ident()

    def check(layer: nn.Module, inputs: object) -> None:
        is_unknown = threading.get_ident() == thread and id(layer) not in ours
        if is_unknown and layer.training and _depends_on_mode(layer):
            refusals.append(
                f"The model runs a {type(layer).__name__} in train mode. It is in a module that "
                "torchferry could not find, and so could not switch: call .eval() on that first."
            )
            raise ValueError(refusals[-1])

    # A compiled module warns of any global hook.
    is_compiled = any(compiled_original(m) is not None for root in known for m in all_modules(root))
    with nullcontext() if is_compiled else register_module_forward_pre_hook(check):
        yield


def _depends_on_mode(layer: nn.Module) -> bool:
    """Whether its `forward` reads the mode, and it has no dropout that is set to nothing."""
    code = getattr(type(layer).forward, "__code__", None)
    rate = getattr(layer, "p", getattr(layer, "dropout", None))
    return code is not None and "training" in code.co_names and rate != 0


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


def frozen_copy(model: nn.Module) -> nn.Module:
    """Return a deep copy in eval mode, whose weights need no gradients."""
    # `deepcopy` rejects computed tensors, which pruning and the older `weight_norm` leave behind.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    clone = copy.deepcopy(model, computed)
    set_mode(clone, False)
    for parameter in clone.parameters():
        parameter.requires_grad_(False)
    for layer in clone.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # Or cuDNN would join the copied weights at every call.
    return clone
