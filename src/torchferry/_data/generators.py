"""The random generators that a loader keeps for itself."""

import random
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_DEPTH = 5  # Loader, subset, dataset, list of transforms, transform, and then its generator.
_LONGEST_LIST = 64  # Anything longer is data.
_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_OPAQUE = (type, types.ModuleType, torch.Tensor, np.ndarray, random.SystemRandom)


def find_generators(loader: object) -> list[Any]:
    """Those in the attributes of the loader, its sampler, its dataset and their transforms."""
    # Checkpoints list their states in the order of this search, so it must not change.
    found, seen, level = [], set(), [loader]
    for _ in range(_DEPTH + 2):
        below: list[Any] = []
        for item in level:
            if id(item) in seen or isinstance(item, _OPAQUE):
                continue
            seen.add(id(item))
            if isinstance(item, _KINDS) or _is_seeded_loader(item):
                found.append(item)
            if isinstance(item, list | tuple | dict):
                if len(item) <= _LONGEST_LIST:
                    below += item.values() if isinstance(item, dict) else item
            else:
                # A loader that keeps its live iterator would show other attributes on each run.
                state = getattr(item, "__dict__", {})
                below += [value for value in state.values() if not hasattr(type(value), "__next__")]
        level = below
    return found


def _is_seeded_loader(item: object) -> bool:
    """`Batches`, whose seed and epoch stand in for a generator."""
    return hasattr(type(item), "_ferry_seeded")


@contextmanager
def preserving_generators(loader: object) -> Iterator[None]:
    """Restore the loader's own generators on exit."""
    saved = [(generator, get_state(generator)) for generator in find_generators(loader)]
    try:
        yield
    finally:
        for generator, state in saved:
            set_state(generator, state)


def get_state(generator: Any) -> Any:
    if _is_seeded_loader(generator):
        return generator.state_dict()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if _is_seeded_loader(generator):
        generator.load_state_dict(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


class Generators:
    """The generators in an object's attributes, as a part that a checkpoint can save."""

    def __init__(self, owner: object) -> None:
        self.found = find_generators(owner)

    def state_dict(self) -> dict[str, Any]:
        return {"states": [get_state(generator) for generator in self.found]}

    def load_state_dict(self, state: Any) -> None:
        for generator, saved in zip(self.found, state["states"], strict=True):
            set_state(generator, saved)
