import math

import pytest
import torch
from fitting import x
from recipes import counting
from torch import nn
from torch.nn.functional import mse_loss

import torchferry as ferry
from torchferry import callbacks
from torchferry.callbacks import Checkpoint, EarlyStopping


def test_early_stopping_restores_weights_outside_the_model():
    scale = nn.Parameter(torch.ones(()))
    options = {"optimizer": torch.optim.SGD([scale], 0.1), "loss": mse_loss, "epochs": 4}
    stopping = [callbacks.EarlyStopping(patience=9)]
    state = ferry.fit(
        lambda v: v * scale, (x, 2 * x), valid=(x, x), callbacks=stopping, device="cpu", **options
    )
    assert mse_loss(x * scale, x).item() == pytest.approx(state.history[0]["valid_loss"])


def test_nan_is_never_the_best(tmp_path):
    saving = Checkpoint(tmp_path, best="valid_loss")
    model, recipe = counting([math.nan, 2, 1, 5, math.nan, 0], EarlyStopping(patience=2), saving)
    with pytest.warns(RuntimeWarning, match="is NaN"):
        assert (recipe.run(9).epoch, model.count.item()) == (5, 3)
    assert torch.load(tmp_path / "best.pt", weights_only=True)["parts"]["model"]["count"] == 3

    model, recipe = counting(
        [0] * 9, EarlyStopping(patience=2), Checkpoint(tmp_path, best="valid_loss")
    )
    with pytest.warns(RuntimeWarning, match="is NaN"):
        assert (recipe.run(9).epoch, model.count.item()) == (5, 3)


def test_restoring_the_best_does_not_derail_a_longer_run(tmp_path):
    for epochs, count in ((2, 1), (4, 4)):
        model, recipe = counting([1, 2, 3, 0], EarlyStopping(patience=5), Checkpoint(tmp_path))
        recipe.run(epochs)
        assert model.count.item() == count


def test_patience_counts_evaluations():
    model, recipe = counting(
        [9, 1] + [2] * 20, EarlyStopping(patience=3, restore=False), every_steps=2
    )
    assert recipe.run(20).steps_done == model.count.item() == 8
