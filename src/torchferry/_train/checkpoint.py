"""The file of a checkpoint, which `torch.load(weights_only=True)` opens. See docs/formats.md."""

import enum
import functools
import re
import sys
import warnings
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._base.files import atomic_write
from torchferry._convert.arrays import plain

BEST = "best.pt"
STEP_FILE = re.compile(r"step-(\d{9,})\.pt")

_VERSION = 1
_FORMAT = "torchferry checkpoint"
_TRAINABLE_ONLY_FORMAT = "torchferry trainable-only checkpoint"  # The first release must refuse it.
_TAG = "__torchferry__"
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_PRIMITIVES = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}


def write(path: Path, checkpoint: dict[str, Any]) -> None:
    """Write an encoded checkpoint whole or not at all, with checksums."""
    kind = _TRAINABLE_ONLY_FORMAT if "frozen" in checkpoint else _FORMAT
    with atomic_write(path) as draft, draft.open("wb") as file:
        was_checksummed = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(True)
        try:
            torch.save({"format": kind, "version": _VERSION, **checkpoint}, file)
        except RuntimeError as error:  # Closing its archive, torch hides a full disk.
            if isinstance(cause := error.__context__, OSError):
                raise OSError(cause.errno, cause.strerror, str(path)) from None
            raise
        finally:
            torch.serialization.set_crc32_options(was_checksummed)


def read(path: Path) -> dict[str, Any] | None:
    """Return the upgraded checkpoint, still encoded, or `None` if the file is damaged."""
    with path.open("rb") as file:  # A file that we may not open is not a damaged one.
        try:
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None:  # torch itself checks no checksum.
                    return None
            file.seek(0)
            with torch.sparse.check_sparse_tensor_invariants():  # Or torch 2.11 warns.
                checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except (MemoryError, Warning):  # A filter can turn a warning into an error.
            raise
        except Exception:  # Damage shows as errors of many kinds.
            return None
    formats = (_FORMAT, _TRAINABLE_ONLY_FORMAT)
    if not isinstance(checkpoint, dict) or checkpoint.get("format") not in formats:
        raise ValueError(f"{path} is not a torchferry checkpoint. Move it, or use another folder.")
    if checkpoint["version"] > _VERSION:
        raise ValueError(
            f"{path} has format version {checkpoint['version']}, and this release reads up to "
            f"{_VERSION}. Upgrade torchferry."
        )
    return upgrade(checkpoint)


