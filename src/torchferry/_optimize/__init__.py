"""A faster equivalent of a model, found by trying each step on an example."""

import functools
import importlib.metadata
import importlib.util
import json
import numbers
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import torch
import xxhash
from torch import nn

from torchferry import rng
from torchferry._base.files import PathLike, atomic_write
from torchferry._convert.devices import CPU
from torchferry._model.identity import identity_of
from torchferry._model.optimized import ALL_STEPS, Optimized, Steps
from torchferry._optimize import openvino_graph
from torchferry._optimize.agreement import Tolerance
from torchferry._optimize.runner import OwnForward, Runner
from torchferry._optimize.search import Search
from torchferry._optimize.subject import Subject, subject_of


def optimize_for_inference(
    model: Any,
    example: Any,
    *,
    compile: bool = True,
    tolerance: Tolerance = None,
    backend: Literal["torch", "openvino"] | None = None,
    cache: PathLike | None = None,
    progress: bool | None = None,
) -> Optimized:
    """Return a faster copy of `model` in eval mode, which takes any batch size.

    Each candidate is checked against the original on `example`, and timed on it. `.steps` names
    what was kept, and `.report` tells why. Steps that fail are dropped with one warning.

    >>> net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    >>> fast = optimize_for_inference(net, torch.randn(4, 3, 8, 8), compile=False)
    >>> fast(torch.randn(1, 3, 8, 8)).shape
    torch.Size([1, 8, 6, 6])

    Args:
        model: A module, a `SentenceTransformer`, a `CrossEncoder` or a pipeline.
        example: A typical batch: a tuple is spread as positional arguments and a mapping as
            keywords. For the last three kinds of model, a list of raw rows.
        compile: `False` leaves out what is slow to set up: `torch.compile`, CUDA graphs, and
            OpenVINO unless `backend` names it.
        tolerance: How far a row's output may move, as a fraction of its norm, which lets bfloat16
            and float16 compete. A function `(original, candidate) -> bool` can judge instead.
        backend: `"torch"` or `"openvino"`. By default, the faster of those that are installed.
        cache: A folder that keeps the choice, so that a later process skips the search.
        progress: Whether to show the search. By default it shows if it takes long.
    """
    subject = subject_of(model, example)
    tolerance = _check_tolerance(tolerance)
    backends = _backends(backend, compile, subject)
    path = None if cache is None else _cache_file(cache, subject, tolerance, backends, compile)
    with _undisturbed(subject.module):
        # If the file is missing or damaged, or its choice fails now, the choice is made again.
        with suppress(Exception):
            if path and ALL_STEPS.issuperset((stored := json.loads(path.read_bytes()))["steps"]):
                best = Search(subject, tolerance).rebuilt(tuple(stored["steps"]))
                best.report = f"{stored['report']}\nThis is from {path}."
                return best
        search = Search(subject, tolerance)
        best = search.run(backends, compile, progress)
    # If every step failed, the example may be to blame, so that is not stored.
    if path and (best.steps or not search.failures):
        stored = {"version": 1, "steps": best.steps, "report": best.report}
        with atomic_write(path) as temporary:
            temporary.write_text(json.dumps(stored, indent=1), encoding="utf-8")
    if search.failures:
        dropped = " ".join(
            f"Dropped {' and '.join(steps)} ({why})." for why, steps in search.failures.items()
        )
        warnings.warn(f"optimize_for_inference: {dropped}", RuntimeWarning, stacklevel=2)
    return best


# Pickles name these attributes, so that the classes can move. The names and arguments must stay.
vars(optimize_for_inference).update(
    restore_model=functools.partial(object.__new__, Optimized),
    restore_runner=Runner,
    restore_forward=OwnForward,
)


def with_steps(model: Any, example: Any, steps: Steps, tolerance: float | None) -> Optimized:
    """Return the model with the steps that another process chose, checked on the example."""
    subject = subject_of(model, example)
    with _undisturbed(subject.module):
        return Search(subject, tolerance).rebuilt(steps)


def _check_tolerance(tolerance: Any) -> Tolerance:
    if tolerance is None or callable(tolerance):
        return tolerance  # type: ignore[no-any-return]
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real):
        raise TypeError(f"tolerance must be a number, a function or None, not {tolerance!r}.")
    if not 0 <= float(tolerance) < float("inf"):
        raise ValueError(f"tolerance must be a fraction such as 0.03, not {tolerance!r}.")
    return float(tolerance)


def _backends(backend: str | None, compile: bool, subject: Subject) -> list[str]:
    suits_openvino = subject.device == CPU and subject.floats in (None, torch.float32)
    if backend is None:
        is_tried = compile and suits_openvino and importlib.util.find_spec("openvino") is not None
        return ["torch", "openvino"] if is_tried else ["torch"]
    if backend not in ("torch", "openvino"):
        raise ValueError(f'backend must be "torch", "openvino" or None, not {backend!r}.')
    if backend == "openvino":
        if not suits_openvino:
            raise ValueError(
                f"OpenVINO runs a float32 model on the CPU, but this one has {subject.floats} on "
                f"{subject.device}. Move or cast it, or leave backend out."
            )
        openvino_graph.load()
    return [backend]


def _cache_file(
    folder: PathLike, subject: Subject, tolerance: Tolerance, backends: list[str], compile: bool
) -> Path:
    """Return the file that keeps the choice for this model, these options and this machine."""
    about: list[object] = [backends, compile, torch.get_num_threads()]
    for package in ("torchferry", "torch", "openvino"):
        with suppress(importlib.metadata.PackageNotFoundError):
            about.append(importlib.metadata.version(package))
    about += [platform.machine(), platform.processor(), subject.device.type]
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        about += [line for line in lines if line.startswith(("model", "flags", "Features"))]
    if subject.device.type in ("cuda", "xpu"):
        about.append(torch.get_device_module(subject.device).get_device_name(subject.device))
    about.append(identity_of({"model": subject.model, "tolerance": tolerance}))
    Path(folder).mkdir(parents=True, exist_ok=True)  # Before the search, which takes long.
    return Path(folder, f"{xxhash.xxh3_64_hexdigest(ascii(about).encode())}.json")


@contextmanager
def _undisturbed(module: nn.Module) -> Iterator[None]:
    """Restore the random state and the buffers afterwards, since calls may change them."""
    held = [
        (layer, name, buffer)
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False)
    ]
    with torch.inference_mode(False), torch.no_grad(), rng.fork(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The compiler has many, and none is for our caller.
        copies = {id(buffer): buffer.clone() for _, _, buffer in held}
        try:
            for layer, name, buffer in held:
                setattr(layer, name, copies[id(buffer)])
            yield
        finally:
            for layer, name, buffer in held:
                setattr(layer, name, buffer)
