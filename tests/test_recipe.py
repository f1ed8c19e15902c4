import csv
import functools
import math

import numpy as np
import pytest
import torch
from jobs import At
from torch import nn

import torchferry as ferry
from torchferry import Recipe
from torchferry.callbacks import (
    EMA,
    Average,
    Call,
    Checkpoint,
    CSVLogger,
    EarlyStopping,
    Evaluate,
    Schedule,
    TensorBoard,
    Throughput,
)


class Diary:
    def __init__(self):
        self.entries = []
        for event in (
            "run_start",
            "epoch_start",
            "batch_start",
            "batch_end",
            "epoch_end",
            "run_end",
        ):
            setattr(self, f"on_{event}", functools.partial(self.note, event))

    def note(self, event, state):
        self.entries.append((event, state.epoch, state.epoch_batch, state.steps_done))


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
    assert (recipe.run(2).steps_done, recipe.run(2).steps_done, recipe.run(steps=6).epoch) == (
        4,
        4,
        3,
    )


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
def test_mistakes(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def sgd():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)


class Counter(nn.Module):
    """Its weight counts the steps, and `scores` says how good each count is."""

    def __init__(self, scores=()):
        super().__init__()
        self.count, self.scores = nn.Parameter(torch.zeros(())), scores

    def train_step(self, batch, optimizer):
        assert self.training
        return {"loss": ferry.optimizer_step(optimizer, lambda: -self.count)}

    def validation_step(self, batch):
        assert not self.training and not torch.is_grad_enabled()
        return {"loss": self.scores[int(self.count) - 1]}

    def after_train(self):
        return {"count": self.count}


def counting(scores, *callbacks, train=(0,), **options):
    model = Counter(scores)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    valid = [0] if scores else None
    return model, Recipe.from_model(
        model, train, valid, optimizer=optimizer, callbacks=callbacks, **options
    )


def test_from_model_evaluates_on_schedule_and_once_more():
    _, recipe = counting([5, 4, 3, 2, 1], train=[0] * 9, every_steps=2)
    state = recipe.run(steps=5)
    assert (state.metrics, state.output) == ({"valid_loss": 1, "loss": -2}, {"loss": -4})
    assert [row["count"] for row in counting(())[1].run(2).history] == [1, 2]


def test_evaluation_has_a_state_of_its_own():
    inner = Diary()
    evaluate = Evaluate(
        lambda batch: {"n": batch}, [1, 3], callbacks=[inner, Average("n")], prefix="test_"
    )
    state = Recipe(lambda batch: {"n": 9}, [0] * 3, callbacks=[evaluate]).run(2)
    assert state.history == [{"n": 9, "test_n": 2, "test_avg_n": 2}] * 2
    assert inner.entries.count(("run_end", 1, 2, 2)) == 2
    with pytest.raises(ValueError, match="prefix"):
        Recipe(
            lambda batch: None, [0], callbacks=[Call(lambda: {"a": 1}), Call(lambda: {"a": 2})]
        ).run(1)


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


def test_averages_are_weighted_by_rows():
    means = [
        Average(),
        Average(window=2, name="window"),
        Average(decay=0.5, name="decayed"),
        Throughput(),
    ]
    batches = [[8.0] * 4, [2.0] * 2, [5.0]]
    metrics = Recipe(lambda batch: {"loss": batch.mean()}, batches, callbacks=means).run(1).metrics
    assert metrics["avg_loss"] == metrics["loss"] == pytest.approx(41 / 7)
    assert (metrics["window"], metrics["decayed"]) == (3, 5)
    assert metrics["rows_per_second"] / metrics["steps_per_second"] == pytest.approx(7 / 3)


def test_ema():
    model = Counter()
    ema = EMA(model, decay=0.5)
    Recipe.from_model(
        model, [0] * 3, optimizer=torch.optim.SGD(model.parameters(), 1), callbacks=[ema]
    ).run(1)
    assert ema.module.count.item() == 3 / 2 + 2 / 4 + 1 / 8
    assert not ema.module.training


def crash(state):
    raise KeyError


def log_with_a_crash(folder, make_logger):
    for extra in ([At(5, crash)], []):
        callbacks = (make_logger(), Checkpoint(folder / "saved", every_steps=2), *extra)
        _, recipe = counting(range(10, 16), *callbacks, train=[0] * 3)
        if extra:
            with pytest.raises(KeyError):
                recipe.run(2)
        else:
            recipe.run(2)


def test_csv_holds_each_step_once(tmp_path):
    log_with_a_crash(tmp_path, lambda: CSVLogger(tmp_path / "log.csv", every_steps=1))
    with (tmp_path / "log.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["epoch"], row["step"], row["loss"], row["valid_loss"]) for row in rows] == [
        ("1", "1", "-0.0", ""),
        ("1", "2", "-1.0", ""),
        ("1", "3", "-2.0", "12.0"),
        ("2", "4", "-3.0", ""),
        ("2", "5", "-4.0", ""),
        ("2", "6", "-5.0", "15.0"),
    ]
    assert [row["epoch_loss"] for row in rows if row["epoch_loss"]] == ["-1.0", "-4.0"]


def test_tensorboard_holds_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log_with_a_crash(tmp_path, lambda: TensorBoard(tmp_path / "events", every_steps=1))
    events = EventAccumulator(str(tmp_path / "events")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [
        (n + 1, -n) for n in range(6)
    ]
    assert [(event.step, event.value) for event in events.Scalars("valid_loss")] == [
        (3, 12),
        (6, 15),
    ]


def test_csv_names_stay_text_and_other_files_are_safe(tmp_path):
    names = ["=1+1", "-x", "@a", "1-2", 'a,"b"\nc', "a;=b", "größe", "step"]
    Recipe(
        lambda batch: dict.fromkeys(names, 1), [0], callbacks=[CSVLogger(tmp_path / "log.csv")]
    ).run(2)
    assert (tmp_path / "log.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "log.csv").open(newline="", encoding="utf-8-sig") as file:
        header, *rows = csv.reader(file)
    assert header[2:] == [
        "'=1+1",
        "'-x",
        "'@a",
        "'1-2",
        'a,"b"\nc',
        "a;'=b",
        "größe",
        "metric_step",
    ]
    assert [len(row) for row in rows] == [10, 10]

    (tmp_path / "data.csv").write_text("id,name\n")
    with pytest.raises(FileExistsError, match="not a log"):
        Recipe(lambda batch: {"a": 1}, [0], callbacks=[CSVLogger(tmp_path / "data.csv")]).run(1)
    assert (tmp_path / "data.csv").read_text() == "id,name\n"
