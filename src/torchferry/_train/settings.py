"""Warnings for what a resume would get wrong: settings it overrides, optimizers it lacks."""

import warnings
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchferry import tree
from torchferry._train.optimizer import weights_of

Settings = dict[str, Any]

# Learning rates have a check of their own, since nearly every run changes them.
_LEFT_OUT = ("params", "param_names", "lr", "initial_lr", "base_lrs", "_last_lr")


def settings_of(state: object, name: str) -> Settings:
    """Return the numbers, flags and text in `state`, and lists of them, each under its path."""
    if isinstance(state, Mapping) and all(isinstance(key, str) for key in state):
        inner = {f"{name}.{key}": item for key, item in state.items() if key not in _LEFT_OUT}
    elif isinstance(state, list | tuple) and any(isinstance(item, Mapping) for item in state):
        inner = {f"{name}[{number}]": item for number, item in enumerate(state)}
    else:
        return {name: _plain(state)}
    return {k: v for path, item in inner.items() for k, v in settings_of(item, path).items()}


def _plain(value: object) -> object:
    if type(value) in (bool, int, str):
        return value
    if isinstance(value, Real) or (isinstance(value, Tensor) and not value.ndim):
        return float(value)
    if isinstance(value, Mapping):
        return _plain(list(value.items()))
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else None


def warn_overridden(script: Settings, first: Settings, loaded: Settings) -> None:
    """Warn of each setting of the script that the `loaded` ones have replaced.

    `first` is how the saved run began. What that run changed is its state, and no setting.
    """
    changes = [
        f"{name} is {loaded[name]!r} and not {value!r}"
        for name, value in script.items()
        if name in first and name in loaded and first[name] == loaded[name] != value
    ]
    if changes:
        warnings.warn(
            f"The checkpoint overrides this script's settings: {', '.join(changes)}. Use a new "
            "folder, or build them as before and change them in on_run_start.",
            RuntimeWarning,
            stacklevel=2,
        )


def warn_unsaved(stepped: Iterable[Optimizer], saved_weights: list[Tensor], saved: object) -> None:
    """Warn of an optimizer that has other weights, and state that is nowhere in `saved`."""
    listed = set(map(id, saved_weights))
    for optimizer in stepped:
        if listed.issuperset(map(id, weights_of([optimizer]))):
            continue
        moments = _tensor_ids(list(optimizer.state.values()))
        is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
        if moments.isdisjoint(_tensor_ids(saved)) if moments else is_scheduled:
            warnings.warn(
                f"The run steps an optimizer, {type(optimizer).__name__}, that is not among its "
                "parts, so a resume would start it afresh. Add it to parts=.",
                RuntimeWarning,
                stacklevel=2,
            )


def _tensor_ids(state: object) -> set[int]:
    return {id(leaf) for leaf in tree.leaves(state) if isinstance(leaf, Tensor)}
