import numpy as np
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


def lengths_and_targets():
    lengths = np.random.default_rng(0).integers(1, 200, 500)
    return ferry.Ragged([np.ones(length, np.float32) for length in lengths]), lengths


def test_rows_are_sorted_by_length_and_reach_metrics_in_their_own_order():
    (rows, lengths), padded = lengths_and_targets(), []

    def model(values):
        padded.append(values.numel())
        return values.sum(1)

    metrics = {"found": lambda output, target: output, "wanted": lambda output, target: target}
    scores = ferry.evaluate(model, (rows, lengths), loss=lambda y, t: y.mean(), metrics=metrics)
    assert scores["found"] == scores["wanted"] == lengths.tolist()
    assert scores["loss"] == pytest.approx(lengths.mean())
    assert sum(padded) < 1.4 * lengths.sum() < len(lengths) * lengths.max()


def fits_three_rows(rows):
    if len(rows) > 3:
        raise torch.OutOfMemoryError
    return 2 * rows


@pytest.mark.parametrize("size", [None, 8])
def test_running_out_of_memory_halves_the_batch(size):
    x = torch.arange(21.0)
    metrics = {"output": lambda output, target: output}
    options = {"loss": torch.nn.MSELoss(), "metrics": metrics, "batch_size": size}
    scores = ferry.evaluate(fits_three_rows, (x, x), **options)
    assert scores == {"loss": pytest.approx((x**2).mean().item()), "output": (2 * x).tolist()}


def test_a_given_batch_is_not_halved_under_a_loss_that_may_compare_its_rows():
    x = torch.arange(21.0)
    with pytest.raises(torch.OutOfMemoryError):
        ferry.evaluate(fits_three_rows, ferry.Batches((x, x), 8), loss=lambda y, t: y.var())
