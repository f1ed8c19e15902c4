"""The module that `optimize_for_inference` returns."""

import inspect
from typing import Any

from torch import nn

from torchferry._model.adapters import foreign_model
from torchferry._model.optimized import LibraryWrapper
from torchferry._optimize.runner import Runner
from torchferry._optimize.steps import ALL, Steps


class Optimized(nn.Module):
    """A frozen wrapper, always in eval mode, that runs `module` with `steps` applied.

    The model's other attributes show through. `report` tells how the steps were chosen.
    """

    module: Any
    _runner: Runner
    report = ""

    def __init__(self, module: Any, runner: Runner) -> None:
        super().__init__()
        self.training = False
        vars(self).update(_runner=runner)
        self.module = module

    @property
    def steps(self) -> Steps:
        return self._runner.steps

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._runner(*args, **kwargs)

    def train(self, mode: bool = True) -> "Optimized":
        """Does nothing, so that training a larger model cannot move the statistics in this one."""
        return self

    def extra_repr(self) -> str:
        return f"steps={self.steps}"

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in ("module", "training") or hasattr(type(self), name)
        if not is_own and hasattr(self.module, name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_runner" not in state:  # The first release's, which may name a step that is gone.
            steps = tuple(step for step in state.pop("steps") if step in ALL)
            state["_runner"] = Runner(state["_modules"]["module"], steps)
        super().__setstate__(state)  # type: ignore[no-untyped-call]


class OptimizedWhole(Optimized, LibraryWrapper):
    """Another library's model, whose network has the runner in place of its `forward`.

    So the library's own methods, such as `encode`, are the fast ones.
    """

    def __init__(self, model: Any, runner: Runner) -> None:
        foreign = foreign_model(model)
        assert foreign is not None
        super().__init__(foreign.owner, runner)
        vars(self).update(_library_model=model, _ferry_whole=model)
        if foreign.owner is not foreign.module:  # So that a pipeline's weights are ours too.
            self.add_module("_network", foreign.module)

    def install(self) -> None:
        vars(self._runner.module.network)["forward"] = self._runner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._library_model(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.setdefault("_library_model", state["_ferry_whole"])
        super().__setstate__(state)


class OwnForward(nn.Module):
    """Calls a network's own `forward`, whatever has been put in its place."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.training = network, False

    @property
    def signature(self) -> inspect.Signature:
        return inspect.signature(type(self.network).forward.__get__(self.network))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.network).forward(self.network, *args, **kwargs)
