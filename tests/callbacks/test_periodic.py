import numpy as np
import pytest
import torch
from awkward import assert_same_weights
from fitting import fit, twins
from jobs import augmented_loader, network
from recipes import Diary
from torch import nn
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry import Recipe, callbacks
from torchferry.callbacks import Average, Call, Evaluate


def test_validation_never_changes_training():
    def run(model, validates):
        ferry.rng.seed(1)
        generator = torch.Generator().manual_seed(0)
        train, valid = (
            DataLoader(augmented_loader().dataset, 4, True, generator=generator) for _ in "ab"
        )
        extras = {
            "valid": valid,
            "valid_every_steps": 2,
            "callbacks": [callbacks.Call(np.random.rand)],
        }
        fit(model, train, epochs=3, **(extras if validates else {}))

    ours, theirs = twins(lambda: nn.Sequential(network(), nn.BatchNorm1d(3)))
    run(ours, True)
    run(theirs, False)
    assert_same_weights(ours, theirs)


def test_evaluation_has_a_state_of_its_own():
    inner = Diary()
    evaluate = Evaluate(
        lambda batch: {"n": batch}, [1, 3], callbacks=[inner, Average("n")], prefix="test_"
    )
    state = Recipe(lambda batch: {"n": 9}, [0] * 3, callbacks=[evaluate]).run(2)
    assert state.history == [{"n": 9, "test_n": 2, "test_avg_n": 2}] * 2
    assert inner.entries.count(("run_end", 1, 2, 2)) == 2


def test_two_calls_may_not_report_the_same_name():
    with pytest.raises(ValueError, match="prefix"):
        Recipe(
            lambda batch: None, [0], callbacks=[Call(lambda: {"a": 1}), Call(lambda: {"a": 2})]
        ).run(1)
