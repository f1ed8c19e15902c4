import math

import pytest
import torch
from fitting import fit, x
from jobs import At
from recipes import Counter, counting
from torch import nn
from torch.nn.functional import mse_loss

import torchferry as ferry
from torchferry import callbacks
from torchferry.callbacks import Checkpoint, EarlyStopping, Evaluate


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


def test_frozen_weights_are_not_copied_and_tied_ones_once():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), *(nn.Linear(4, 4) for _ in "ab"))
    model[2].weight = model[1].weight
    stopping = EarlyStopping("loss", patience=1)
    fit(model, callbacks=[stopping])
    (weights,) = stopping.state_dict()["weights"]
    assert list(weights) == ["1.weight", "1.bias", "2.weight", "2.bias"]
    assert len({weight.data_ptr() for weight in weights.values()}) == 3


def with_frozen_count(folder, change, *callbacks):
    """The second of five steps is the best. `change(step, weight)` begins each step."""
    model = Counter([2, 1, 3, 4, 5])
    model.other = nn.Parameter(torch.zeros(()), requires_grad=False)

    def step(batch):
        change(int(model.count) + 1, model.other)
        ferry.optimizer_step(optimizer, lambda: -model.count - model.other)
        model.other.requires_grad_(False)

    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    callbacks = [Evaluate(model.validation_step, [0]), EarlyStopping(patience=9), *callbacks]
    parts = {"model": model, "optimizer": optimizer}
    return model, ferry.Recipe(step, [0], parts=parts, callbacks=[*callbacks, Checkpoint(folder)])


@pytest.mark.parametrize("stop", [2, 3, 4])
@pytest.mark.parametrize(
    "change, best",
    [
        (lambda step, weight: weight.requires_grad_(step >= 4), 0),
        (lambda step, weight: weight.requires_grad_(step in (1, 3)), 1),
        (lambda step, weight: weight.data.add_(1), 2),
    ],
)
def test_a_weight_that_is_thawed_or_changed_is_restored(tmp_path, change, best, stop):
    with_frozen_count(tmp_path, change)[1].run(stop)
    for folder in (tmp_path, tmp_path / "whole"):
        model, recipe = with_frozen_count(folder, change)
        recipe.run(5)
        assert (model.count.item(), model.other.item()) == (2, best)


def test_a_weight_that_a_callback_thaws_for_an_update_by_hand_is_restored(tmp_path):
    thawing = At(3, lambda state: model.other.requires_grad_())
    model, recipe = with_frozen_count(tmp_path, lambda n, w: w.data.add_(w.requires_grad), thawing)
    recipe.run(5)
    assert (model.count.item(), model.other.item()) == (2, 0)


def test_a_first_change_in_place_after_the_best_raises_and_leaves_the_last(tmp_path):
    model, recipe = with_frozen_count(tmp_path, lambda step, weight: weight.data.add_(step == 4))
    with pytest.raises(RuntimeError, match="last ones stay: the frozen weight 'other'"):
        recipe.run(5)
    assert (model.count.item(), model.other.item()) == (5, 1)


def test_state_with_a_copy_of_every_weight_is_restored(tmp_path):
    def change(step, weight):
        weight.data.add_(step == 4)

    with_frozen_count(tmp_path, change)[1].run(3)
    saved = torch.load(path := tmp_path / "step-000000003.pt")
    del saved["callbacks"]["EarlyStopping"]["frozen"]  # As the first release wrote it.
    saved["callbacks"]["EarlyStopping"]["weights"][0]["other"] = torch.zeros(())
    torch.save(saved, path)
    model, recipe = with_frozen_count(tmp_path, change)
    recipe.run(5)
    assert (model.count.item(), model.other.item()) == (2, 0)
