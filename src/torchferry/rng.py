"""The global RNG state of Python, NumPy, torch and its devices: seed, save and restore."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torchferry._base.options import check_integer

__all__ = ["fork", "restore", "seed", "state"]


def seed(n: int) -> None:
    """Seed every global generator with `n`, from 0 up to 2**64 - 1.

    >>> seed(1); first = torch.rand(1)
    >>> seed(1); bool(torch.rand(1) == first)
    True
    """
    n = check_integer("The seed", n, least=0)
    if n >= 2**64:
        raise ValueError(f"The seed must be below 2**64, not {n}.")
    random.seed(n)
    np.random.seed(n if n < 2**32 else divmod(n, 2**32))
    torch.manual_seed(n)


def state() -> dict[str, Any]:
    """The state of every generator, as values that `torch.load(weights_only=True)` accepts.

    The GPUs are included once one of them is in use.
    """
    numpy_state: dict[str, Any] = np.random.get_state(legacy=False)
    inner = {key: np.asarray(value).tolist() for key, value in numpy_state["state"].items()}
    return {
        "python": random.getstate(),
        "numpy": numpy_state | {"state": inner},
        "torch": torch.get_rng_state(),
        "devices": {name: torch.get_device_module(name).get_rng_state(name) for name in _devices()},
    }


def restore(state: Mapping[str, Any]) -> None:
    """Restore what `state()` returned. The state of an absent device is skipped."""
    if not isinstance(state, Mapping) or not state.keys() >= {"python", "numpy", "torch"}:
        raise ValueError("restore takes what rng.state() returned. To set a seed, use rng.seed.")
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    for name, saved in state.get("devices", {}).items():
        module = torch.get_device_module(name)
        if module.is_available() and (torch.device(name).index or 0) < module.device_count():
            if hasattr(module, "init"):
                module.init()  # Or a seed that is waiting for the device would overwrite this.
            module.set_rng_state(saved.cpu(), name)


@contextmanager
def fork() -> Iterator[None]:
    """Restore every generator on leaving the block.

    >>> with fork():
    ...     inside = torch.rand(1)
    >>> bool(torch.rand(1) == inside)
    True
    """
    saved = state()
    try:
        yield
    finally:
        restore(saved)


def _devices() -> list[str]:
    """Name the accelerators if they are in use. Asking an idle one for its state would start it.

    The current one comes last and has no index, since a resumed process may be given another.
    """
    device = torch.accelerator.current_accelerator()
    if device is None:
        return []
    module = torch.get_device_module(device)
    if not getattr(module, "is_initialized", module.is_available)():
        return []
    others = set(range(module.device_count())) - {torch.accelerator.current_device_index()}
    return [*(f"{device.type}:{index}" for index in sorted(others)), device.type]
