"""What a test can change about the device, and what it can read from it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

MAX_DEVICES = 2
DEVICES_VARIABLE = "SIMULATED_DEVICES"


@dataclass(frozen=True)
class Settings:
    """The fields of the C++ struct of the same name, in its order."""

    devices: int = 1
    memory: int = 2 * 2**30
    float64: bool = True
    streams: bool = True
    keeps_parameters: bool = True
    max_keeps_nan: bool = True

    def __post_init__(self) -> None:
        if not 1 <= self.devices <= MAX_DEVICES:
            raise ValueError(f"devices must be from 1 to {MAX_DEVICES}, not {self.devices}.")


current = Settings()


def from_environment() -> Settings:
    return Settings(devices=int(os.environ.get(DEVICES_VARIABLE, 1)))


def apply(settings: Settings) -> None:
    import torch

    global current
    torch.ops.sim.configure(*astuple(settings))
    current = settings


@contextmanager
def configured(
    *,
    devices: int | None = None,
    memory: int | None = None,
    float64: bool = True,
    streams: bool = True,
    keeps_parameters: bool = True,
    max_keeps_nan: bool = True,
) -> Iterator[None]:
    """Change the device for all threads, and restore it and the current device index on exit.

    Args:
        devices: How many there are. None leaves it as it is.
        memory: Each device's capacity in bytes, which tensors that already exist count against.
            None leaves it as it is.
        float64: If false, allocating float64 or complex128 raises TypeError, as on MPS.
        streams: If false, making a stream, pinning memory and `get_memory_info` raise.
        keeps_parameters: If false, `Module.to` replaces the Parameter objects, as on XLA.
        max_keeps_nan: If false, the infinity norm drops NaN, as on MPS.
    """
    import torch

    previous, index = current, torch.accelerator.current_device_index()
    apply(
        Settings(
            devices=previous.devices if devices is None else devices,
            memory=previous.memory if memory is None else memory,
            float64=float64,
            streams=streams,
            keeps_parameters=keeps_parameters,
            max_keeps_nan=max_keeps_nan,
        )
    )
    try:
        yield
    finally:
        apply(previous)
        torch.accelerator.set_device_index(index)


def host_waits() -> int:
    """How often the host has waited for a whole stream or device.

    Blocking copies, `item`, `nonzero` and `synchronize` count. Waits for an event do not.
    """
    import torch

    return torch.ops.sim.host_waits()
