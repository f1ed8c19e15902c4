"""A model with a frozen backbone, and a script that trains it. torchrun can run this file."""

import os
import signal
import sys
from pathlib import Path

import torch
from fitting import fit, x, y
from jobs import At
from torch import nn

import torchferry as ferry
from torchferry.callbacks import EMA, Checkpoint, EarlyStopping


def build(width=6):
    """The backbone's values are exact, so that they are the same on every machine."""
    backbone = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width)).requires_grad_(False)
    for weight in backbone.parameters():
        weight.copy_((torch.arange(weight.numel()) % 7 - 3).view_as(weight) / 4)
    return nn.Sequential(backbone, nn.Dropout(0.2), nn.Linear(width, 3))


def adapt(folder, steps, *, small=True, model=None, at=None, kind=torch.optim.Adam, **options):
    """`at` maps a step to a function of the model. Returns the model, its average and the state."""
    ferry.rng.seed(0)
    model = build() if model is None else model
    ema = EMA(model, 0.5)
    saving = Checkpoint(folder, every_steps=2, best="valid_loss", trainable_only=small)
    changes = [At(step, lambda _, fn=fn: fn(model)) for step, fn in (at or {}).items()]
    options = {"data": (x, y), "valid": (x, y), "batch_size": 4, "progress": False, **options}
    callbacks = [ema, EarlyStopping(patience=9), *changes, saving]
    optimizer = kind(model.parameters(), lr=0.05)
    state = fit(
        model, optimizer=optimizer, epochs=None, steps=steps, callbacks=callbacks, **options
    )
    return model, ema.module, state


def assert_same_runs(ours, theirs, tolerance=0):
    ours, theirs = ([m.state_dict(), e.state_dict(), s.history] for m, e, s in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def thaw(model):
    model.requires_grad_()


def be_killed(folder, step):
    adapt(folder, 12, at={7: thaw, step: lambda model: os.kill(os.getpid(), signal.SIGKILL)})


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for stop in (3, 6, 9, 12):
        resumed = adapt(root / "parts", stop, at={7: thaw})
    assert_same_runs(resumed, adapt(root / "whole", 12, small=False, at={7: thaw}))
