import random
import signal

import pytest
import torch
from awkward import assert_same_weights
from fitting import fit, twins, x, y
from jobs import augmented_loader, columns, train
from recipes import counting
from torch.nn.functional import cross_entropy

from torchferry.callbacks import Average, Log, Metrics, Schedule


class Calls(list):
    def __call__(self, values, step):
        assert all(type(value) is float for value in values.values())
        self.append((step, values))


class KeepsABest:
    def on_epoch_end(self, state):
        state.metrics["best"] = 7


def test_each_value_is_given_once_when_it_is_new():
    each_epoch, often = Calls(), Calls()
    callbacks = [Log(each_epoch), Log(often, every_steps=2), KeepsABest(), Average(window=1)]
    counting(range(10, 20), *callbacks, train=[0] * 3, every_steps=5)[1].run(steps=7)
    assert each_epoch == [
        (3, {"loss": -1, "best": 7, "avg_loss": -2, "lr": 1}),
        (5, {"valid_loss": 14, "lr": 1}),
        (6, {"loss": -4, "avg_loss": -5, "lr": 1}),
        (7, {"loss": -6, "avg_loss": -6, "valid_loss": 16, "lr": 1}),
    ]
    assert often == [
        (2, {"loss": -1, "avg_loss": -1, "lr": 1}),
        (3, {"epoch_loss": -1, "best": 7, "avg_loss": -2, "lr": 1}),
        (4, {"loss": -3, "avg_loss": -3, "lr": 1}),
        (5, {"valid_loss": 14, "lr": 1}),
        (6, {"loss": -5, "avg_loss": -5, "lr": 1}),
        (6, {"epoch_loss": -4}),
        (7, {"valid_loss": 16, "lr": 1}),
    ]


def test_the_rate_and_the_norm_are_those_of_the_step():
    def sgd(model):
        return torch.optim.SGD([{"params": model.weight}, {"params": model.bias, "lr": 0.5}], lr=1)

    (model, reference), calls = twins(), Calls()
    optimizer = sgd(model)
    halving = Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), every="step")
    callbacks = [halving, Log(calls)]
    fit(model, epochs=3, optimizer=optimizer, clip_norm=0.01, callbacks=callbacks)

    optimizer = sgd(reference)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for number, (_, values) in enumerate(calls[:3]):
        optimizer.zero_grad()
        (loss := cross_entropy(reference(x), y)).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
        wanted = {"lr": 0.5**number, "lr_1": 0.5 ** (number + 1), "grad_norm": norm.item()}
        assert values == pytest.approx(wanted | {"loss": loss.item()})
        optimizer.step()
        scheduler.step()


def test_stopping_and_going_on_repeats_nothing_and_changes_no_random_number(tmp_path):
    def run(folder, stops, log):
        for steps in stops:
            callbacks = [Log(log, every_steps=1), Metrics({"top": lambda output, _: output.max()})]
            options = {"valid": columns(), "valid_every_steps": 1, "callbacks": callbacks}
            model, _ = train(tmp_path / folder, augmented_loader, steps=steps, **options)
        return model

    parts, whole = Calls(), Calls()
    assert_same_weights(run("parts", [2, 2, 5, 5, 7], parts), run("whole", [7], whole))
    assert parts == whole
    assert_same_weights(run("noisy", [7], lambda *_: random.random()), run("whole", [7], whole))


def test_it_takes_a_function():
    with pytest.raises(TypeError, match="function of"):
        Log("runs/log.txt")


@pytest.mark.parametrize("every", [None, 2])
def test_a_signal_during_an_evaluation_loses_and_repeats_nothing(tmp_path, every):
    def interrupt(batch):
        signal.raise_signal(signal.SIGINT)
        return batch

    def run(folder, log, **options):
        callbacks = [Log(log, every_steps=1), Metrics({"rows": lambda _, target: len(target)})]
        options |= {"valid": columns(), "valid_every_steps": every, "callbacks": callbacks}
        state = train(tmp_path / folder, epochs=2, **options)[1]
        return state.history, state.evaluations

    parts, whole = Calls(), Calls()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run("parts", parts, valid_prepare=interrupt)
    finally:
        signal.signal(signal.SIGINT, before)
    assert run("parts", parts) == run("whole", whole)
    assert parts == whole
