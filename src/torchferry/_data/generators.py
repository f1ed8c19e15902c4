"""The random generators that a loader keeps for itself."""

import random
import types
from typing import Any

import numpy as np
import torch

from torchferry._data.batches import Batches

_DEPTH = 5  # Loader, subset, dataset, list of transforms, transform, and then its generator.
_LONGEST_LIST = 64  # Anything longer is data.
_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random, Batches)
_OPAQUE = (type, types.ModuleType, torch.Tensor, np.ndarray, random.SystemRandom)


def find_generators(loader: Any) -> list[Any]:
    """Those in the attributes of the loader, its sampler, its dataset and their transforms."""
    found, seen, level = [], set(), [loader]
    for _ in range(_DEPTH + 2):
        below: list[Any] = []
        for item in level:
            if id(item) in seen or isinstance(item, _OPAQUE):
                continue
            seen.add(id(item))
            if isinstance(item, _KINDS):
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


def get_state(generator: Any) -> Any:
    if isinstance(generator, Batches):
        return generator.state_dict()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, Batches):
        generator.load_state_dict(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
