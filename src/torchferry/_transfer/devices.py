"""Devices by any of their spellings, and what "auto" means."""

import functools
import numbers
import os

import torch

Device = torch.device | str | int | None

CPU = torch.device("cpu")
_SPELLINGS = (torch.device, str, numbers.Integral)
_chosen: torch.device | None = None


@functools.cache
def _accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def default_device() -> torch.device:
    """What `"auto"` means.

    That is the device that was set, else the GPU that `LOCAL_RANK` or `DEFAULT_GPU` numbers,
    else the accelerator, else the CPU.
    """
    if _chosen is not None:
        return _chosen
    accelerator = _accelerator()
    if accelerator is None:
        return CPU
    for variable in ("LOCAL_RANK", "DEFAULT_GPU"):
        if text := os.environ.get(variable):
            if not text.isdecimal() or int(text) >= torch.accelerator.device_count():
                raise ValueError(
                    f"{variable}={text}, but this machine has {torch.accelerator.device_count()} "
                    f"{accelerator.type} device(s). Change it, or call set_default_device."
                )
            return torch.device(accelerator.type, int(text))
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def set_default_device(device: Device) -> None:
    """Choose what `"auto"` means; `None` resets it. torch's own default is not touched.

    >>> set_default_device("meta"); default_device()
    device(type='meta')
    >>> set_default_device(None)
    """
    global _chosen
    _chosen = None if device == "auto" else as_device(device)


def as_device(device: Device) -> torch.device | None:
    """Read a device, check that it is present, and give an accelerator its index."""
    if device is None:
        return None
    if type(device) is str and device == "auto":
        return default_device()
    if isinstance(device, bool) or not isinstance(device, _SPELLINGS):
        raise TypeError(
            f'device={device!r} is not a device. Give a torch.device, a name, an index or "auto".'
        )
    found = _present(device)
    accelerator = _accelerator()
    if accelerator is not None and found.index is None and found.type == accelerator.type:
        return torch.device(found.type, torch.accelerator.current_device_index())
    return found


@functools.lru_cache(maxsize=128, typed=True)
def _present(device: torch.device | str | int) -> torch.device:
    accelerator = _accelerator()
    if isinstance(device, torch.device | str):
        try:
            found = torch.device(device)
        except RuntimeError:
            raise ValueError(
                f'device={device!r} is not a device. Try "auto", "cpu" or "cuda:0".'
            ) from None
    elif device < 0:
        raise ValueError(f'device={device} is not a device index. For the CPU, say "cpu".')
    else:
        found = torch.device(accelerator.type if accelerator else "cuda", int(device))
    if found.type in ("cpu", "meta"):
        return CPU if found.type == "cpu" else torch.device("meta")
    backend = getattr(torch, found.type, None)
    if hasattr(backend, "device_count"):
        count = backend.device_count() if backend.is_available() else 0  # type: ignore[union-attr]
        if (found.index or 0) >= count:
            raise ValueError(
                f"device={device!r} is absent: this machine has {count} {found.type} device(s). "
                'Use "auto" to take the best one present.'
            )
    return found
