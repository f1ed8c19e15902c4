"""Everything that a run needs to go on, as one dict. The format is in docs/checkpoints.md."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchferry import rng
from torchferry._convert.move import to_cpu
from torchferry._strategy.group import collect, is_main, rank, world_size
from torchferry._train.means import merged, numbers, recordable
from torchferry._train.parts import Parts
from torchferry._train.recipe import Recipe
from torchferry._train.storable import encode
from torchferry.models import unwrap

FORMAT, VERSION = "torchferry checkpoint", 1


def _named_callbacks(recipe: Recipe) -> dict[str, Any]:
    """Keyed by class and by turn within it, so that adding a callback does not displace others."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in recipe._hooks.callbacks:
        if hasattr(callback, "state_dict"):
            name = type(callback).__name__
            named[f"{name}_{seen[name]}" if seen[name] else name] = callback
            seen[name] += 1
    return named


def _bare(part: Any) -> Any:
    return unwrap(part) if isinstance(part, nn.Module) else part


def _is_common(part: Any) -> bool:
    """Whether a part is the same on every rank."""
    return isinstance(part, nn.Module | Optimizer | torch.GradScaler)


def capture(recipe: Recipe) -> dict[str, Any] | None:
    """Every rank calls this, and rank 0 gets the snapshot."""
    state, parts = recipe.state, recipe._parts.named
    own = {
        "rng": rng.state(),
        "loader": recipe._feed.state_dict(),
        "means": recipe._means.state_dict(),
        "output": numbers(state.output),
        "rows": state._rows,
        "parts": {name: part.state_dict() for name, part in parts.items() if not _is_common(part)},
    }
    ranks = collect(to_cpu({key: encode(value, key) for key, value in own.items()}))
    if not is_main():
        return None
    common = {
        "epoch": state.epoch,
        "epoch_batch": state.epoch_batch,
        "steps_done": state.steps_done,
        "metrics": recordable(state.metrics),
        "history": state.history,
        "evaluated": state._evaluated,
        "skipped": state._skipped,
        "owed": recipe._owed,
        "classes": {name: type(_bare(part)).__name__ for name, part in parts.items()},
        "parts": {name: _bare(p).state_dict() for name, p in parts.items() if _is_common(p)},
        "loose": recipe._parts.loose(),
        "trainable": [recipe._parts.first_trainable, recipe._parts.trainable()],
        "rates": recipe._parts.first_rates,
        "callbacks": {name: c.state_dict() for name, c in _named_callbacks(recipe).items()},
    }
    encoded = {key: encode(value, key) for key, value in common.items()}
    return {"format": FORMAT, "version": VERSION, **encoded, "ranks": ranks}


def restore(recipe: Recipe, saved: Mapping[str, Any], source: str) -> None:
    """Put a snapshot back. One of another model raises before anything has changed."""
    if problem := _mismatch(recipe, saved):
        raise ValueError(
            f"{source} is from another model or optimizer: {problem}. "
            "Give Checkpoint a new folder, or build them as they were."
        )
    ranks = saved["ranks"]
    own = ranks[rank() % len(ranks)]
    for name, part in recipe._parts.named.items():
        _bare(part).load_state_dict((saved if _is_common(part) else own)["parts"][name])
    _check_rates(recipe._parts, saved.get("rates"), source)
    # What the run froze or thawed is put back, unless the script now starts from other flags.
    if saved["trainable"][0] == recipe._parts.first_trainable:
        for weight, flag in zip(recipe._parts.weights(), saved["trainable"][1], strict=True):
            weight.requires_grad = flag
    with torch.no_grad():
        for weight, value in zip(recipe._parts.loose(), saved["loose"], strict=True):
            weight.copy_(value)
    for name, callback in _named_callbacks(recipe).items():
        if name in saved["callbacks"]:
            callback.load_state_dict(saved["callbacks"][name])

    state = recipe.state
    state.epoch, state.epoch_batch = saved["epoch"], saved["epoch_batch"]
    state.steps_done, state.history = saved["steps_done"], saved["history"]
    state.metrics, state._evaluated = saved["metrics"], saved["evaluated"]
    state.output, state._rows, state._skipped = own["output"], own["rows"], saved["skipped"]
    recipe._owed = saved["owed"]
    recipe._feed.load_state_dict(own["loader"])
    # The sums of the old ranks are dealt out to the new, so that each counts once.
    recipe._means.load_state_dict(merged(old["means"] for old in ranks[rank() :: world_size()]))
    if rank() < len(ranks):
        rng.restore(own["rng"])
    if len(ranks) != world_size():
        warnings.warn(
            f"{source} was written by {len(ranks)} process(es) and there are now {world_size()}. "
            f"The run goes on from step {state.steps_done}, but not bit for bit.",
            RuntimeWarning,
            stacklevel=2,
        )


def _check_rates(parts: Parts, first: list[float] | None, source: str) -> None:
    if first is not None and parts.first_rates not in (first, parts.rates()):
        warnings.warn(
            f"The optimizer has learning rates of {parts.first_rates}, but they are replaced by "
            f"those in {source}, which began at {first}. Use a new folder, or build the optimizer "
            "as before and change its rates in on_run_start.",
            RuntimeWarning,
            stacklevel=2,
        )
    parts.first_rates = first or parts.first_rates


def _mismatch(recipe: Recipe, saved: Mapping[str, Any]) -> str | None:
    parts = recipe._parts.named
    if saved["classes"].keys() != parts.keys():
        return f"it holds the parts {list(saved['classes'])} and this run has {list(parts)}"
    for name, part in parts.items():
        before, now = saved["classes"][name], type(_bare(part)).__name__
        if _is_common(part) != (name in saved["parts"]) or (
            isinstance(part, Optimizer) and before != now
        ):
            return f"its {name} is a {before} and this one is a {now}"
        if isinstance(part, Optimizer):
            groups = (saved["parts"][name]["param_groups"], part.param_groups)
            old, new = ([len(group["params"]) for group in side] for side in groups)
            if old != new:
                return f"its {name} has groups of {old} weights and this one of {new}"
        elif isinstance(part, nn.Module):
            problem = _differing(saved["parts"][name], _bare(part).state_dict())
            if problem:
                return f"in {name}, {problem}"
    return _differing(dict(enumerate(saved["loose"])), dict(enumerate(recipe._parts.loose())))


def _differing(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> str | None:
    for key in (*old, *new):
        if key not in old or key not in new:
            return f"weight {key!r} is only in {'the checkpoint' if key in old else 'this run'}"
        pair = (old[key], new[key])
        if all(isinstance(t, Tensor) and not nn.parameter.is_lazy(t) for t in pair):
            before, now = (tuple(tensor.shape) for tensor in pair)
            if before != now:
                return f"weight {key!r} had shape {before} and now has {now}"
    return None
