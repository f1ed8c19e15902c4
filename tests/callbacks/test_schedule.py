import functools

import pytest
import torch
from fitting import fit, x, y
from jobs import At
from recipes import sgd
from resuming import crash
from torch import nn
from torch.optim import lr_scheduler

from torchferry import Recipe
from torchferry.callbacks import Checkpoint, Schedule


def test_schedules():
    optimizers = [sgd() for _ in range(3)]
    schedulers = torch.optim.lr_scheduler
    plateau = schedulers.ReduceLROnPlateau(optimizers[2], factor=0.5, patience=0)
    callbacks = [
        Schedule(schedulers.ExponentialLR(optimizers[0], 0.5), every="step"),
        Schedule(schedulers.ExponentialLR(optimizers[1], 0.5), every="epoch"),
        Schedule(plateau, every="epoch", monitor="loss"),
    ]

    def step(batch):
        for optimizer in optimizers:
            optimizer.step()
        return {"loss": 1}

    Recipe(step, [0, 0], callbacks=callbacks).run(3)
    assert [optimizer.param_groups[0]["lr"] for optimizer in optimizers] == [1 / 64, 1 / 8, 1 / 4]


def rates_of(schedules, folder=None, optimizer=None, data=(x, y), extra=(), **limits):
    """The rate and momentum of each step, which `schedules(optimizer)` decide."""
    torch.manual_seed(0)
    model, seen = nn.Linear(4, 3), {}
    optimizer = (optimizer or torch.optim.Adam)(model.parameters(), lr=0.1)

    class Note:
        def on_batch_start(self, state):
            group = optimizer.param_groups[0]
            seen[state.steps_done] = float(group["lr"]), group["betas"]

    callbacks = [*schedules(optimizer), Note(), *extra]
    if folder:
        callbacks.append(Checkpoint(folder, every_steps=2))
    options = {"batch_size": 4, "epochs": None, "progress": False, **limits}
    fit(model, data, optimizer=optimizer, callbacks=callbacks, **options)
    return seen


def sized(make, **options):
    return lambda optimizer: [Schedule(functools.partial(make, optimizer), **options)]


MAKERS = {
    "cosine": lr_scheduler.CosineAnnealingLR,
    "one cycle": lambda o, n: lr_scheduler.OneCycleLR(o, o.param_groups[0]["lr"], total_steps=n),
    "lambda": lambda o, n: lr_scheduler.LambdaLR(o, lambda step: 1 - step / n),
    "warm-up": lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=3), MAKERS["cosine"](o, n - 3)], [3]
    ),
}


@pytest.mark.parametrize(
    ("limits", "steps", "epochs"),
    [
        ({"epochs": 3}, 15, 3),
        ({"epochs": 3, "accumulate": 2}, 9, 3),
        ({"epochs": 3, "steps": 12}, 12, 2),
        ({"epochs": 2, "steps": 99, "batch_size": 8, "drop_last": True}, 4, 2),
        ({"steps": 10}, 10, 2),
    ],
)
def test_a_function_gets_the_number_of_times_that_it_will_be_stepped(limits, steps, epochs):
    built = []

    def schedules(optimizer):
        def make(total):
            built.append(lr_scheduler.CosineAnnealingLR(optimizer, total))
            return built[-1]

        return [Schedule(make), Schedule(make, every="epoch")]

    rates_of(schedules, **limits)
    assert [(each.T_max, each.last_epoch) for each in built] == [(steps, steps), (epochs, epochs)]


@pytest.mark.parametrize("kind", MAKERS)
def test_a_resumed_run_follows_the_schedule_of_its_own_length(tmp_path, kind):
    make = MAKERS[kind]
    wanted = rates_of(lambda o: [Schedule(make(o, 20), every="step")], epochs=4)
    assert rates_of(sized(make), epochs=4) == wanted
    rates_of(sized(make), tmp_path, steps=7)
    assert rates_of(sized(make), tmp_path, epochs=1) == {}  # Shorter, and so finished.
    with pytest.raises(KeyError):
        rates_of(sized(make), tmp_path, epochs=4, extra=[At(13, crash)])
    assert rates_of(sized(make), tmp_path, epochs=4) == {n: wanted[n] for n in range(12, 20)}


def test_a_recipe_that_goes_on_follows_the_longer_schedule():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=torch.tensor(1.0))
    rate, seen = optimizer.param_groups[0]["lr"], []
    schedule = Schedule(lambda total: lr_scheduler.LinearLR(optimizer, 0.5, 0, total))

    def step(batch):
        optimizer.step()
        seen.append(float(rate))

    recipe = Recipe(step, [0, 0], parts={"optimizer": optimizer}, callbacks=[schedule])
    for epochs in (0, 1, 1, 2):
        recipe.run(epochs)
    assert seen == pytest.approx([0.5, 0.25, 0.25, 0.125])


