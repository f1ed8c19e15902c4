"""How the rows are divided changes neither an update nor an evaluation, or else it is refused."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import torchferry as ferry

CLASSES = torch.tensor([1.0, 3.0, 0.5])
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


class Subclass(nn.CrossEntropyLoss):
    def forward(self, output, target):
        return 2 * super().forward(output, target)


def masked_by_hand(output, target):
    used = target > 0
    return (F.cross_entropy(output, target, reduction="none") * used).sum() / used.sum().clamp(1)


def zero_without_labels(output, target):
    used = target > 1
    return output[:, 0][used].square().mean() if used.any() else 0 * output.sum()


def with_accuracy(output, target):
    hits = (output.argmax(1) == target).float().mean()
    return {"loss": F.cross_entropy(output, target, CLASSES), "hits": hits}


# Each takes an output of (rows, classes, positions).
JOINABLE = {
    "ignored": lambda o, t: F.cross_entropy(o, t, ignore_index=0),
    "shifted": lambda o, t: F.cross_entropy(o[..., :-1], t[:, 1:], ignore_index=1),
    "flattened": lambda o, t: F.nll_loss(o.mT.flatten(0, 1), t.flatten(), CLASSES) / 2,
    "subclass": Subclass(CLASSES),
    "selected": lambda o, t: (o[:, 0] - t)[t > 0].abs().mean(),
    "masked by hand": masked_by_hand,
    "zero without labels": zero_without_labels,
    "by rows": lambda o, t: (o[:, 0] - t).square().sum() * (1 / len(t)),
    "often zero": lambda o, t: (-1.2 - o[:, 0] * t).relu().sum() * (1 / len(t)),
    "mean of columns": lambda o, t: (o[:, 0] - t).square().mean(0).mean(),
    "stacked": lambda o, t: torch.stack([F.mse_loss(o[:, n], 1.0 * t) for n in range(3)]).mean(),
    "summed": nn.CrossEntropyLoss(reduction="sum"),
    "summed by hand": lambda o, t: (o[:, 0] - t).square().sum() / 20,
    "named parts": with_accuracy,
}
NOT_JOINABLE = {
    "root": lambda o, t: (o[:, 0] - t).square().mean().sqrt(),
    "contrastive": lambda o, t: F.cross_entropy(o[..., 0] @ o[..., 1].T, torch.arange(len(t))),
    "largest": lambda o, t: (o[:, 0] - t).abs().max(),
}


def tagging(seed, rows=9):
    torch.manual_seed(seed)
    y = torch.randint(3, (rows, 2))
    y[-1] = 2
    return nn.Conv1d(4, 3, 1), torch.randn(rows, 4, 2), y


def named(losses):
    return losses if isinstance(losses, dict) else {"loss": losses}


def by_hand(model, compute):
    model = copy.deepcopy(model)
    losses = named(compute(model))
    losses["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return model.state_dict(), {name: loss.item() for name, loss in losses.items()}


def one_step(model, data, loss, **options):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    state = ferry.fit(model, data, loss=loss, optimizer=optimizer, steps=1, **options)
    return model.state_dict(), state.output["loss"]


class OwnLoss(nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, [loss]

    def forward(self, x, y):
        return self.loss[0](self.model(x), y)


@pytest.mark.slow
@pytest.mark.parametrize("name", JOINABLE)
@settings(max_examples=8)
@given(seed=st.integers(0, 999), size=st.integers(1, 8))
def test_any_division_gives_the_whole_batch(name, seed, size):
    (model, x, y), loss = tagging(seed), JOINABLE[name]
    weights, losses = by_hand(model, lambda model: loss(model(x), y))
    for options in ({"batch_size": size, "accumulate": 9}, {"micro_batch_size": size}):
        found = one_step(model, (x, y), loss, **options)
        torch.testing.assert_close(found, (weights, losses["loss"]), **CLOSE)
    for data in ((x, y), DataLoader([*zip(x, y, strict=True)], size)):
        found = ferry.evaluate(model, data, loss=loss, batch_size=size)
        torch.testing.assert_close(found, losses, **CLOSE)


@pytest.mark.parametrize("name", ["ignored", "selected", "summed", "summed by hand"])
def test_so_it_does_where_the_model_computes_the_loss(name):
    model, x, y = tagging(0)
    model = OwnLoss(model, JOINABLE[name])
    weights, losses = by_hand(model, lambda model: model(x, y))
    found = one_step(model, (x, y), "model", batch_size=4, accumulate=3)
    torch.testing.assert_close(found, (weights, losses["loss"]), **CLOSE)
    found = ferry.evaluate(model, (x, y), loss="model", batch_size=2)
    torch.testing.assert_close(found, losses, **CLOSE)


@pytest.mark.parametrize("name", NOT_JOINABLE)
@settings(max_examples=5)
@given(seed=st.integers(0, 999), size=st.integers(1, 8))
@example(seed=252, size=1)  # Its first two rows have nearly one loss.
def test_a_loss_that_compares_rows_is_not_divided(name, seed, size):
    (model, x, y), loss = tagging(seed), NOT_JOINABLE[name]
    with pytest.raises(ValueError, match="Batches"):
        ferry.evaluate(model, (x, y), loss=loss, batch_size=size)
    with pytest.raises(ValueError, match="loss_weight=lambda batch"):
        one_step(model, (x, y), loss, batch_size=size, accumulate=9)
    with pytest.raises(ValueError, match=r"other rows|its parts"):
        one_step(model, (x, y), loss, micro_batch_size=size)
    weights, losses = by_hand(model, lambda model: loss(model(x), y))
    found = one_step(model, (x, y), loss, micro_batch_size="auto", valid=(x, y))
    torch.testing.assert_close(found, (weights, losses["loss"]), **CLOSE)


@settings(max_examples=20)
@given(seed=st.integers(0, 999), size=st.integers(1, 8))
def test_a_penalty_on_weights_joins_but_a_second_denominator_does_not(seed, size):
    def penalized(output, target):
        return model.weight.square().mean() + JOINABLE["ignored"](output, target)

    def two_means(output, target):
        return JOINABLE["ignored"](output, target) + output.square().mean()

    def at_least_one(output, target):
        return output[:, 0][target > 1].square().sum() / max((target > 1).sum().item(), 1)

    model, x, y = tagging(seed)
    for loss in (penalized, two_means, at_least_one):
        try:
            found = ferry.evaluate(model, (x, y), loss=loss, batch_size=size)
        except ValueError:
            assert loss is not penalized
        else:
            assert found["loss"] == pytest.approx(loss(model(x), y).item(), rel=1e-4)


def test_the_cures_average_such_a_loss_over_the_batches():
    (model, x, y), loss = tagging(0, rows=8), NOT_JOINABLE["root"]
    weights, losses = by_hand(model, lambda m: (loss(m(x[:4]), y[:4]) + loss(m(x[4:]), y[4:])) / 2)
    options = {"batch_size": 4, "accumulate": 2, "shuffle": False}
    found = one_step(model, (x, y), loss, loss_weight=lambda batch: len(batch[1]), **options)
    torch.testing.assert_close(found, (weights, losses["loss"]), **CLOSE)
    torch.testing.assert_close(ferry.evaluate(model, ferry.Batches((x, y), 4), loss=loss), losses)


class Reader(nn.Module):
    """Gives a number for each position, which depends on all that came before it."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.recurrent = nn.GRU(1, 1, batch_first=batch_first)

    def forward(self, x):
        return 5 * self.recurrent(x[..., None])[0][..., 0]


