"""The module that becomes `torch.sim`: what torch expects of a device, modelled on `torch.cuda`."""

import torch

from . import settings

Device = torch.device | str | int | None

current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache
Stream = torch.Stream
Event = torch.Event


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """Without this, torch 2.11 takes the device for unused, and `synchronize` does nothing."""


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return settings.current.devices


def device(device: Device) -> torch.accelerator.device_index:
    return torch.accelerator.device_index(_index(device))


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def get_rng_state(device: Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(state: torch.Tensor, device: Device = None) -> None:
    _generator(device).set_state(state)


def manual_seed(seed: int) -> None:
    _generator(None).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in range(settings.MAX_DEVICES):
        _generator(index).manual_seed(seed)


def _generator(device: Device) -> torch.Generator:
    return torch.ops.sim.default_generator(_index(device))


def _index(device: Device) -> int:
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    return current_device() if device is None else device
