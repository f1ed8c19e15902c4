"""The envelope of a checkpoint. The format is in docs/reference/checkpoints.md."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torchferry._convert.move import to_cpu
from torchferry._strategy import Strategy
from torchferry._train.saving import LOGS
from torchferry._train.storable import encode

FORMAT, VERSION = "torchferry checkpoint", 1
TRAINABLE_ONLY_FORMAT = "torchferry trainable-only checkpoint"  # Earlier releases must refuse it.


def assemble(
    strategy: Strategy, own: Mapping[str, Any], common: Callable[[], Mapping[str, Any]]
) -> dict[str, Any] | None:
    """On rank 0, the state that all ranks have in common, with that of each rank."""
    ranks = strategy.gather_object(to_cpu({key: encode(value, key) for key, value in own.items()}))
    if strategy.rank:
        return None
    # The logs are left to `saving.save`, which has a faster way.
    encoded = {k: v if k in LOGS else encode(v, k) for k, v in common().items()}
    name = TRAINABLE_ONLY_FORMAT if "frozen" in encoded else FORMAT
    return {"format": name, "version": VERSION, **encoded, "ranks": ranks}


def check_world_size(saved: Mapping[str, Any], strategy: Strategy, source: str) -> None:
    if len(saved["ranks"]) != strategy.world_size:
        warnings.warn(
            f"{source} was written by {len(saved['ranks'])} process(es) and there are now "
            f"{strategy.world_size}. The run goes on from step {saved['steps_done']}, but not bit "
            "for bit.",
            RuntimeWarning,
            stacklevel=2,
        )
