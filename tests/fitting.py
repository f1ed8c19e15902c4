"""A small classification task, and `fit` with defaults for it."""

import copy

import torch
from jobs import columns
from torch import nn
from torch.nn.functional import cross_entropy

import torchferry as ferry

x, y = columns()


def fit(model, data=(x, y), lr=0.1, **options):
    options.setdefault("optimizer", torch.optim.SGD(model.parameters(), lr=lr))
    return ferry.fit(
        model, data, **{"loss": cross_entropy, "epochs": 1, "device": "cpu", **options}
    )


def twins(make=lambda: nn.Linear(4, 3)):
    model = make()
    return model, copy.deepcopy(model)
