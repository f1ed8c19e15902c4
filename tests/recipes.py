"""Recipes whose every step can be worked out by hand."""

import functools

import torch
from torch import nn

import torchferry as ferry
from torchferry import Recipe


class Diary:
    def __init__(self):
        self.entries = []
        for event in (
            "run_start",
            "epoch_start",
            "batch_start",
            "batch_end",
            "epoch_end",
            "run_end",
        ):
            setattr(self, f"on_{event}", functools.partial(self.note, event))

    def note(self, event, state):
        self.entries.append((event, state.epoch, state.epoch_batch, state.steps_done))


def sgd():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)


class Counter(nn.Module):
    """Its weight counts the steps, and `scores` says how good each count is."""

    def __init__(self, scores=()):
        super().__init__()
        self.count, self.scores = nn.Parameter(torch.zeros(())), scores

    def train_step(self, batch, optimizer):
        assert self.training
        return {"loss": ferry.optimizer_step(optimizer, lambda: -self.count)}

    def validation_step(self, batch):
        assert not self.training and not torch.is_grad_enabled()
        return {"loss": self.scores[int(self.count) - 1]}

    def after_train(self):
        return {"count": self.count}


def counting(scores, *callbacks, train=(0,), **options):
    model = Counter(scores)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    valid = [0] if scores else None
    return model, Recipe.from_model(
        model, train, valid, optimizer=optimizer, callbacks=callbacks, **options
    )
