"""What `optimize_for_inference` returns, which the layers below it must recognise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from torchferry._base.pickling import Public, public_call
from torchferry._base.torch_private import all_modules

Steps = tuple[str, ...]

# The names in `.steps`. Pickles, caches and unfinished results hold them, so they never change.
CHANNELS_LAST = "channels-last"
COMPILE = "torch.compile"
CUDA_GRAPHS = "CUDA graphs"
OPENVINO = "OpenVINO"
HALF_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
ALL_STEPS = {CHANNELS_LAST, COMPILE, CUDA_GRAPHS, OPENVINO, *HALF_DTYPES}


class Optimization:
    """A faster stand-in for a module's `forward`."""

    steps: Steps
    __call__: Callable[..., Any]

    @property
    def precision(self) -> Steps:
        """The lower precisions that it computes in, which the weights do not show."""
        return tuple(step for step in self.steps if step in HALF_DTYPES)

    @property
    def reuses_memory(self) -> bool:
        """Whether its activations stay in place from one batch to the next."""
        return OPENVINO in self.steps

    def check_weights(self) -> None:
        """Run in torch while the weights differ from those that its graphs were made from."""
        raise NotImplementedError


class Optimized(nn.Module):
    """A frozen wrapper, always in eval mode, that runs `module` with `steps` applied.

    The model's other attributes show through. `report` tells how the steps were chosen.

    A `library_model`, such as an encoder or a pipeline, is called itself: the runner takes the
    place of its network's `forward`, so the library's own methods are the fast ones too.
    """

    module: Any
    _runner: Optimization
    _library_model: Any = None
    report = ""

    def __init__(self, module: Any, runner: Optimization, library_model: Any = None) -> None:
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
            restore_runner = Public("optimize_for_inference.restore_runner")
            state["_runner"] = restore_runner(state["_modules"]["module"], state.pop("steps"))
        if "_ferry_whole" in state:  # From the second.
            state["_library_model"] = state.pop("_ferry_whole")
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def unwrapped(model: Any) -> Any:
    """Return the pipeline or encoder inside an optimized wrapper, or else `model` itself."""
    if isinstance(model, Optimized) and model._library_model is not None:
        return model._library_model
    return model


def check_optimized_weights(modules: Sequence[nn.Module]) -> None:
    """Make optimized models follow writes through `.data`. Call it at the start of each job."""
    for optimization in optimizations_in(modules):
        optimization.check_weights()


def optimizations_in(modules: Sequence[nn.Module]) -> list[Optimization]:
    """Return the optimizations of these modules and of all modules under them."""
    found = []
    for root in modules:
        for module in all_modules(root):
            # A wrapper holds it as `_runner`. In a library's network it replaces `forward`.
            attributes = vars(module)
            runner = attributes.get("_runner", attributes.get("forward"))
            if isinstance(runner, Optimization):
                found.append(runner)
    return found
