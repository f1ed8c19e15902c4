"""Compiles the C++ half of the device, once for each torch, Python and state of the source."""

import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "csrc"
BUILDS = SOURCES.parents[2] / "build" / "simulated_device"

COMPILE = """
import sys
from torch.utils.cpp_extension import load
load("sim", [sys.argv[1]], build_directory=sys.argv[2], is_python_module=False)
"""


def library() -> Path:
    """The path of the shared library, which is built if need be but not loaded."""
    folder = BUILDS / f"torch-{version('torch')}-{sys.implementation.cache_tag}"
    source = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    path = folder / f"sim-{hashlib.sha256(source).hexdigest()[:12]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Unlike torch's own lock file, this lock is released when its holder is killed.
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                compile_to(path)
    return path


def compile_to(path: Path) -> None:
    import ninja

    env = {
        **os.environ,
        # torch looks for ninja on PATH, which lacks it unless the environment is activated.
        "PATH": os.pathsep.join([ninja.BIN_DIR, os.environ.get("PATH", os.defpath)]),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }
    # In another process, because `load` also loads the library, and that registers the device.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        command = [sys.executable, "-c", COMPILE, SOURCES / "library.cpp", scratch]
        subprocess.run(command, env=env, check=True)
        Path(scratch, "sim.so").replace(path)
