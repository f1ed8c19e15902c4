import pytest
import torch
from fitting import x, y
from jobs import network
from torch import nn

import torchferry as ferry


def test_a_custom_evaluation_step():
    model = network()

    def step(batch):
        assert not model.training and not torch.is_grad_enabled()
        return {
            "kept": (batch[1] > 0).float().mean(),
            "output": model(batch[0]),
            "target": batch[1],
        }

    found = ferry.evaluate(
        model, (x, y), step=step, metrics={"rows": lambda o, t: len(t)}, batch_size=7
    )
    assert found == {"kept": pytest.approx((y > 0).float().mean().item()), "rows": 20}


def test_a_target_that_is_the_input_survives_an_in_place_model():
    def mean_error(output, target):
        return (output - target).abs().mean()

    twice = ferry.evaluate(nn.ReLU(inplace=True), x, prepare=lambda b: (b, b), loss=mean_error)
    assert twice["loss"] == pytest.approx((-x).relu().mean().item())


def test_a_batch_is_weighted_by_the_rows_of_its_target():
    batches = [
        {"input": x, "labels": torch.zeros(4)},
        {"input": x, "labels": torch.tensor([100.0])},
    ]
    assert ferry.evaluate(nn.Identity(), iter(batches), loss=lambda _, t: t.mean()) == {"loss": 20}


def test_a_tuple_of_losses_is_refused():
    with pytest.raises(TypeError, match="as a dict"):
        ferry.evaluate(abs, (x, x), loss=lambda o, t: (o.mean(), t.mean()))
