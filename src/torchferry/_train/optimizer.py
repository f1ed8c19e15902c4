"""One step of an optimizer, and the optimizers that `fit` takes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from torchferry.tree._walk import apply


def optimizer_step(optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    """Zero the gradients, call `closure`, go backward and step. Return its losses as floats.

    Of a tuple of losses the first is optimised, and of a mapping `"loss"`, or else the first.
    LBFGS calls the closure several times; the result is from before the step.

    >>> w = torch.ones(1, requires_grad=True)
    >>> optimizer_step(torch.optim.SGD([w], lr=0.25), lambda: (w**2).sum()), w.item()
    (1.0, 0.5)
    """
    if not callable(closure):
        raise TypeError("closure must be a function that computes the loss: lambda: loss(...).")
    results: list[Any] = []

    def evaluate() -> Any:
        optimizer.zero_grad()
        with torch.enable_grad():
            loss = losses = closure()
            if isinstance(losses, Mapping) and losses:
                loss = losses["loss"] if "loss" in losses else next(iter(losses.values()))
            elif isinstance(losses, tuple | list) and losses:
                loss = losses[0]
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
                raise TypeError(f"closure must return a tensor of one number, not {found}.")
            loss.backward()
        if not results:
            results.append(apply(_snapshot, losses))
        return loss

    optimizer.step(evaluate)
    return apply(_as_float, results[0])


def _snapshot(leaf: Any) -> Any:
    """A copy, since the step may change the value. Reading it now would wait for the device."""
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _as_float(leaf: Any) -> Any:
    return float(leaf) if isinstance(leaf, Tensor) and leaf.numel() == 1 else leaf


def read_optimizers(given: Any) -> list[Optimizer]:
    optimizers: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError(
            "optimizer must be a torch optimizer, such as torch.optim.AdamW(model.parameters()), "
            f"or a list of them, not {given!r}."
        )
    if len(optimizers) > 1 and any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
        raise ValueError("LBFGS evaluates the loss itself, so it cannot share it with another.")
    owners: dict[int, int] = {}
    for number, optimizer in enumerate(optimizers):
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if (owner := owners.setdefault(id(weight), number)) != number:
                raise ValueError(
                    f"optimizer[{owner}] and optimizer[{number}] hold the same weight, which would "
                    "be stepped twice. Give each weight to one of them."
                )
    return optimizers
