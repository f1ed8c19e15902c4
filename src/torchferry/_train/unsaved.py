"""`UnsavedOptimizers`: notices an optimizer that a run steps and its checkpoints leave out."""

import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchferry import tree
from torchferry._train.parts import Parts


class UnsavedOptimizers:
    def __init__(self) -> None:
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()

        def note(optimizer: Optimizer, *arguments: object) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                self._stepped.add(optimizer)

        with register_optimizer_step_post_hook(note):
            yield

    def check(self, parts: Parts, saved: object) -> None:
        """`saved` is the state of other parts and of callbacks, which may hold an optimizer's."""
        listed = set(map(id, parts.optimized()))
        for optimizer in list(self._stepped):
            groups = optimizer.param_groups
            if all(id(weight) in listed for group in groups for weight in group["params"]):
                continue
            moments = _tensors(list(optimizer.state.values()))
            is_scheduled = any("initial_lr" in group for group in groups)
            if moments.isdisjoint(_tensors(saved)) if moments else is_scheduled:
                warnings.warn(
                    f"The run steps an optimizer, {type(optimizer).__name__}, that is not among "
                    "its parts, so a resume would start it afresh. Add it to parts=.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        self._stepped.clear()


def _tensors(state: object) -> set[int]:
    return {id(leaf) for leaf in tree.leaves(state) if isinstance(leaf, Tensor)}
