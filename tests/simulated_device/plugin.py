"""Makes the device torch's accelerator, in this process or in a child."""

import os
from pathlib import Path

from . import build, settings

METADATA = {
    "METADATA": "Metadata-Version: 2.1\nName: simulated-device\nVersion: 0\n",
    "entry_points.txt": "[torch.backends]\nsim = simulated_device:register\n",
}


def register() -> None:
    """Build the device if need be, and make it the accelerator for the rest of this process.

    Call it before the first backward pass, which is when autograd counts the devices.
    """
    import torch  # Under `environment`, this import calls `register` itself.

    if hasattr(torch, "sim"):
        return
    from . import autocast, device_module, distributed, layers

    library = build.library()
    torch.utils.rename_privateuse1_backend("sim")
    torch.ops.load_library(library)
    settings.apply(settings.from_environment())
    torch._register_device_module("sim", device_module)
    autocast.register()
    distributed.register()
    layers.register()
    # Otherwise `train` on a pretrained transformers model looks for kernels, and refuses "sim".
    os.environ.setdefault("USE_HUB_KERNELS", "NO")


def environment(devices: int = 1) -> dict[str, str]:
    """Variables that give the device to any process that imports torch, and to its children."""
    settings.Settings(devices=devices)  # A bad count fails here, not in the child.
    build.library()
    paths = [write_entry_point(), Path(__file__).resolve().parents[1]]
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([*map(str, paths), *inherited])),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        settings.DEVICES_VARIABLE: str(devices),
    }


def write_entry_point() -> Path:
    """Write a distribution that declares a torch plug-in, and return the folder that holds it."""
    folder = build.BUILDS / "plugin" / "simulated_device-0.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in METADATA.items():
        # Renamed into place, as another process may be reading it.
        temporary = folder / f"{name}.{os.getpid()}"
        temporary.write_text(text)
        temporary.replace(folder / name)
    return folder.parent
