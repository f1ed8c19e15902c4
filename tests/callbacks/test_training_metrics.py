import csv

import pytest
import torch
import torchmetrics
from fitting import fit, x, y
from jobs import At, columns, network, train
from resuming import crash
from sklearn.metrics import accuracy_score, f1_score
from torch.nn.functional import cross_entropy

import torchferry as ferry
from torchferry.callbacks import EarlyStopping, Evaluate, Metrics


def accuracy(output, target):
    return (output.argmax(1) == target).double().mean()


def macro_f1():
    return torchmetrics.F1Score("multiclass", num_classes=3, average="macro")


class Rows:
    def reset(self):
        self.count = 0

    def update(self, output, target):
        self.count += len(target)

    def compute(self):
        return self.count


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"micro_batch_size": 3}], ids=str)
def test_they_cover_each_epochs_training_batches_and_no_validation(options):
    seen = []

    def loss(output, target):
        if torch.is_grad_enabled():
            seen.append((output.argmax(1), target))
        return cross_entropy(output, target)

    shared = {"f1": macro_f1(), "accuracy": accuracy, "rows": Rows()}
    callbacks = [EarlyStopping("f1", mode="max", patience=9, restore=False), Metrics(shared)]
    options = {"valid": columns(7), "metrics": shared, "valid_every_steps": 1, **options}
    state = fit(network(), loss=loss, epochs=2, batch_size=8, callbacks=callbacks, **options)
    guesses, targets = (torch.cat(side).split(20) for side in zip(*seen, strict=True))
    for row, guess, target in zip(state.history, guesses, targets, strict=True):
        assert row["accuracy"] == accuracy_score(target, guess)
        assert row["f1"] == pytest.approx(f1_score(target, guess, average="macro"))
        assert (row["rows"], row["valid_rows"]) == (20, 7)


def test_a_recipe_and_an_evaluation_take_them_from_the_step():
    def step(batch):
        return {"output": batch[0][:, :3], "target": batch[1], "n": 1}

    loader, metrics = ferry.Batches((x, y), 8), {"accuracy": accuracy, "rows": Rows()}
    callbacks = [Metrics(metrics), Evaluate(step, loader, metrics=metrics)]
    recipe = ferry.Recipe(step, loader, callbacks=callbacks)
    assert recipe.run(steps=2).metrics["rows"] == 16
    row = {"n": 1, "accuracy": accuracy_score(y, x[:, :3].argmax(1)), "rows": 20}
    assert recipe.run(2).history == [row | {f"valid_{k}": v for k, v in row.items()}] * 2


def every_kind():
    options = {"task": "multiclass", "num_classes": 3}
    pair = torchmetrics.MetricCollection([torchmetrics.Precision(**options), macro_f1()])
    return {
        "accuracy": accuracy,
        "rows": Rows(),
        "auc": torchmetrics.AUROC(**options),
        "pair": pair,
        "recall": torchmetrics.ClasswiseWrapper(torchmetrics.Recall(**options, average=None)),
    }


@pytest.mark.filterwarnings("ignore:No positive samples", "ignore:No negative samples")
def test_a_resume_within_an_epoch_gives_the_same_figures(tmp_path):
    def run(folder, steps, *extra):
        callbacks = [Metrics(every_kind()), *extra]
        state = train(tmp_path / folder, steps=steps, every_steps=2, callbacks=callbacks)[1]
        return state.history, state.metrics, (tmp_path / folder / "log.csv").read_text()

    for stop in (1, 3, 4, 5, 6):
        run("parts", stop)
    with pytest.raises(KeyError):
        run("parts", 12, At(9, crash))
    assert run("parts", 12) == run("whole", 12) == run("whole", 12)
    with (tmp_path / "parts/log.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file) if row["rows"]] == ["5", "10"]


def test_a_resume_with_other_metrics_reports_no_part_of_an_epoch_as_the_whole(tmp_path):
    train(tmp_path, steps=2, callbacks=[Metrics({"accuracy": accuracy})])
    train(tmp_path, steps=3, callbacks=[Metrics({"rows": Rows()})])
    _, state = train(tmp_path, epochs=2, callbacks=[Metrics({"rows": Rows()})])
    assert [row["rows"] for row in state.history] == pytest.approx([torch.nan, 20], nan_ok=True)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="at least one"):
        Metrics({})
    with pytest.raises(TypeError, match="must map names"):
        Metrics([accuracy])
    with pytest.raises(ValueError, match="would hide"):
        fit(network(), callbacks=[Metrics({"a": accuracy}), Metrics({"a": accuracy})])
    metrics = {"accuracy": accuracy}
    for callback in (Metrics(metrics), Evaluate(lambda batch: {"n": 1}, [0], metrics=metrics)):
        with pytest.raises(ValueError, match=r"\"target\", but gave \['n'\]"):
            ferry.Recipe(lambda batch: {"n": 1}, [0], callbacks=[callback]).run(1)
