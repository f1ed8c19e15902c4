"""Optimizers: one step of one, those that `fit` takes, and their groups and rates."""

import threading
from collections.abc import Callable, Iterable, Mapping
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
    """Copy a loss, which the step may change. Reading it now would wait for the device."""
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _as_float(leaf: Any) -> Any:
    return float(leaf) if isinstance(leaf, Tensor) and leaf.numel() == 1 else leaf


def check_optimizers(given: Any) -> list[Optimizer]:
    """Return `fit`'s `optimizer` as a list of optimizers that can share one loss."""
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
        for weight in weights_of([optimizer]):
            if (owner := owners.setdefault(id(weight), number)) != number:
                raise ValueError(
                    f"optimizer[{owner}] and optimizer[{number}] hold the same weight, which would "
                    "be stepped twice. Give each weight to one of them."
                )
    return optimizers


def groups_of(optimizers: Iterable[Any]) -> list[dict[str, Any]]:
    """Return the parameter groups of all these optimizers."""
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def weights_of(optimizers: Iterable[Any]) -> list[Tensor]:
    """Return the weights of all these optimizers."""
    return [w for each in optimizers for group in each.param_groups for w in group["params"]]


def learning_rates(optimizers: Iterable[Optimizer]) -> list[float]:
    """Return the rate of each parameter group that has one."""
    return [float(group["lr"]) for group in groups_of(optimizers) if group.get("lr") is not None]


def initial_rates(optimizers: Iterable[Optimizer]) -> list[float]:
    """Return each group's rate before any scheduler changed it, or 0 if it has none."""
    return [float(each.get("initial_lr", each.get("lr")) or 0) for each in groups_of(optimizers)]


def update_group(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """Set a group's settings. A rate that is a tensor stays one: a compiled step may hold it."""
    for key, value in settings.items():
        if key == "lr" and isinstance(group[key], Tensor):
            group[key].fill_(value)
        else:
            group[key] = value


def on_this_thread(fn: Callable[[Optimizer], object]) -> Callable[..., None]:
    """Return a global optimizer hook that calls `fn(optimizer)` only for this thread's steps."""
    thread = threading.get_ident()

    def hook(optimizer: Optimizer, *arguments: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            fn(optimizer)

    return hook