def test_two_schedules_on_one_optimizer_resume_but_keep_their_length(tmp_path):
    def both(optimizer):
        def plateau(total):
            return lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)

        cosine = sized(MAKERS["cosine"])(optimizer)
        return [*cosine, Schedule(plateau, every="epoch", monitor="loss")]

    wanted = rates_of(both, epochs=4)
    with pytest.raises(KeyError):
        rates_of(both, tmp_path, epochs=4, extra=[At(9, crash)])
    assert rates_of(both, tmp_path, epochs=4) == {n: wanted[n] for n in range(8, 20)}
    with pytest.raises(ValueError, match="another Schedule"):
        rates_of(both, tmp_path, epochs=5)


class Stream:
    def __iter__(self):
        return zip(x.split(4), y.split(4), strict=True)


def test_a_length_that_is_unknown_raises_and_one_that_is_wrong_warns():
    cosine = MAKERS["cosine"]
    assert len(rates_of(sized(cosine), data=Stream(), steps=7)) == 7
    assert len(rates_of(sized(cosine, every="epoch"), data=Stream(), epochs=2)) == 10
    for limits in ({"epochs": 2}, {"epochs": 2, "steps": 7}):
        with pytest.raises(ValueError, match="by steps= alone"):
            rates_of(sized(cosine), data=Stream(), **limits)
    short = type("Short", (Stream,), {"__len__": lambda self: 3})()
    with pytest.warns(RuntimeWarning, match="more batches than its length"):
        assert rates_of(sized(cosine), data=short, epochs=1)[4][0] == 0


def test_mistakes_are_named(tmp_path):
    with pytest.raises(TypeError, match="every="):
        Schedule(lr_scheduler.StepLR(sgd(), 1))
    with pytest.raises(TypeError, match="takes a scheduler"):
        Schedule(lr_scheduler.StepLR)
    with pytest.raises(TypeError, match="returned a float"):
        rates_of(sized(lambda optimizer, total: 0.1), epochs=1)
    with pytest.raises(ValueError, match="not on one of this run's optimizers"):
        rates_of(sized(lambda optimizer, total: lr_scheduler.StepLR(sgd(), 1)), epochs=1)
    rates_of(lambda o: [Schedule(MAKERS["cosine"](o, 9), every="step")], tmp_path, epochs=1)
    with pytest.raises(ValueError, match="this one a function"):
        rates_of(sized(MAKERS["cosine"]), tmp_path, epochs=2)


class ToldTheCount:
    """The interface of timm's schedulers."""

    def __init__(self, optimizer, t_in_epochs):
        self.optimizer, self.t_in_epochs = optimizer, t_in_epochs

    def step(self, epoch, metric=None):
        self.optimizer.param_groups[0]["lr"] = epoch / 10

    def step_update(self, num_updates, metric=None):
        self.optimizer.param_groups[0]["lr"] = num_updates / 100

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(("every", "wanted"), [("step", 0.11), ("epoch", 0.2)])
def test_a_scheduler_like_timms_is_told_the_count(tmp_path, every, wanted):
    def schedules(optimizer):
        return [Schedule(ToldTheCount(optimizer, every == "epoch"), every=every)]

    rates_of(schedules, tmp_path, steps=7)
    assert rates_of(schedules, tmp_path, steps=12)[11][0] == wanted
    with pytest.raises(ValueError, match="t_in_epochs"):
        Schedule(ToldTheCount(sgd(), every != "epoch"), every=every)


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize("make", [lr_scheduler.CosineAnnealingLR, lr_scheduler.PolynomialLR])
def test_a_second_run_starts_from_the_first_rate_or_one_set_since(make, is_reused):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    (group,), (shared,) = optimizer.param_groups, sized(make)(optimizer)

    def rates():
        seen = []
        hook = model.register_forward_hook(lambda *_: seen.append(group["lr"]))
        callbacks = [shared] if is_reused else sized(make)(optimizer)
        fit(model, optimizer=optimizer, batch_size=5, callbacks=callbacks)
        hook.remove()
        return seen

    first = rates()
    assert rates() == first
    group["lr"] = 0.001
    assert rates() == pytest.approx([rate / 100 for rate in first])


def test_a_plateau_like_timms_that_waits_for_a_loss_to_rise_is_refused():
    scheduler = ToldTheCount(sgd(), True)
    scheduler.lr_scheduler = lr_scheduler.ReduceLROnPlateau(scheduler.optimizer, mode="max")
    with pytest.raises(ValueError, match='mode="min"'):
        Schedule(scheduler, every="epoch", monitor="valid_loss")


def test_a_second_run_starts_from_the_first_rate_although_a_callback_changed_the_last():
    model, seen = nn.Linear(4, 3), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: seen.append(optimizer.param_groups[0]["lr"]))

    class Halving:
        def on_epoch_end(self, state):
            optimizer.param_groups[0]["lr"] /= 2

    for _ in range(2):
        callbacks = [*sized(lr_scheduler.StepLR)(optimizer), Halving()]
        fit(model, optimizer=optimizer, batch_size=5, callbacks=callbacks)
    assert seen[4:] == seen[:4]
