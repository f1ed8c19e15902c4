"""A copy of a model that only predicts."""

import copy

from torch import Tensor, nn

from torchferry._model.modes import set_mode


def frozen_copy(model: nn.Module) -> nn.Module:
    """Return a deep copy in eval mode, whose weights need no gradients."""
    # `deepcopy` rejects computed tensors, which pruning and the older `weight_norm` leave behind.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    clone = copy.deepcopy(model, computed)
    set_mode(clone, False)
    for parameter in clone.parameters():
        parameter.requires_grad_(False)
    for layer in clone.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # Or cuDNN would join the copied weights at every call.
    return clone
