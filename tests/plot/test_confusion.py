import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.metrics import confusion_matrix

from torchferry import plot

random = torch.Generator().manual_seed(0)
LOGITS, TARGETS = torch.randn(60, 4, generator=random), torch.randint(4, (60,), generator=random)
LOGITS = LOGITS.bfloat16().float()
NAMES = ["ant", "bee", "cat", "dog"]


def drawn(*arguments, **options):
    ax = plot.confusion(*arguments, **options).axes[0]
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names == [label.get_text() for label in ax.get_xticklabels()]
    return ax.images[0].get_array().tolist(), names, ax


@pytest.mark.parametrize(
    "outputs",
    [
        LOGITS,
        LOGITS.bfloat16().requires_grad_(),
        LOGITS.softmax(1).numpy(),
        LOGITS.log_softmax(1).tolist(),
        {"logits": LOGITS},
        pd.DataFrame(LOGITS.numpy()),
        LOGITS.argmax(1),
        LOGITS.argmax(1, keepdim=True).to(torch.uint8),
        torch.eye(4, dtype=torch.long)[LOGITS.argmax(1)],
    ],
    ids=range(9),
)
def test_counts_are_scikit_learns_for_every_kind_of_output(outputs):
    counts, names, ax = drawn(outputs, TARGETS)
    assert counts == confusion_matrix(TARGETS, LOGITS.argmax(1)).tolist()
    assert names == ["0", "1", "2", "3"]
    written = {text.get_position()[::-1]: int(text.get_text()) for text in ax.texts}
    assert written == {place: count for place, count in np.ndenumerate(counts) if count}


@pytest.mark.parametrize("column", [list, np.array, pd.Series, pd.Categorical, pl.Series])
def test_classes_may_be_given_by_name(column):
    predicted, true = ([NAMES[n] for n in side] for side in (LOGITS.argmax(1), TARGETS))
    expected = confusion_matrix(true, predicted).tolist(), NAMES
    assert drawn(column(predicted), column(true))[:2] == expected
    assert drawn(LOGITS, column(true), classes=column(NAMES))[:2] == expected


@pytest.mark.parametrize(
    ("convert", "rule"),
    [(lambda x: x, "logit > 0"), (torch.sigmoid, "probability > 0.5"), (lambda x: x > 0, "ted")],
)
def test_one_score_a_row_is_binary_and_the_picture_says_how_it_was_read(convert, rule):
    targets = (TARGETS > 1).float()[:, None]
    counts, _, ax = drawn(convert(LOGITS[:, :1]), targets)
    assert counts == confusion_matrix(targets, LOGITS[:, 0] > 0).tolist()
    assert rule in ax.get_xlabel()


def test_ignored_rows_are_left_out_and_absent_classes_keep_their_place():
    targets = torch.where(TARGETS == 2, -100, TARGETS)
    logits, kept = LOGITS.clone(), targets >= 0
    logits[:, 2], logits[~kept] = -torch.inf, torch.nan
    counts, names, ax = drawn(logits, targets, classes=dict(reversed(list(enumerate(NAMES)))))
    expected = confusion_matrix(targets[kept], logits[kept].argmax(1), labels=range(4))
    assert (counts, names) == (expected.tolist(), NAMES)
    assert f"{expected.trace()} right" in ax.get_title()
    assert f"{(~kept).sum()} more ignored" in ax.get_title()
    assert drawn([7, 10**12], [7, 7])[:2] == ([[1, 1], [0, 0]], ["7", str(10**12)])


@pytest.mark.parametrize(
    ("classes", "used", "shown"), [(100, 100, 100), (999, 5, 5), (999, 999, 30)]
)
def test_many_classes_are_cut_down_to_those_that_matter(classes, used, shown):
    true = np.arange(3000) % used + classes - used
    predicted = np.where(np.arange(3000) % 7, true, np.roll(true, 3))
    predicted[true == classes - 1] = classes - 5
    counts, names, ax = drawn(predicted, true, classes=range(classes))
    numbers = list(map(int, names))
    assert len(numbers) == shown and {classes - 1, classes - 5} <= set(numbers)
    assert counts == confusion_matrix(true, predicted, labels=numbers).tolist()
    assert (f"of {classes} classes" in ax.get_title()) == (shown < classes)


def test_names_stay_text():
    classes = ["$\\nope$", "кошка\n\udc80", "γάτα", "a" * 200 + "z"]
    _, names, ax = drawn(LOGITS, TARGETS, classes=classes)
    ax.figure.savefig(io.BytesIO())
    assert names == ["$\\nope$", "кошка\\n\\udc80", "γάτα", "a" * 12 + "…" + "a" * 10 + "z"]


@pytest.mark.parametrize(
    ("outputs", "targets", "classes", "error", "message"),
    [
        (LOGITS, TARGETS[1:], None, ValueError, r"\(60, 4\) and targets \(59,\)"),
        (TARGETS, LOGITS, None, ValueError, "one-hot"),
        (torch.zeros(2, 3, 3), torch.zeros(2, 3), None, ValueError, "flatten"),
        ([0, 1], [0.2, 0.9], None, ValueError, r"targets\[0\] is 0.2"),
        (LOGITS, TARGETS, NAMES[:3], ValueError, "3 names, but outputs has scores for 4"),
        (LOGITS[:2], [0, 255], None, ValueError, r"targets\[1\] is 255"),
        (LOGITS[:2], [1, -1], None, ValueError, "numbered from 0.*-100"),
        ([0, 4], [0, 1], NAMES, ValueError, r"outputs\[1\] is 4"),
        ([0.0, 2.0], [0, 2], None, ValueError, "class numbers are ints"),
        ([0.0, np.nan], [0, 1], None, ValueError, r"outputs\[1\] holds NaN"),
        (LOGITS[:1], ["cat"], None, ValueError, "'cat', which is not in classes"),
        (["cat", None], ["cat", "dog"], None, TypeError, "none missing"),
        ([], [], None, ValueError, "nothing to draw"),
        ([0], [-100], None, ValueError, "nothing to draw"),
        ({"scores": LOGITS}, TARGETS, None, TypeError, "outputs must be"),
        (LOGITS, TARGETS, set(NAMES), TypeError, "in the order"),
        (LOGITS, TARGETS, dict.fromkeys(NAMES), TypeError, "in the order"),
    ],
)
def test_bad_input_raises(outputs, targets, classes, error, message):
    with pytest.raises(error, match=message):
        plot.confusion(outputs, targets, classes=classes)
