"""`FrozenWeights`: which weights are still as the script built them, and so need no copy."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from torchferry._batch.digest import digest

_COLUMNS = 1021  # A prime, so that the rows of a weight fall on different columns.
_BLOCK = 32


class FrozenWeights:
    """The weights that have been neither trainable nor changed since `watch`."""

    def __init__(self, modules: Sequence[nn.Module] = ()) -> None:
        self._modules = modules
        self._first: dict[int, tuple[Tensor, str | None]] | None = None
        self._fingerprints: dict[int, tuple[Tensor, str, str]] = {}

    def watch(self) -> None:
        """Call this before a checkpoint is loaded. Only the first call counts."""
        if self._first is None:
            weights = (weight for module in self._modules for weight in module.parameters())
            self._first = {id(weight): (weight, _checksum(weight)) for weight in weights}

    def exclude(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            (self._first or {}).pop(id(weight), None)

    def fingerprints(self) -> dict[int, str]:
        """By each weight's `id`. One that is missing once is missing from then on."""
        found = {}
        for key, (weight, first) in list((self._first or {}).items()):
            if weight.requires_grad or first is None or _checksum(weight) != first:
                self.exclude([weight])
            else:
                found[key] = self._fingerprint(weight, first)
        return found

    def matches(self, weight: object, fingerprint: str) -> bool:
        if not isinstance(weight, Tensor):
            return False
        checksum = _checksum(weight)
        return fingerprint == (self._fingerprint(weight, checksum) if checksum else digest(weight))

    def changed(self, state: Mapping[str, object], fingerprints: Mapping[str, str]) -> str | None:
        """The name of the first weight in `state` that does not match its fingerprint."""
        names = (k for k, old in fingerprints.items() if not self.matches(state.get(k), old))
        return next(names, None)

    def _fingerprint(self, weight: Tensor, checksum: str) -> str:
        known = self._fingerprints.get(id(weight))
        if known is None or known[1] != checksum:
            known = self._fingerprints[id(weight)] = weight, checksum, digest(weight.data)
        return known[2]


def _checksum(weight: Tensor) -> str | None:
    """A test for change that runs on the weight's device, at the speed of its memory.

    torch's version counter would miss a write through `.data`. It is `None` for a weight whose
    values are not plain bytes.
    """
    if nn.parameter.is_lazy(weight) or type(values := weight.data) is not Tensor:
        return None
    if values.layout != torch.strided or values.is_meta or values.is_quantized or values.is_nested:
        return None
    if not (rows := values.nbytes // (8 * _COLUMNS)):
        return digest(values.clone())  # NumPy's view of a storage would fix its size for good.
    try:
        raw = values.reshape(-1).contiguous().view(torch.uint8)
        body, tail = raw[: rows * 8 * _COLUMNS], raw[rows * 8 * _COLUMNS :].clone()
        body = body.clone() if body.storage_offset() % 8 else body
        sums = _column_sums(body.view(torch.int64).view(rows, _COLUMNS))
    except RuntimeError:  # Not every device can view its memory as another dtype.
        return None
    return digest((f"{values.dtype}{values.shape}", sums, tail))


def _column_sums(words: Tensor) -> Tensor:
    """In blocks that fit the processor's cache, which halves the time."""
    blocks = len(words) // _BLOCK
    sums = words[: blocks * _BLOCK].view(blocks, _BLOCK, _COLUMNS).sum(1).sum(0)
    return sums + words[blocks * _BLOCK :].sum(0)
