"""The random generators that a loader, a dataset or a function keeps in its attributes."""

import random
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torchferry import rng
from torchferry._strategy import Strategy


class EpochSeeded:
    """A loader whose order depends on `seed` and `epoch` alone. It counts as a generator."""

    seed: int
    epoch: int

    def state_dict(self) -> dict[str, int]:
        """The seed and the number of the next epoch."""
        return {"seed": self.seed, "epoch": self.epoch}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.seed = state["seed"]
        self.epoch = state["epoch"]


_LEVELS = 7  # Enough for a loader, a subset, a dataset, a list of transforms and one's generator.
_LONGEST_LIST = 64  # Anything longer is data.
_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random, EpochSeeded)
_OPAQUE = (type, types.ModuleType, torch.Tensor, np.ndarray, random.SystemRandom)


class Generators:
    """The generators in an object's attributes, as a part that a checkpoint can save."""

    def __init__(self, owner: object) -> None:
        self.found = _search(owner)

    def states(self) -> list[Any]:
        return [_get_state(generator) for generator in self.found]

    def restore(self, states: list[Any]) -> bool:
        """Set the generators' states if there is one for each, and return whether there was."""
        if len(states) != len(self.found):
            return False
        for generator, state in zip(self.found, states, strict=True):
            _set_state(generator, state)
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"states": self.states()}

    def load_state_dict(self, state: Any) -> None:
        if not self.restore(state["states"]):
            saved = len(state["states"])
            raise ValueError(f"{saved} random generators were saved, not {len(self.found)}.")


@contextmanager
def preserving_generators(owner: object) -> Iterator[Generators]:
    """Restore an object's own generators on exit."""
    generators = Generators(owner)
    saved = generators.states()
    try:
        yield generators
    finally:
        generators.restore(saved)


@contextmanager
def fixed_seed(owner: object) -> Iterator[None]:
    """Seed the host's global generators and an object's own with 0, and restore them on exit."""
    with rng.fork(), preserving_generators(owner) as own:
        # `rng.seed` would also leave a seed waiting for a GPU that has not started yet.
        generator: Any
        for generator in (random, np.random, torch.default_generator, *own.found):
            if isinstance(generator, torch.Generator):
                generator.manual_seed(0)
            elif isinstance(generator, np.random.Generator):
                _set_state(generator, type(generator.bit_generator)(0).state)
            elif isinstance(generator, EpochSeeded):
                _set_state(generator, {"seed": 0, "epoch": 0})
            else:
                generator.seed(0)
        yield


@contextmanager
def rank_zero_randomness(owner: object, strategy: Strategy) -> Iterator[None]:
    """Give every rank the draws of rank 0, whose generators alone stay advanced afterwards."""
    global_state, own_states = strategy.on_rank_zero(
        lambda: (rng.state(), Generators(owner).states())
    )
    if strategy.rank == 0:
        yield
        return
    with rng.fork(), preserving_generators(owner) as own:
        rng.restore(global_state)
        own.restore(own_states)
        yield


def _search(owner: object) -> list[Any]:
    """Find the generators breadth first. Checkpoints list them in this order, so it must stay."""
    found = []
    seen = set()
    level = [owner]
    for _ in range(_LEVELS):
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


def _get_state(generator: Any) -> Any:
    if isinstance(generator, EpochSeeded):
        return generator.state_dict()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, EpochSeeded):
        generator.load_state_dict(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
