"""Which modules are in train mode while a run trains."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from torchferry._base.torch_private import all_modules
from torchferry._model.modes import restore_modes, set_mode
from torchferry._strategy.ddp import is_wrapper


@contextmanager
def train_mode(modules: Sequence[nn.Module], weights: Sequence[Tensor]) -> Iterator[None]:
    """Train a model that is wholly in eval mode in train mode, but for its frozen parts."""
    optimized = set(map(id, weights))
    with ExitStack() as stack:
        for part in modules:
            root = part.module if is_wrapper(part) else part
            is_trained = any(id(w) in optimized and w.requires_grad for w in root.parameters())
            if is_trained and not any(module.training for module in all_modules(root)):
                stack.callback(restore_modes, root, [])
                set_mode(root, True)
                _rest_frozen(root)
            elif is_trained:
                _check_pretrained(root, optimized)
        yield


def _check_pretrained(root: nn.Module, optimized: set[int]) -> None:
    """`from_pretrained` leaves a backbone in eval mode, which looks like the user's own choice."""
    for name, module in root.named_modules():
        if hasattr(type(module), "from_pretrained") and not module.training:
            resting = [layer for layer in module.modules() if not layer.training]
            weights = [weight for layer in resting for weight in layer.parameters(recurse=False)]
            is_trained = any(id(weight) in optimized and weight.requires_grad for weight in weights)
            if is_trained and any(map(_minds_mode, resting)):
                subject = f"submodule {name!r}" if name else "model"
                warnings.warn(
                    f"The pretrained {subject} is being trained in eval mode, without "
                    "dropout or batch statistics. Call model.train() first, or freeze it.",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return


def _minds_mode(layer: nn.Module) -> bool:
    drops = isinstance(layer, nn.Dropout) and layer.p > 0
    return drops or getattr(layer, "track_running_stats", False)


def _rest_frozen(module: nn.Module) -> None:
    flags = [weight.requires_grad for weight in module.parameters()]
    if flags and not any(flags):
        set_mode(module, False)
        for layer in module.modules():
            # cuDNN passes gradients back through a recurrent layer only in train mode.
            if isinstance(layer, nn.RNNBase) and not layer.dropout:
                layer.train(next(layer.parameters()).is_cuda)
    else:
        for child in module.children():
            _rest_frozen(child)
