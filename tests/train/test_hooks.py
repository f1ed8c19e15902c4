import pytest
import torch
from fitting import fit
from recipes import Diary
from torch import nn

from torchferry import Recipe
from torchferry.callbacks import EMA, Call, Checkpoint, EarlyStopping, Log, Metrics


def test_events_and_counters():
    diary = Diary()
    recipe = Recipe(lambda batch: None, [1, 2], callbacks=[diary])
    recipe.run(steps=3)
    assert diary.entries == [
        ("run_start", 0, 0, 0),
        ("epoch_start", 0, 0, 0),
        ("batch_start", 0, 0, 0),
        ("batch_end", 0, 1, 1),
        ("batch_start", 0, 1, 1),
        ("batch_end", 0, 2, 2),
        ("epoch_end", 1, 2, 2),
        ("epoch_start", 1, 0, 2),
        ("batch_start", 1, 0, 2),
        ("batch_end", 1, 1, 3),
        ("run_end", 1, 1, 3),
    ]


def test_callbacks_are_called_in_the_documented_order(tmp_path):
    seen = {"on_epoch_end": [], "on_run_end": []}

    def noting(name, base, *arguments):
        def note(event):
            def method(self, state):
                seen[event].append((name, len(state.history)))
                getattr(base, event, lambda *_: None)(self, state)

            return method

        return type(name, (base,), {event: note(event) for event in seen})(*arguments)

    callbacks = [
        noting("checkpoint", Checkpoint, tmp_path),
        noting("log", Log, lambda values, step: None),
        noting("mine", object),
        noting("evaluation", Call, dict),
        noting("yours", object),
        noting("metrics", Metrics, {"rows": lambda output, target: len(target)}),
    ]
    fit(nn.Linear(4, 3), callbacks=callbacks)
    later = [(name, 1) for name in ("mine", "yours", "log", "checkpoint")]
    assert seen["on_epoch_end"] == [("metrics", 0), ("evaluation", 0), *later]
    last = ["metrics", "evaluation", "log", "checkpoint", "mine", "yours"]
    assert [name for name, _ in seen["on_run_end"]] == last


@pytest.mark.parametrize("order", [list, reversed])
def test_an_average_starts_from_the_weights_that_on_run_start_leaves(order):
    class Initialise:
        def on_run_start(self, state):
            nn.init.ones_(model.weight)

    model = nn.Linear(4, 3)
    ema = EMA(model)
    fit(model, lr=0, callbacks=order([ema, Initialise()]))
    assert torch.equal(ema.module.weight, torch.ones(3, 4))


def test_an_evaluation_that_raised_is_repeated_and_its_epoch_recorded():
    divisors = iter([0, 1, 2])
    recipe = Recipe(lambda batch: None, [0], callbacks=[Call(lambda: {"n": 2 / next(divisors)})])
    with pytest.raises(ZeroDivisionError):
        recipe.run(2)
    assert recipe.run(2).history == [{"n": 2}, {"n": 1}]


def test_a_loss_of_ones_own_may_have_parts_to_watch_but_a_slip_is_refused_at_once():
    def run(monitor):
        stopping = EarlyStopping(monitor, patience=1, mode="min")
        return fit(nn.Linear(4, 3), loss=loss, callbacks=[stopping])

    def loss(output, target):
        calls.append(1)
        return {"size": output.square().mean()}

    calls = []
    for monitor in ("val_loss", "valid_loss"):
        with pytest.raises(ValueError, match=f"no metric '{monitor}'"):
            run(monitor)
    assert not calls
    assert run("size").epoch == 1
