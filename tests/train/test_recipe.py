import numpy as np
import pytest
import torch
from recipes import counting, sgd

import torchferry as ferry
from torchferry import Recipe
from torchferry.callbacks import Average, EarlyStopping, Schedule


def test_batches_are_moved_and_outputs_detached():
    weight = torch.ones(1, requires_grad=True)
    batch = {"x": np.ones(2), "day": np.array(["2020"], "datetime64[Y]")}
    state = Recipe(lambda batch: {"out": 2 * weight}, [batch], device="meta").run(1)
    assert state.batch is batch
    assert state.device_batch["x"].is_meta and state.device_batch["day"] is batch["day"]
    assert not state.output["out"].requires_grad


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Recipe(len, np.ones((4, 2))), "Batches"),
        (lambda: Recipe(len, (np.ones(2), np.ones(2))), "Batches"),
        (lambda: Recipe(len, [[1]]).run(1), "Return a dict"),
        (lambda: Recipe(len, ferry.cycle([1])).run(1), "steps="),
        (lambda: Recipe(len, [1], parts={"loader": [1]}), "cycle"),
        (lambda: Recipe(id, [1], callbacks=[Average]), "instance"),
        (lambda: EarlyStopping("valid_f1", patience=1), "mode="),
        (lambda: Schedule(torch.optim.lr_scheduler.StepLR(sgd(), 1), every="batch"), "every"),
        (
            lambda: Schedule(torch.optim.lr_scheduler.ReduceLROnPlateau(sgd()), every="epoch"),
            "monitor",
        ),
        (
            lambda: Recipe(
                lambda b: {"a": 1}, [1], callbacks=[EarlyStopping("loss", patience=1)]
            ).run(9),
            r"has \['a'\]",
        ),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_from_model_evaluates_on_schedule_and_once_more():
    _, recipe = counting([5, 4, 3, 2, 1], train=[0] * 9, every_steps=2)
    state = recipe.run(steps=5)
    assert (state.metrics, state.output) == ({"valid_loss": 1, "loss": -2}, {"loss": -4})


def test_from_model_records_what_after_train_returns():
    assert [row["count"] for row in counting(())[1].run(2).history] == [1, 2]
