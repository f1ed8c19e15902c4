"""The models that the benchmarks run. Those built here have random weights."""

from itertools import pairwise

import torch
from torch import nn


def mlp(*widths):
    torch.manual_seed(0)
    layers = []
    for inputs, outputs in pairwise(widths or (32, 128, 128, 10)):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Logits(nn.Module):
    """A Hugging Face image classifier as a function of one tensor."""

    def __init__(self, classifier):
        super().__init__()
        self.classifier = classifier
        self.eval()

    def forward(self, pixels):
        return self.classifier(pixels).logits


def convolution(inputs, outputs, size, stride=1):
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Residual(nn.Module):
    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        self.outputs = width * 4 if bottleneck else width
        if bottleneck:
            layers = [*convolution(inputs, width, 1), nn.ReLU(inplace=True)]
            layers += [*convolution(width, width, 3, stride), nn.ReLU(inplace=True)]
            layers += convolution(width, self.outputs, 1)
        else:
            layers = [*convolution(inputs, width, 3, stride), nn.ReLU(inplace=True)]
            layers += convolution(width, width, 3)
        self.body = nn.Sequential(*layers)
        reshapes = stride != 1 or inputs != self.outputs
        shortcut = convolution(inputs, self.outputs, 1, stride) if reshapes else []
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x):
        out = self.body(x)
        out += self.shortcut(x)
        return out.relu_()


def resnet(depth):
    """ResNet-18 or ResNet-50, for 1,000 classes."""
    torch.manual_seed(0)
    layers = [*convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            layers.append(Residual(channels, 64 << stage, stride, bottleneck=depth == 50))
            channels = layers[-1].outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
    return nn.Sequential(*layers, *head).eval()
