"""A module's `state_dict` with frozen weights left out, and made whole again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

# A `state_dict` takes no arguments, and a callback's may be called from within another's.
_left_out: ContextVar[Mapping[int, str] | None] = ContextVar("left_out", default=None)


@contextmanager
def leaving_out(fingerprints: Mapping[int, str] | None) -> Iterator[None]:
    """Tell the `state_dict` calls within which weights to leave out, by `id`."""
    token = _left_out.set(fingerprints)
    try:
        yield
    finally:
        _left_out.reset(token)


def left_out() -> Mapping[int, str] | None:
    """`None`, unless a trainable-only checkpoint is being made."""
    return _left_out.get()


def live_state(module: nn.Module) -> dict[str, Any]:
    """The `state_dict` with the weights themselves, which shows the frozen and the tied."""
    try:
        with torch.no_grad():
            return module.state_dict(keep_vars=True)
    except TypeError:  # An override that takes no arguments.
        return module.state_dict()


def split_state(
    module: nn.Module, fingerprints: Mapping[int, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The state without these weights, and their fingerprints by name."""
    state = live_state(module)
    names = [name for name, value in state.items() if id(value) in fingerprints]
    return state, {name: fingerprints[id(state.pop(name))] for name in names}


def fill_state(saved: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """`saved`, with the module's own values for what it lacks."""
    state = module.state_dict()
    state.update(saved)
    if hasattr(state, "__dict__"):
        vars(state).update(getattr(saved, "__dict__", {}))  # The versions of the saved layers.
    return state


def differing(old: Mapping[Any, Any], new: Mapping[Any, Any], ours: str = "this run") -> str | None:
    """The first difference in names or shapes."""
    for key in (*old, *new):
        if key not in old or key not in new:
            return f"weight {key!r} is only in {'the checkpoint' if key in old else ours}"
        pair = (old[key], new[key])
        if all(isinstance(t, Tensor) and not nn.parameter.is_lazy(t) for t in pair):
            before, now = (tuple(tensor.shape) for tensor in pair)
            if before != now:
                return f"weight {key!r} had shape {before} and now has {now}"
    return None


def frozen_mismatch(source: object, name: str, part: str) -> ValueError:
    return ValueError(
        f"{source} leaves out the frozen weight {name!r} of {part}, which now has other values. "
        "Build the model as it was when that run began: from the same pretrained weights, or "
        "with the same seed, and in the same dtype."
    )
