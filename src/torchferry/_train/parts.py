"""The models, optimizers and other objects that a run changes."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchferry._base.torch_private import all_modules
from torchferry._convert.move import move_module, move_weight
from torchferry._model.modes import restore_modes, set_mode
from torchferry.dist._wrap import wrappers_in


class Parts:
    def __init__(self, parts: Mapping[str, Any] | None, device: torch.device | None) -> None:
        if not isinstance(parts, Mapping | None):
            raise TypeError('parts must map names to objects: parts={"model": model, ...}.')
        self.named = dict(parts or {})
        for name, part in self.named.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise TypeError(
                    f"parts[{name!r}] is a {type(part).__name__}, which has no state_dict and "
                    "load_state_dict, so it cannot be saved. Wrap a second loader in ferry.cycle."
                )
        self.modules = [part for part in self.named.values() if isinstance(part, nn.Module)]
        self.optimizers = [part for part in self.named.values() if isinstance(part, Optimizer)]
        self.first_trainable, self.first_rates = self.trainable(), self.rates()
        if device is not None:
            for module in self.modules:
                move_module(module, device)
            for weight in self.loose():
                if weight.is_cpu and weight.device != device:
                    move_weight(weight, device)
            for optimizer in self.optimizers:
                if optimizer.state:  # Loading puts each moment where its weight now is.
                    optimizer.load_state_dict(optimizer.state_dict())

    def weights(self) -> list[Tensor]:
        return [weight for module in self.modules for weight in module.parameters()]

    def trainable(self) -> list[bool]:
        return [weight.requires_grad for weight in self.weights()]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def rates(self) -> list[float]:
        """Each group's learning rate, before any scheduler changed it if that is known."""
        return [float(group.get("initial_lr", group.get("lr")) or 0) for group in self._groups()]

    def optimized(self) -> list[Tensor]:
        return [weight for group in self._groups() for weight in group["params"]]

    def loose(self) -> list[Tensor]:
        """Weights that an optimizer changes and no module holds, such as a learnt temperature."""
        held = set(map(id, self.weights()))
        return [weight for weight in self.optimized() if id(weight) not in held]

    def check_wrapped(self) -> None:
        wrapped = {id(w) for wrapper in wrappers_in(self.modules) for w in wrapper.parameters()}
        for name, part in self.named.items():
            weights = part.parameters() if isinstance(part, nn.Module) else ()
            if any(weight.requires_grad and id(weight) not in wrapped for weight in weights):
                raise ValueError(
                    f"parts[{name!r}] is trainable but not wrapped, so each rank would train its "
                    "own copy. Use ferry.dist.wrap(model), here and in the step, or freeze it."
                )

    @contextmanager
    def training(self) -> Iterator[None]:
        """Train a model that is wholly in eval mode in train mode, but for its frozen parts."""
        optimized = set(map(id, self.optimized()))
        with ExitStack() as stack:
            for part in self.modules:
                root = (
                    part.module if isinstance(part, nn.parallel.DistributedDataParallel) else part
                )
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
