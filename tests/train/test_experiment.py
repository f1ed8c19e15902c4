"""A folder goes on only with its own experiment, unless it is forced to."""

import runpy
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
from fitting import fit, x, y
from jobs import Augmented, finish, train
from PIL import Image
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Subset

import torchferry as ferry
from torchferry.callbacks import Checkpoint, Schedule

SCRIPT = """
import pathlib, torch, torchferry as ferry
torch.manual_seed(0)
EPOCHS, SHIFT, HERE = 2, 0.5, pathlib.Path(__file__).parent
x, y, model, calls = torch.randn(99, 4), torch.arange(99) % 3, torch.nn.Linear(4, 3), []
def loss(output, target):
    calls.append(1)
    return torch.nn.functional.cross_entropy(output, target) + 0.25 * model.weight.norm()
optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0)
cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS, eta_min=0)
callbacks = [ferry.callbacks.Schedule(cosine, every="epoch"), ferry.callbacks.Checkpoint(HERE)]
ferry.fit(model, (x, y), loss=loss, optimizer=optimizer, epochs=EPOCHS, batch_size=50,
    prepare=lambda b: (b[0] + SHIFT, b[1]), call=lambda m, x: m(x), valid=(x[:5], y[:5]),
    callbacks=callbacks)
"""
EDITS = [
    ("def loss", "y[40] = 0\ndef loss", "data. If the data is split .* seed"),
    ("batch_size=50", "batch_size=51", "batch_size"),
    ("0.25", "0.75", r"the code of \S*loss"),
    ("= 2, 0.5", "= 2, 1.5", "SHIFT"),
    ("x: m(x)", "x: -m(x)", "the code of call"),
    ("(), 0.1", "(), 0.2", r"\[0\].lr"),
    ("decay=0", "decay=0.1", "weight_decay"),
    ("min=0", "min=0.01", "eta_min"),
    ("x[:5], y[:5]", "x[:6], y[:6]", "valid"),
    ("def loss", "# A comment.\n\ndef loss", None),
    ("= 2, 0.5", "= 3, 0.5", None),
]


def run_script(path, refusal=None):
    if refusal is None:
        runpy.run_path(str(path), run_name="__main__")
    else:
        with pytest.raises(ValueError, match=f"change in: [^,]*{refusal}.*force"):
            run_script(path)


@pytest.mark.slow
def test_each_edit_of_a_moved_script_is_named_unless_it_is_harmless(tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/train.py").write_text(SCRIPT)
    assert finish(run_script, tmp_path / "first/train.py") == 0
    for number, (old, new, refusal) in enumerate(EDITS):
        script = shutil.copytree(tmp_path / "first", tmp_path / str(number)) / "train.py"
        script.write_text(SCRIPT.replace(old, new))
        assert old in SCRIPT and finish(run_script, script, refusal) == 0, new


def in_files(folder, values):
    for row, value in enumerate(values):
        Image.new("L", (1, 1), value).save(folder / f"{row}.png")
    pd.DataFrame({"n": values}).to_csv(folder / "rows.csv", index=False)
    return folder


DATA = {
    "frame": lambda _, values: ferry.Batches(pd.DataFrame({"n": values})),
    "Hugging Face": lambda _, values: DataLoader(datasets.Dataset.from_dict({"n": values}), 99),
    "subset": lambda _, values: DataLoader(Subset(Augmented(99), values), 99),
    "paths": lambda folder, values: ferry.Batches([f"{folder}/{n}.png" for n in values]),
    "photos": lambda *given: ferry.cycle(ferry.Batches(ferry.read.images(in_files(*given)))),
    "table": lambda *given: ferry.Batches(ferry.read.table(in_files(*given) / "rows.csv")),
}


@pytest.mark.parametrize("kind", DATA)
def test_any_one_row_counts_and_its_folder_does_not(tmp_path, kind):
    def run(folder, values):
        (tmp_path / folder).mkdir()
        loader, saving = DATA[kind](tmp_path / folder, values), [Checkpoint(tmp_path)]
        ferry.Recipe(lambda batch: None, loader, callbacks=saving).run(steps=1)

    run("here", [*range(50)])
    run("moved", [*range(50)])
    with pytest.raises(ValueError, match="change in: data"):
        run("edited", [0, 1, 77, *range(3, 50)])


class Stepper:
    def __init__(self, scheduler):
        self.on_epoch_end = lambda state: scheduler.step()


SCHEDULERS = [
    lr_scheduler.CosineAnnealingLR,
    lambda optimizer, n: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], n + 1),
    lambda optimizer, n: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (n + 1)),
    lambda o, n: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o, 0.1, total_iters=n)]),
]
STEPPERS = [
    lambda make, optimizer, n: Schedule(make(optimizer, n), every="epoch"),
    lambda make, optimizer, n: Schedule(lambda total: make(optimizer, total), every="epoch"),
    lambda make, optimizer, n: Stepper(make(optimizer, n)),
]