def read_newest(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the newest whole step file and its checkpoint, or `None` if there is no step file."""
    steps = {path: int(m[1]) for path in folder.iterdir() if (m := STEP_FILE.fullmatch(path.name))}
    for path in sorted(steps, key=steps.__getitem__, reverse=True):
        try:
            checkpoint = read(path)
        except FileNotFoundError:
            if path.is_symlink():
                raise
            return read_newest(folder)  # A run has pruned it, and so has written a newer one.
        if checkpoint is not None:
            return path, checkpoint
        warnings.warn(f"{path} is damaged, and is passed over.", RuntimeWarning, stacklevel=2)
    if steps:
        raise ValueError(
            f"Every checkpoint in {folder} is damaged. Restore one, or remove them to start again."
        )
    return None


def upgrade(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint of any release with every key that the format has now."""
    ranks = []
    for own in checkpoint["ranks"]:
        # The loss of an unfinished epoch stands in for the loss since the last evaluation.
        is_known = own["loader"]["is_open"] and "loss" in own["means"]
        unknown = {
            "since_evaluation": {"loss": own["means"]["loss"]} if is_known else {},
            "weight": own["rows"],
            "optimizer_stats": ([], None),
            "callbacks": {},
        }
        ranks.append(unknown | own)
    defaults: dict[str, Any] = {
        "evaluations": [],
        "evaluations_undo": None,
        "groups": {},
        "modes": {"first": None, "now": [], "idle": []},
        "training_weights": [],
        "frozen": {},
    }
    if "experiment" not in checkpoint:
        defaults["experiment"] = _earlier_experiment(checkpoint)
    return {**defaults, **checkpoint, "ranks": ranks}


def _earlier_experiment(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Gather the settings and the sample of the data that earlier releases kept here and there."""
    loader = checkpoint["ranks"][0]["loader"]
    data = {"data": loader.get("data"), "the batches in an epoch": loader["length"]}
    optimizers = dict(checkpoint.get("settings", {}))
    schedulers = {name: optimizers.pop(name) for name in [*optimizers] if ".param_gr" not in name}
    for name, state in checkpoint["callbacks"].items():
        if isinstance(state, dict) and "scheduler" in state:
            schedulers |= {f"{name}.{k}": v for k, v in (state.get("settings") or {}).items()}
    rates = iter(checkpoint.get("rates") or ())
    joined = checkpoint["callbacks"].get("Unfreeze", {}).get("lr")  # Of the first optimizer.
    for name, part in checkpoint["parts"].items():
        groups = checkpoint.get("groups", {}).get(name, {}).get("first", part.get("param_groups"))
        if groups is not None:
            for number, rate in enumerate([*(next(rates, None) for _ in groups), joined]):
                optimizers[f"{name}.param_groups[{number}].lr"] = rate or None
            joined = None
    first = {"data": data, "optimizers": optimizers, "schedulers": schedulers}
    return {"first": first, "latest": {}, "limits": None, "schedulers": []}


def encode(value: Any, where: str) -> Any:
    """Encode `value`, or raise for what `torch.save` would write but could not load back."""
    cls = type(value)
    if cls in _PRIMITIVES:
        return value
    if isinstance(value, Tensor):
        return _tensor(value)
    if cls in (list, tuple):
        if _PRIMITIVES.issuperset(map(type, value)):
            return cls(value)
        return cls(encode(item, f"{where}[{number}]") for number, item in enumerate(value))
    is_dict = cls in (dict, OrderedDict, Counter) and _TAG not in value
    if is_dict and _PRIMITIVES.issuperset(map(type, value)):
        if cls is dict and _PRIMITIVES.issuperset(map(type, value.values())):
            return dict(value)  # As most rows of a long history are.
        items = cls({key: encode(item, f"{where}[{key!r}]") for key, item in value.items()})
        if cls is OrderedDict:
            vars(items).update(vars(value))  # A module's state carries its layers' versions there.
        return items
    kind, *content = _tagged(value, where)
    return {_TAG: kind, "content": encode(content, where)}


def _tensor(tensor: Tensor) -> Tensor | dict[str, object]:
    if torch.nn.parameter.is_lazy(tensor):
        return {_TAG: "lazy", "content": []}
    tensor = plain(tensor).detach()
    # A view would take all of its storage along.
    is_small_view = tensor.layout is torch.strided and type(tensor) is Tensor
    is_small_view = is_small_view and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes
    return tensor.clone() if is_small_view else tensor


def _tagged(value: Any, where: str) -> tuple[Any, ...]:
    """Return the kind and the content of a value that torch cannot load as it is."""
    cls = type(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        raw = torch.from_numpy(np.array(value).reshape(-1).view(np.uint8))
        return "array", raw, value.dtype.str, list(value.shape), isinstance(value, np.generic)
    if isinstance(value, PurePath):
        return "path", str(value)
    if cls is bytes:
        return "bytes", value.hex()
    if cls is deque:
        return "deque", list(value), value.maxlen
    if cls in (set, frozenset):
        return cls.__name__, list(value)
    if cls is range:
        return "range", value.start, value.stop, value.step
    if cls in (dict, OrderedDict, Counter):
        return cls.__name__, list(value.items())
    if cls is defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", list(value.items()), value.default_factory.__name__
    if _imported(cls.__module__, cls.__qualname__) is cls:
        if isinstance(value, enum.Enum):
            return "enum", cls.__module__, cls.__qualname__, value.value
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            return "namedtuple", cls.__module__, cls.__qualname__, list(value)
    if isinstance(value, str) and not isinstance(value, enum.Enum):
        return "str", "".join(value)
    raise TypeError(
        f"{where} is a {cls.__name__}, which a checkpoint cannot hold without pickle. "
        "Make its state_dict return tensors, arrays, numbers, strings, lists and dicts."
    )


def _imported(module: str, name: str) -> Any:
    """Return a class if it is loaded already. Reading a checkpoint never imports anything."""
    try:
        return functools.reduce(
            lambda owner, part: vars(owner)[part], name.split("."), sys.modules[module]
        )
    except (KeyError, TypeError):
        return None


def decode(value: Any) -> Any:
    """Undo `encode`. Dicts are changed in place."""
    if type(value) in (list, tuple):
        return type(value)(map(decode, value))
    if not isinstance(value, dict):
        return value
    if _TAG in value:
        return _untagged(value[_TAG], *decode(value["content"]))
    for key, item in value.items():
        value[key] = decode(item)
    return value


def _untagged(kind: str, *content: Any) -> Any:
    if kind == "array":
        raw, dtype, shape, is_scalar = content
        array = raw.numpy().view(dtype).reshape(shape)
        return array[()] if is_scalar else array
    if kind in ("enum", "namedtuple"):
        module, name, value = content
        cls = _imported(module, name)
        if not (isinstance(cls, type) and issubclass(cls, enum.Enum if kind == "enum" else tuple)):
            raise ValueError(f"The checkpoint holds a {module}.{name}. Import or define it first.")
        return cls(value) if kind == "enum" else tuple.__new__(cls, value)  # type: ignore[type-var]
    builders: dict[str, Any] = {
        "lazy": torch.nn.parameter.UninitializedParameter,
        "path": Path,
        "bytes": bytes.fromhex,
        "defaultdict": lambda items, factory: defaultdict(_FACTORIES[factory], items),
        "Counter": lambda items: Counter(dict(items)),
        **{cls.__name__: cls for cls in (deque, set, frozenset, range, dict, OrderedDict, str)},
    }
    return builders[kind](*content)
