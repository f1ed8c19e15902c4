"""A run that is stopped and resumed equals the unbroken one, whatever its callbacks change."""

import random
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from fitting import fit, x, y
from jobs import At, network
from resuming import crash
from schedulefree import AdamWScheduleFree
from torch import nn

import torchferry as ferry
from torchferry.callbacks import EMA, Checkpoint, EarlyStopping

STEPS = 12


class Changes:
    """Makes each change at its (event, steps done)."""

    def __init__(self, model, optimizer, plan):
        self.model, self.optimizer, self.plan = model, optimizer, plan

    def react(self, event, state):
        for when, step, change, number in self.plan:
            if when == event and (step == state.steps_done or event == "run"):
                self.make(change, self.model[number], event == "run" and state.steps_done)

    def make(self, change, block, is_resumed):
        held = {weight for group in self.optimizer.param_groups for weight in group["params"]}
        if change == "add" and held.isdisjoint(block.parameters()):
            self.optimizer.add_param_group({"params": block.parameters(), "lr": 0.02})
        elif change in ("train", "eval") and not is_resumed:
            block.train(change == "train")
        elif change in ("thaw", "freeze") and not is_resumed:
            block.requires_grad_(change == "thaw")

    def on_run_start(self, state):
        self.react("run", state)

    def on_epoch_start(self, state):
        self.react("epoch", state)

    def on_batch_end(self, state):
        self.react("batch", state)


def run(seed, folder, steps=STEPS, callbacks=(), every_steps=None):
    draw = random.Random(seed)
    ferry.rng.seed(seed)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2)) for _ in range(3)]
    model = nn.Sequential(*blocks, network()).train(draw.random() < 0.5)
    for block in blocks:
        block.requires_grad_(draw.random() < 0.5)
    kind = draw.choice([torch.optim.Adam, AdamWScheduleFree])
    optimizer, ema = kind(model[2:].parameters(), lr=0.01), EMA(model, 0.5)
    events, changes = ["run", "epoch", "batch"], ["add", "add", "thaw", "freeze", "train", "eval"]
    plan = [
        (event, draw.randrange(0, STEPS, 4 if event == "epoch" else 1), change, draw.randrange(3))
        for event, change in zip(draw.choices(events, k=9), draw.choices(changes, k=9), strict=True)
    ]
    callbacks = [
        Changes(model, optimizer, plan),
        ema,
        EarlyStopping(patience=9, restore=seed % 2),
        Checkpoint(folder, every_steps=every_steps),
        *callbacks,
    ]
    options = {"epochs": None, "steps": steps, "batch_size": 5, "valid": (x, y), "progress": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The thawed")
        state = fit(model, optimizer=optimizer, callbacks=callbacks, **options)
    modes = [layer.training for layer in model.modules()]
    return model.state_dict(), ema.module.state_dict(), modes, state.history, state.evaluations


@pytest.mark.parametrize("seed", range(24))
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, seed):
    first, second = sorted(random.Random(seed).sample(range(1, STEPS), 2))
    run(seed, tmp_path / "parts", first)
    with pytest.raises(KeyError):
        run(seed, tmp_path / "parts", callbacks=[At(second, crash)], every_steps=2)
    resumed, whole = run(seed, tmp_path / "parts"), run(seed, tmp_path / "whole")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


SAMPLE_SEED = 0


def test_a_stored_checkpoint_with_modes_groups_and_training_weights_resumes(tmp_path):
    sample = Path(__file__).parents[1] / "samples/checkpoint-v1-modes-and-groups.pt"
    shutil.copy(sample, tmp_path / "step-000000009.pt")
    resumed, whole = run(SAMPLE_SEED, tmp_path), run(SAMPLE_SEED, tmp_path / "whole")
    # Machines round apart, and the sample has no evaluations.
    torch.testing.assert_close(resumed[:-1], whole[:-1], rtol=0.02, atol=0.02)
