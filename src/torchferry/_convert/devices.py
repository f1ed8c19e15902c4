"""Devices by any of their spellings, what "auto" means, and what a device can do."""

import functools
import numbers
import os

import torch

from torchferry._base.messages import option

Device = torch.device | str | int | None

CPU = torch.device("cpu")
_SPELLINGS = (torch.device, str, numbers.Integral)
_SINGLE_PRECISION = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_ASSUMED_MEMORY = 4 * 2**30
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",  # The CPU.
    "not enough memory",  # The CPU, on Windows.
    "invalid buffer size",  # MPS.
    "status_alloc_failed",  # cuBLAS, cuDNN, cuSPARSE and their ROCm twins.
    "out_of_device_memory",  # XPU.
)
_chosen: torch.device | None = None


@functools.cache
def _accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def is_accelerator(device: torch.device) -> bool:
    accelerator = _accelerator()
    return accelerator is not None and device.type == accelerator.type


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
    count = torch.accelerator.device_count()
    if (local_rank := _index_in("LOCAL_RANK")) is not None:
        # Ranks that share a device talk through gloo, which carries no tensors but CUDA's.
        if ranks_share_devices() and accelerator.type != "cuda":
            return CPU
        return torch.device(accelerator.type, local_rank % count)
    if (index := _index_in("DEFAULT_GPU")) is None:
        index = torch.accelerator.current_device_index()
    elif index >= count:
        raise ValueError(
            f"DEFAULT_GPU={index}, but this machine has {count} {accelerator.type} device(s). "
            "Change it, or call set_default_device."
        )
    return torch.device(accelerator.type, index)


def ranks_share_devices() -> bool:
    """Whether this machine runs more ranks than it has accelerators."""
    ranks = max(_index_in("LOCAL_WORLD_SIZE") or 1, (_index_in("LOCAL_RANK") or 0) + 1)
    return ranks > torch.accelerator.device_count()


def _index_in(variable: str) -> int | None:
    text = os.environ.get(variable)
    if text and not text.isdecimal():
        raise ValueError(f"{variable}={text} is not a number. Change it, or unset it.")
    return int(text) if text else None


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
    if found is not CPU and found.index is None and is_accelerator(found):
        # Under torchrun every process starts on device 0, until its script chooses another.
        index = torch.accelerator.current_device_index() or _index_in("LOCAL_RANK") or 0
        return torch.device(found.type, index % torch.accelerator.device_count())
    return found


@functools.lru_cache(maxsize=128, typed=True)
def _present(device: torch.device | str | int) -> torch.device:
    accelerator = _accelerator()
    if isinstance(device, torch.device | str):
        try:
            found = torch.device(device)
        except RuntimeError:
            raise ValueError(
                f'{option("device", device)} is not a device. Try "auto", "cpu" or "cuda:0".'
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


def supported(dtype: torch.dtype, device: torch.device | None) -> torch.dtype:
    """The dtype itself, or its 32-bit form on a device without float64, such as MPS."""
    if dtype not in _SINGLE_PRECISION or device is None or _has_float64(device):
        return dtype
    return _SINGLE_PRECISION[dtype]


@functools.cache
def _has_float64(device: torch.device) -> bool:
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return False
    return True


@functools.cache
def copies_async(device: torch.device | None) -> bool:
    """Whether the device has the pinned memory and the streams for non-blocking copies."""
    # MPS has them in name only, and can corrupt such a copy.
    if device is None or not is_accelerator(device) or device.type == "mps":
        return False
    try:
        torch.empty(1, device="cpu", pin_memory=True)
        torch.Stream(device)
    except RuntimeError as error:  # A plug-in device need not have either.
        if is_out_of_memory(error):
            raise
        return False
    return True


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that memory ran out. Many back ends say so only in its text."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    text = str(error).lower()
    return any(phrase in text for phrase in _OUT_OF_MEMORY)


def free_memory(device: torch.device) -> int:
    """The bytes that new tensors can take on an accelerator, counting the allocator's cache."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    try:
        cached = torch.accelerator.memory_reserved(device)
        cached -= torch.accelerator.memory_allocated(device)
        return torch.accelerator.get_memory_info(device)[0] + cached
    except RuntimeError:  # A plug-in device need not tell.
        return _ASSUMED_MEMORY
