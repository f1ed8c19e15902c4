import pytest
import torch
from awkward import assert_same_weights
from fitting import fit, twins, x, y
from jobs import At, augmented_loader, network
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry
from torchferry import callbacks


@pytest.mark.parametrize(
    "make", [augmented_loader, lambda: DataLoader(TensorDataset(x, y), 8, True)]
)
def test_fit_equals_a_hand_loop_bit_for_bit(make):
    ours, theirs = twins(network)
    ferry.rng.seed(1)
    state = fit(ours, make(), epochs=3, clip_norm=0.5)
    ferry.rng.seed(1)
    optimizer, loader = torch.optim.SGD(theirs.parameters(), lr=0.1), make()
    for epoch in range(3):
        total = 0
        for inputs, target in loader:
            optimizer.zero_grad()
            loss = cross_entropy(theirs(inputs), target)
            loss.backward()
            nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
            optimizer.step()
            total += loss.item() * len(target)
        assert state.history[epoch] == {"loss": pytest.approx(total / 20)}
    assert_same_weights(ours, theirs)
    assert (state.epoch, state.steps_done) == (3, 3 * len(loader))


class Misspelt:
    def on_epoch_finish(self, state):
        pass


def spent():
    batches = iter([(x, y)])
    next(batches)
    return batches


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": None}, "epochs=, steps="),
        ({"epochs": -1}, "at least 0"),
        ({"callbacks": [callbacks.EarlyStopping(patience=1)]}, "valid= to fit"),
        (
            {"valid": (x, y), "callbacks": [callbacks.EarlyStopping("val_loss", patience=1)]},
            "mean 'valid_loss'",
        ),
        (
            {
                "valid": (x, y),
                "callbacks": [callbacks.EarlyStopping("valid_f1", patience=1, mode="max")],
            },
            "valid_f1",
        ),
        ({"callbacks": [Misspelt()]}, "on_epoch_finish would never be called"),
        ({"callbacks": [print]}, "Call"),
        ({"data": spent()}, "spent"),
        ({"data": iter([(x, y)]), "epochs": 2}, "spent after 1 of 2"),
        ({"valid": iter([(x, y)])}, "spent"),
        ({"data": (x[:0], y[:0])}, "no batches"),
        ({"data": (x, y, y)}, "3 items.*prepare"),
        ({"data": {"input": x, "label": y}}, "labels.*prepare"),
        ({"loss": nn.CrossEntropyLoss}, "instance"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"optimizer": torch.optim.SGD}, "torch optimizer"),
        ({"optimizer": torch.optim.SGD(network().parameters())}, "this model's"),
        ({"metrics": {"f": len}}, "valid="),
        ({"accumulate": 0}, "accumulate"),
        ({"clip_norm": 0}, "clip_norm"),
    ],
)
def test_bad_input_raises_before_any_update(options, message):
    model, before = twins()
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model, **options)
    assert_same_weights(model, before)


def test_drop_last_spares_batch_norm_a_batch_of_one_row():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    with pytest.raises(ValueError, match="more than 1 value") as caught:
        fit(model, batch_size=19)
    assert "drop_last=True" in caught.value.__notes__[0]
    metrics = {"rows": lambda output, target: len(target)}
    state = fit(model, batch_size=19, drop_last=True, valid=(x, y), metrics=metrics)
    assert (state.steps_done, state.metrics["valid_rows"]) == (1, 20)


def test_the_fix_for_a_mapping_names_its_keys():
    with pytest.raises(ValueError, match=r"prepare_batch\('image', 'mask'\)"):
        fit(nn.Linear(4, 3), {"image": x, "mask": y})


def test_labels_that_a_callback_writes_reach_the_very_next_batch():
    labels, seen = torch.zeros_like(y), []

    def loss(output, target):
        seen.extend(target.tolist())
        return cross_entropy(output, target)

    relabel = At(3, lambda state: labels.fill_(1))
    fit(nn.Linear(4, 3), (x, labels), loss=loss, batch_size=1, callbacks=[relabel])
    assert seen == [0] * 3 + [1] * 17


def test_small_batches_that_are_loaded_ahead_train_as_in_a_hand_loop():
    ours, theirs = twins()
    inputs, labels = x.repeat(30, 1), y.repeat(30)
    fit(ours, (inputs, labels), batch_size=2, shuffle=False, epochs=None, steps=450)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1)
    for rows in (torch.arange(600).split(2) * 2)[:450]:
        optimizer.zero_grad()
        cross_entropy(theirs(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    assert_same_weights(ours, theirs)
