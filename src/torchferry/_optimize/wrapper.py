"""The module that `optimize_for_inference` returns."""

import inspect
from typing import Any

from torch import nn

from torchferry._base.pickling import public_call
from torchferry._model.optimized import Steps, Wrapper
from torchferry._optimize.runner import Runner


class Optimized(Wrapper):
    """A frozen wrapper, always in eval mode, that runs `module` with `steps` applied.

    The model's other attributes show through. `report` tells how the steps were chosen.

    A `library_model`, such as an encoder or a pipeline, is called itself: the runner takes the
    place of its network's `forward`, so the library's own methods are the fast ones too.
    """

    module: Any
    _runner: Runner
    report = ""

    def __init__(self, module: Any, runner: Runner, library_model: Any = None) -> None:
        super().__init__()
        self.training = False
        # Past `nn.Module.__setattr__`, which would register an encoder as a second submodule.
        vars(self).update(_runner=runner, _library_model=library_model)
        self.module = module

    @property
    def steps(self) -> Steps:
        return self._runner.steps

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._library_model is None:
            return self._runner(*args, **kwargs)
        return self._library_model(*args, **kwargs)

    def train(self, mode: bool = True) -> "Optimized":
        """Do nothing, so that training a larger model cannot move the statistics in this one."""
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

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return *public_call("optimize_for_inference.restore_model"), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_runner" not in state:  # From the first release.
            state["_runner"] = Runner(state["_modules"]["module"], state.pop("steps"))
        if "_ferry_whole" in state:  # From the second.
            state["_library_model"] = state.pop("_ferry_whole")
        super().__setstate__(state)  # type: ignore[no-untyped-call]


class OwnForward(nn.Module):
    """Calls a network's own `forward`, whatever has been put in its place."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.training = False

    @property
    def signature(self) -> inspect.Signature:
        return inspect.signature(type(self.network).forward.__get__(self.network))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.network).forward(self.network, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return public_call("optimize_for_inference.restore_forward", self.network)
