import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from fitting import fit, x, y
from sklearn.metrics import confusion_matrix, f1_score, r2_score
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import torchferry as ferry
from torchferry import callbacks


def test_means_are_over_rows():
    data = (np.zeros((5, 4)), [0.0, 0, 0, 0, 100])

    def loss(output, target):
        return 0 * output.sum() + target.mean()

    state = fit(nn.Linear(4, 1), data, loss=loss, batch_size=4, valid=data)
    assert state.history == [{"loss": 20, "valid_loss": 20}]
    assert ferry.evaluate(nn.Linear(4, 1), data, loss=loss, batch_size=4) == {"loss": 20}


def test_metrics_are_exact_over_all_rows():
    model = nn.Linear(4, 3)
    wanted = f1_score(y, model(x).argmax(1), average="macro")
    metrics = {
        "object": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        "function": lambda output, target: f1_score(target, output.argmax(1), average="macro"),
        "each": torchmetrics.Recall("multiclass", num_classes=3, average=None),
        "two": lambda output, target: {"rows": len(output)},
    }
    for size in (None, 3):
        found = ferry.evaluate(model, (x, y), metrics=metrics, batch_size=size)
        assert found["object"] == pytest.approx(wanted) == found["function"]
        assert (len(found["each"]), found["two_rows"]) == (3, 20)
    state = fit(model, lr=0, valid=(x, y), metrics=metrics, batch_size=3, epochs=2)
    assert state.history[1]["valid_object"] == pytest.approx(wanted)


def test_a_metric_gets_a_squeezed_last_row_with_its_axis():
    def mean_error(output, target):
        return (output - target).abs().mean()

    squeezed = ferry.evaluate(
        torch.squeeze, (x[:5, :1], x[:5, 0]), metrics={"e": mean_error}, batch_size=4
    )
    assert squeezed == {"e": 0}


@pytest.mark.parametrize("prepare", [None, lambda batch: {"input": batch[0], "labels": batch[1]}])
def test_metrics_get_targets_that_a_16_bit_model_would_round(prepare):
    model, data = (
        nn.Linear(1, 1).bfloat16(),
        (np.ones((3, 1)), np.array([[1001.0], [3.0], [257.0]])),
    )
    options = {"metrics": {"sum": lambda _, t: t.sum()}, "loss": mse_loss, "prepare": prepare}
    scores = ferry.evaluate(model, data, batch_size=2, **options)
    alone = ferry.evaluate(model, data, batch_size=2, loss=mse_loss)
    assert scores == {"loss": alone["loss"], "sum": 1261}
    assert fit(model, data, valid=data, **options).metrics["valid_sum"] == 1261


def test_a_metric_may_not_hide_a_part_of_the_loss():
    with pytest.raises(ValueError, match="hide another value called 'ce'"):
        ferry.evaluate(
            nn.Linear(4, 3),
            (x, y),
            loss=lambda output, target: {"ce": cross_entropy(output, target)},
            metrics={"ce": lambda output, target: 0.0},
        )


def test_a_confusion_matrix_reaches_the_history_and_is_not_plotted(tmp_path):
    model, metrics = (
        nn.Linear(4, 3),
        {"m": torchmetrics.ConfusionMatrix("multiclass", num_classes=3)},
    )
    state = fit(model, valid=(x, y), metrics=metrics, callbacks=[callbacks.Checkpoint(tmp_path)])
    wanted = confusion_matrix(y, model(x).argmax(1), labels=range(3))
    assert state.history[0]["valid_m"] == wanted.tolist()
    assert [ax.get_title() for ax in ferry.plot.history(state.history).axes] == ["loss"]


def test_a_metric_that_wants_the_truth_first_gets_it_first():
    output, target = np.array([1.0, 2.0, 4.0]), np.array([0.0, 5.0, 9.0])
    scores = ferry.evaluate(lambda v: v, (output, target), metrics={"r2": r2_score})
    assert scores["r2"] == pytest.approx(r2_score(target, output))


def test_a_score_for_each_class_is_logged_and_plotted(tmp_path):
    metrics = {"dice": lambda output, target: torch.tensor([0.25, 0.5])}
    logger = callbacks.CSVLogger(tmp_path / "log.csv")
    state = fit(nn.Linear(4, 3), valid=(x, y), metrics=metrics, callbacks=[logger])
    assert pd.read_csv(logger.path).loc[0, ["valid_dice_0", "valid_dice_1"]].tolist() == [0.25, 0.5]
    lines = ferry.plot.history(state.history).axes[1].lines
    assert [(line.get_label(), *line.get_ydata()) for line in lines] == [
        ("valid 0", 0.25),
        ("valid 1", 0.5),
    ]


def test_a_16_bit_model_leaves_other_targets_alone():
    seen = []
    model, metrics = nn.Linear(4, 3).bfloat16(), {"m": lambda _, t: seen.append(t) or 0}
    ferry.evaluate(model, (x, y.int()), metrics=metrics)
    dates = np.arange(len(x)).astype("datetime64[D]")
    unmoved = ferry.prepare_batch(0, ferry.Field(1, move=False))
    ferry.evaluate(model, (x, dates), metrics=metrics, prepare=unmoved)
    assert [target.dtype for target in seen] == [torch.int64, dates.dtype]


LISTS = {
    "numbers": lambda rows: rows.tolist(),
    "tags": lambda rows: [["O", f"B-{row}"] for row in rows.tolist()],
    "tensors of one length": lambda rows: [row.repeat(2) for row in rows],
    "tensors of many": lambda rows: [row.repeat(row % 3 + 1) for row in rows],
    "nested": lambda rows: {"words": [[str(row)] * (row % 3) for row in rows.tolist()]},
    "heads": lambda rows: [rows, rows + 1, rows + 2],
}


@pytest.mark.parametrize("size", [1, 3, 5, 20])
@pytest.mark.parametrize("kind", LISTS)
def test_a_metric_gets_lists_as_one_batch_of_all_rows_would_give_them(kind, size):
    make, rows, seen = LISTS[kind], torch.arange(20), []
    ferry.evaluate(
        nn.Identity(),
        (rows, rows),
        step=lambda batch: {"output": make(batch[0]), "target": make(batch[1])},
        metrics={"seen": lambda output, target: seen.extend([output, target]) or 0},
        batch_size=size,
    )
    assert repr(seen) == repr([make(rows)] * 2)
