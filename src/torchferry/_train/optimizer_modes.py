"""Optimizers with `train()` and `eval()`, which train at some weights and predict at others."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchferry._batch.digest import digest


class OptimizerModes:
    """Switches them. There and back rounds the weights, so the training weights are set aside."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self.optimizers = [
            part
            for part in parts
            if hasattr(part, "param_groups")
            and all(callable(getattr(part, mode, None)) for mode in ("train", "eval"))
        ]
        self.set_aside: list[Tensor] = []  # The training weights, while in eval mode.
        self._is_evaluating = False
        self._left_at: str | None = None

    def train(self, weights: Sequence[Tensor] = ()) -> None:
        """Go to train mode, and to exactly these weights if any are given."""
        for optimizer in self.optimizers:
            optimizer.train()
        self._put(weights)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Train mode, and eval mode afterwards. A later run goes on from the exact weights."""
        self.begin()
        try:
            yield
        finally:
            self.finish()

    def begin(self) -> None:
        is_untouched = self.set_aside and self._left_at == digest(self.weights())
        self.train(self.set_aside if is_untouched else ())
        self.set_aside, self._is_evaluating = [], False

    def finish(self) -> None:
        if self.optimizers and not self._is_evaluating:
            self._eval()
            self._left_at = digest(self.weights())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self._is_evaluating or not self.optimizers:
            yield
            return
        self._eval()
        try:
            yield
        finally:
            if self.set_aside:
                self.train(self.set_aside)
            self.set_aside, self._is_evaluating = [], False

    def _eval(self) -> None:
        """Nothing is set aside if a callback has chosen eval mode already."""
        before = [weight.detach().clone() for weight in self.weights()]
        self._is_evaluating = True
        if not self._moves("eval", before):
            was_in_eval = self._moves("train", before)
            self._moves("eval", before)
            self._put(before)
            if was_in_eval:
                return
        self.set_aside = before

    def _moves(self, mode: str, before: Sequence[Tensor]) -> bool:
        for optimizer in self.optimizers:
            getattr(optimizer, mode)()
        return not all(map(torch.equal, self.weights(), before))

    def _put(self, values: Sequence[Tensor]) -> None:
        for weight, value in zip(self.weights() if values else (), values, strict=False):
            weight.detach().copy_(value)

    def weights(self) -> list[Tensor]:
        """In the order in which they are set aside."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [w for group in groups for w in group["params"] if not nn.parameter.is_lazy(w)]
