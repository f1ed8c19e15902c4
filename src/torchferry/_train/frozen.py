"""Frozen weights: which are still as the script built them, and `state_dict`s without those."""

from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from torchferry._batch.digest import digest

_COLUMNS = 1021  # A prime, so that the rows of a weight fall on different columns.
_BLOCK = 32

# While a trainable-only checkpoint is made, the fingerprints of what it leaves out, by `id`. A
# `state_dict` takes no arguments, and a callback's may be called from within another's.
left_out: ContextVar[Mapping[int, str] | None] = ContextVar("left_out", default=None)


class FrozenWeights:
    """The weights that have been neither trainable nor changed since `watch`."""

    def __init__(self, modules: Sequence[nn.Module] = ()) -> None:
        self._modules = modules
        self._first: dict[int, tuple[Tensor, str | None]] | None = None
        self._fingerprints: dict[int, tuple[Tensor, str, str]] = {}

    def watch(self) -> None:
        """Note the weights as they are, before a checkpoint is loaded. Only the first call does."""
        if self._first is None:
            weights = (weight for module in self._modules for weight in module.parameters())
            self._first = {id(weight): (weight, quick_checksum(weight)) for weight in weights}

    def exclude(self, weights: Iterable[Tensor]) -> None:
        """Count these weights as changed from now on."""
        for weight in weights:
            (self._first or {}).pop(id(weight), None)

    def fingerprints(self) -> dict[int, str]:
        """Return the fingerprint of each weight that is still unchanged, by its `id`."""
        found = {}
        for key, (weight, first) in list((self._first or {}).items()):
            if weight.requires_grad or first is None or quick_checksum(weight) != first:
                self.exclude([weight])
            else:
                found[key] = self._fingerprint(weight, first)
        return found

    def matches(self, weight: object, fingerprint: str) -> bool:
        if not isinstance(weight, Tensor):
            return False
        checksum = quick_checksum(weight)
        return fingerprint == (self._fingerprint(weight, checksum) if checksum else digest(weight))

    def changed(self, state: Mapping[str, object], fingerprints: Mapping[str, str]) -> str | None:
        """Return the name of the first weight in `state` that does not match its fingerprint."""
        names = (k for k, old in fingerprints.items() if not self.matches(state.get(k), old))
        return next(names, None)

    def _fingerprint(self, weight: Tensor, checksum: str) -> str:
        known = self._fingerprints.get(id(weight))
        if known is None or known[1] != checksum:
            known = self._fingerprints[id(weight)] = weight, checksum, digest(weight.data)
        return known[2]


def quick_checksum(weight: Tensor) -> str | None:
    """Return a quick checksum, made on the weight's device, or `None` if it has no plain bytes."""
    # torch's version counter would miss a write through `.data`.
    if nn.parameter.is_lazy(weight) or type(values := weight.data) is not Tensor:
        return None
    if values.layout != torch.strided or values.is_meta or values.is_quantized or values.is_nested:
        return None
    if not (rows := values.nbytes // (8 * _COLUMNS)):
        return digest(values.clone())  # NumPy's view of a storage would fix its size for good.
    try:
        raw = values.reshape(-1).contiguous().view(torch.uint8)
        body, tail = raw.tensor_split([rows * 8 * _COLUMNS])
        body = body.clone() if body.storage_offset() % 8 else body
        sums = _column_sums(body.view(torch.int64).view(rows, _COLUMNS))
    except RuntimeError:  # Not every device can view its memory as another dtype.
        return None
    return digest((f"{values.dtype}{values.shape}", sums, tail.clone()))


def _column_sums(words: Tensor) -> Tensor:
    """Sum the rows in blocks that fit the processor's cache, which halves the time."""
    blocks = len(words) // _BLOCK
    sums = words[: blocks * _BLOCK].view(blocks, _BLOCK, _COLUMNS).sum(1).sum(0)
    return sums + words[blocks * _BLOCK :].sum(0)


def live_state(module: nn.Module) -> dict[str, Any]:
    """Return the `state_dict` with the weights themselves, which shows the frozen and the tied."""
    try:
        with torch.no_grad():
            return module.state_dict(keep_vars=True)
    except TypeError:  # An override that takes no arguments.
        return module.state_dict()


def split_state(
    module: nn.Module, fingerprints: Mapping[int, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the state without these weights, and their fingerprints by name."""
    state = live_state(module)
    names = [name for name, value in state.items() if id(value) in fingerprints]
    return state, {name: fingerprints[id(state.pop(name))] for name in names}


def fill_state(saved: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """Return `saved`, with the module's own values for what it lacks."""
    state = module.state_dict()
    state.update(saved)
    if hasattr(state, "__dict__"):
        vars(state).update(getattr(saved, "__dict__", {}))  # The versions of the saved layers.
    return state


def differing(old: Mapping[Any, Any], new: Mapping[Any, Any], ours: str = "this run") -> str | None:
    """Describe the first difference in names or shapes, if there is one."""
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
