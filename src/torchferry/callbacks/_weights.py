"""Load a model's weights from a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from torch import nn

from torchferry._base.files import PathLike
from torchferry._train.checkpoint import BEST, decode, read, read_newest
from torchferry._train.frozen import (
    FrozenWeights,
    differing,
    fill_state,
    frozen_mismatch,
    live_state,
)
from torchferry._train.modes import modes_of, set_modes
from torchferry.models import unwrap

M = TypeVar("M", bound=nn.Module)
_Saved = tuple[Mapping[str, Any], Mapping[str, str]]
"""A module's state, and the fingerprints of the weights that it leaves out."""


def load_weights(
    model: M,
    folder: PathLike,
    which: Literal["best", "last", "ema"] = "best",
    *,
    part: str | None = None,
) -> M:
    """Load weights from a `Checkpoint`'s folder into `model`, and return it.

    The model keeps its device and its modes. Nothing is written, so the run may still be going.

    Args:
        model: Built as for the run. It may be compiled or wrapped in DDP.
        folder: The folder, or the one file to read.
        which: `"best"` reads `best.pt`, and `"last"` the newest step file. `"ema"` takes the
            averaged weights from that.
        part: The name of the part or `EMA` to load, if several fit the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_weights takes a module first, not a {type(model).__name__}.")
    if which not in ("best", "last", "ema"):
        raise ValueError(f'which must be "best", "last" or "ema", not {which!r}.')
    path, checkpoint = _read(Path(folder), which)
    module = unwrap(model)
    found = _averages(checkpoint, path) if which == "ema" else _modules(checkpoint, path)
    own = live_state(module)
    name, (state, frozen) = _choose(found, part, own, path)
    if changed := FrozenWeights().changed(own, frozen):
        raise frozen_mismatch(path, changed, name)
    # A layer may change its weights with its mode, as to merge an adapter.
    modes = modes_of([module])
    set_modes([module], [False] * len(modes) if which == "ema" else checkpoint["modes"]["now"])
    try:
        module.load_state_dict(fill_state(state, module))
    finally:
        set_modes([module], modes)
    return model


def _read(path: Path, which: str) -> tuple[Path, dict[str, Any]]:
    if not path.exists():
        raise FileNotFoundError(f"There is no {path}. Give the folder that Checkpoint was given.")
    if path.is_dir() and which != "best":
        if (newest := read_newest(path)) is None:
            raise FileNotFoundError(f"{path} holds no step file of a Checkpoint.")
        return newest
    if path.is_dir() and not (path := path / BEST).exists():
        raise FileNotFoundError(
            f'There is no {path}, which Checkpoint writes if it has best=. Try which="last".'
        )
    if (checkpoint := read(path)) is None:
        raise ValueError(f"{path} is damaged, or is not a torchferry checkpoint.")
    return path, checkpoint


def _modules(checkpoint: Mapping[str, Any], path: Path) -> dict[str, _Saved]:
    found = {
        name: (state, checkpoint["frozen"].get(name, {}))
        for name, state in checkpoint["parts"].items()
        if "param_groups" not in state and checkpoint["classes"][name] != "GradScaler"
    }
    if not found:
        raise ValueError(f"{path} holds no model. A Recipe saves only those among its parts=.")
    return found


def _averages(checkpoint: Mapping[str, Any], path: Path) -> dict[str, _Saved]:
    """Return the states of `EMA`, known by their keys, since a subclass has its own name."""
    found = {
        name: (state["module"], state.get("frozen", {}))
        for name, state in checkpoint["callbacks"].items()
        if isinstance(state, dict) and {"module", "updates"} <= state.keys()
    }
    if not found:
        raise ValueError(f'{path} is from a run without an EMA callback. Try which="last".')
    return found


def _choose(
    found: dict[str, _Saved], part: str | None, own: Mapping[str, Any], path: Path
) -> tuple[str, _Saved]:
    """Return the one state that fits the model, with its name."""
    if part is not None and part not in found:
        raise ValueError(f"{path} has no weights named {part!r}. Give part= one of {list(found)}.")
    fitting = {}
    problems = []
    for name in found if part is None else [part]:
        state, frozen = _renamed(decode(found[name][0]), found[name][1], own)
        if problem := differing({**state, **frozen}, own, "this model"):
            problems.append(f"in {name}, {problem}")
        else:
            fitting[name] = state, frozen
    if not fitting:
        raise ValueError(
            f"{path} is from another model: {'; '.join(problems)}. Build it as the run did."
        )
    if len(fitting) > 1:
        raise ValueError(f"In {path}, each of {list(fitting)} fits this model. Name one as part=.")
    return fitting.popitem()


def _renamed(state: Mapping[str, Any], frozen: Mapping[str, str], own: Mapping[str, Any]) -> _Saved:
    """Return both under the model's names, if only DDP or `torch.compile` makes those differ."""

    def bare(name: str) -> str:
        return ".".join(word for word in name.split(".") if word not in ("module", "_orig_mod"))

    saved = [*state, *frozen]
    names = {bare(name): name for name in own}
    if set(saved) == set(own) or sorted(map(bare, saved)) != sorted(names):
        return state, frozen
    return (
        {names[bare(name)]: value for name, value in state.items()},
        {names[bare(name)]: value for name, value in frozen.items()},
    )
