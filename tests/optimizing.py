"""Models that are awkward to optimize, and a comparison with the original."""

import copy
import dataclasses

import torch
from torch import nn
from torch.nn.utils import prune

import torchferry as ferry


def norm(channels=4, kind=nn.BatchNorm2d, **options):
    """A batch norm far from the identity, so that leaving it out shows."""
    layer = kind(channels, **options)
    for tensor in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 2)
    return layer


def images(rows, channels=3, size=6):
    return torch.randn(rows, channels, size, size)


def assert_same(fast, model, *args, **kwargs):
    with torch.no_grad():
        expected = model.eval()(*copy.deepcopy(args), **kwargs)
    found = fast(*args, **kwargs)
    assert type(found) is type(expected)
    ferry.tree.map(
        lambda a, b: torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4), found, expected
    )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.other = nn.Conv2d(3, 4, 3, padding=1), norm(), norm()

    def forward(self, x):
        return self.norm(self.conv(x))


class SharedConvolution(Net):
    def forward(self, x):
        return self.norm(self.conv(x)) * self.other(self.conv(-x)) + self.conv(2 * x)


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.conv.register_forward_hook(lambda module, inputs, output: output.tanh())
        self.register_forward_pre_hook(lambda module, inputs: (inputs[0] + 1,))


class BatchStatistics(Net):
    def __init__(self):
        super().__init__()
        self.norm = norm(track_running_stats=False)


class Pruned(Net):
    def __init__(self):
        super().__init__()
        prune.l1_unstructured(self.conv, "weight", 0.5)


class WritesIntoInput(Net):
    def forward(self, x):
        return super().forward(x.mul_(2))


class BranchesOnRows(Net):
    def forward(self, x):
        return (self.other if len(x) == 3 else self.norm)(self.conv(x)).squeeze()


class BranchesOnValues(Net):
    def forward(self, x):
        y = self.conv(x)
        return self.norm(y) if x.sum() > 0 else y


class Views(Net):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


class Random(Net):
    def forward(self, x):
        return super().forward(x) + torch.rand(())


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@dataclasses.dataclass
class Result:
    features: torch.Tensor
    extras: dict


class Structured(Net):
    def forward(self, x, scale, name="a"):
        y = super().forward(x) * scale[:, None, None, None]
        return y.mean((2, 3)), Result(y, {"best": y.flatten(1).argmax(1), name: None})


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)