@pytest.mark.parametrize("stepper", STEPPERS)
@pytest.mark.parametrize("make", SCHEDULERS)
def test_a_longer_or_forced_run_has_the_rates_of_a_fresh_one(tmp_path, make, stepper):
    def rates(folder, epochs, lr=0.1, decay=0, resume=True):
        model, seen = nn.Linear(4, 3), []
        optimizer = torch.optim.SGD(model.parameters(), lr, 0.9, weight_decay=decay)
        keys = ("lr", "momentum", "weight_decay")
        optimizer.register_step_pre_hook(
            lambda o, *_: seen.extend(map(o.param_groups[0].get, keys))
        )
        callbacks = [stepper(make, optimizer, epochs), Checkpoint(tmp_path / folder, resume=resume)]
        fit(model, optimizer=optimizer, epochs=epochs, callbacks=callbacks)
        return seen

    rates("run", 2)
    assert rates("run", 5) == pytest.approx(rates("longer", 5)[6:])
    assert rates("run", 7, 0.3, 0.1, "force") == pytest.approx(rates("other", 7, 0.3, 0.1)[15:])
    assert rates("run", 7, 0.3, 0.1) == []
    with pytest.raises(ValueError, match=r"lr, .*weight_decay"):
        rates("run", 7)


def test_a_longer_run_keeps_the_effect_of_each_scheduler_on_one_optimizer(tmp_path):
    def last_rate(folder, epochs):
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        halving = lr_scheduler.ExponentialLR(optimizer, 0.5)
        cosine = lr_scheduler.CosineAnnealingLR(optimizer, epochs + 1)
        callbacks = [Schedule(each, every="epoch") for each in (halving, cosine)]
        callbacks.append(Checkpoint(tmp_path / folder))
        fit(model, optimizer=optimizer, epochs=epochs, callbacks=callbacks)
        return optimizer.param_groups[0]["lr"]

    last_rate("parts", 2)
    assert last_rate("parts", 5) == pytest.approx(last_rate("whole", 5))


def test_a_scheduler_that_is_made_during_the_run_is_refused(tmp_path):
    class Late:
        def on_run_start(self, state):
            self.on_epoch_end = Stepper(lr_scheduler.StepLR(self.optimizer, 3)).on_epoch_end

    def run(epochs):
        model, late = nn.Linear(4, 3), Late()
        late.optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fit(model, optimizer=late.optimizer, epochs=epochs, callbacks=[late, Checkpoint(tmp_path)])

    run(2)
    with pytest.raises(ValueError, match="given to Schedule"):
        run(4)


def test_a_recipe_goes_on_with_what_the_script_has_changed_and_holds_its_optimizers(tmp_path):
    model, factor = nn.Linear(4, 3), [1]
    optimizer = torch.optim.Adam(model.parameters())

    def recipe(folder, **parts):
        return ferry.Recipe(step, [x], parts=parts, callbacks=[Checkpoint(tmp_path / folder)])

    def step(batch):
        ferry.optimizer_step(optimizer, lambda: factor[0] * model(batch).sum())

    going = recipe("listed", model=model, optimizer=optimizer)
    going.run(1)
    factor[0] = optimizer.param_groups[0]["lr"] = 2
    assert going.run(2).epoch == optimizer.param_groups[0]["lr"] == 2
    with pytest.raises(ValueError, match="Adam, that is not among its parts"):
        recipe("missing", model=model).run(1)


def test_an_earlier_runs_best_is_set_aside(tmp_path):
    def run(target):
        model = nn.Linear(4, 3)
        fit(model, (x, target), callbacks=[Checkpoint(tmp_path, best="loss", mode="max")], lr=0)
        return model

    run(y)
    next(tmp_path.glob("step-*")).unlink()
    model = run(torch.zeros(20, 3))  # Its loss is 0, which beats nothing.
    assert torch.equal(ferry.load_weights(nn.Linear(4, 3), tmp_path).weight, model.weight)
    assert len(list(tmp_path.glob("earlier-best-*.pt"))) == 1


def test_a_checkpoint_of_the_release_keeps_its_checks(tmp_path):
    sample = Path(__file__).parents[1] / "samples/checkpoint-v1-optional-keys.pt"
    shutil.copy(sample, tmp_path / "step-000000007.pt")
    with pytest.raises(ValueError, match="change in: data, the batches in an epoch"):
        train(tmp_path, lambda: DataLoader(Augmented(24), 4, shuffle=True), epochs=3)