def last_position(output, target):
    return F.mse_loss(output[:, -1], target)


def padder(side):
    def prepare(rows):
        padded = pad_sequence(rows, batch_first=True, padding_side=side)
        return padded, torch.stack([row[0] for row in rows])

    return prepare


LEAKS = {
    "left padding": (padder("left"), last_position),
    "softmax over positions": (padder("right"), lambda o, t: F.cross_entropy(o, (t > 0).long())),
}


def series(seed):
    torch.manual_seed(seed)
    lengths = np.random.default_rng(seed).permutation([2, 2, 3, 5, 9, 12, 12])
    return Reader(), [torch.randn(length) for length in lengths]


@pytest.mark.parametrize("length", [len, None])
@pytest.mark.parametrize("name", LEAKS)
@settings(max_examples=5)
@given(seed=st.integers(0, 999), size=st.integers(1, 6))
def test_padding_that_leaks_is_that_of_the_whole_batch_or_none(name, length, seed, size):
    (model, rows), (prepare, loss) = series(seed), LEAKS[name]

    def compute(model, rows=rows):
        inputs, target = prepare(rows)
        return loss(model(inputs), target)

    data = ferry.Rows(rows, length=length)
    weights, losses = by_hand(model, compute)
    found = one_step(model, data, loss, prepare=prepare, micro_batch_size=size)
    torch.testing.assert_close(found, (weights, losses["loss"]), **CLOSE)
    alone = np.mean([compute(model, [row]).item() for row in rows])
    found = ferry.evaluate(model, data, loss=loss, prepare=prepare, batch_size=size)
    assert found["loss"] == pytest.approx(alone, rel=1e-3)


def time_first(x, y, size):
    def collate(rows):
        return tuple(torch.stack(field, 1) for field in zip(*rows, strict=True))

    return DataLoader([*zip(x, y, strict=True)], size, collate_fn=collate)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_time_first_batches_count_by_their_rows(size):
    torch.manual_seed(size)
    model, x, y, loss = Reader(batch_first=False), torch.randn(7, 4), torch.randn(7, 4), F.mse_loss
    loader = time_first(x, y, size)
    weights, losses = by_hand(model, lambda model: loss(model(x.T), y.T))
    found = one_step(model, loader, loss, accumulate=4)
    torch.testing.assert_close(found, (weights, losses["loss"]), **CLOSE)
    for options in ({"loss": loss}, {"step": lambda b: {"loss": loss(model(b[0]), b[1])}}):
        torch.testing.assert_close(ferry.evaluate(model, loader, **options), losses, **CLOSE)
    with pytest.raises(ValueError, match="rows on axis 1"):
        ferry.evaluate(model, loader, metrics={"error": loss})
    with pytest.raises(ValueError, match="time as its first axis"):
        one_step(model, loader, loss, micro_batch_size=2)


@pytest.mark.parametrize("size", [None, 1, 3])
def test_a_model_that_reads_across_rows_is_not_evaluated(size):
    torch.manual_seed(0)
    x = torch.randn(7, 4)
    with pytest.raises(ValueError, match="depends on the other rows"):
        ferry.evaluate(Reader(batch_first=False), (x, x), loss=F.mse_loss, batch_size=size)
