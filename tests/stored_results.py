"""Predictions that are interrupted on purpose, and an output with every kind of leaf."""

import threading
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from awkward import Pair

import torchferry as ferry
from torchferry import Ragged, predict

PROBED = 2 + 3  # Two stored rows, and a row beside another and alone.
x = np.arange(40.0).reshape(20, 2)
ROWS = [list(range(number % 7)) for number in range(20)]
VALUES = [
    "text", None, ["a", "b"], {"a": {"$": [1, None]}}, 2**70, Decimal("1.10"), Path("a/b.jpg"),
    (1, "é"), {1.5: b"\xff"}, date(2020, 1, 2), np.float32(0.5), np.ones(1, np.int16),
]  # fmt: skip


def any_values(rows):
    return {1.5: rows, "1.5": objects([VALUES[row] for row in rows])}


def objects(values):
    """An output of one value a row."""
    return np.fromiter(values, object, len(values))


class Tally:
    """Counts rows, and interrupts after `budget`. An event holds both, so no job sees them."""

    def __init__(self, budget=10**9):
        self.hidden = threading.Event()
        self.reset(budget)

    def reset(self, budget=10**9):
        self.hidden.budget, self.hidden.seen = budget, 0

    @property
    def seen(self):
        return self.hidden.seen

    def count(self, rows):
        if self.hidden.seen >= self.hidden.budget:
            raise KeyboardInterrupt
        self.hidden.seen += rows


class Failing:
    """Doubles its rows, and fails once it has seen `budget` of them."""

    def __init__(self, budget=10**9, fn=lambda rows: 2 * rows):
        self.tally, self.fn = Tally(budget), fn

    @property
    def seen(self):
        return self.tally.seen

    def __call__(self, rows, *more):
        self.tally.count(len(rows))
        return self.fn(rows, *more)


def interrupt(model, data, out, **options):
    with pytest.raises(KeyboardInterrupt):
        predict(model, data, out=out, **{"batch_size": 4, "resume": True, **options})
    assert not out.exists()


def everything(values, mask):
    kept = [row[flags] for row, flags in zip(values, mask, strict=True)]
    return {
        "pair": Pair(values.sum(1), None),
        "tokens": Ragged.from_padded(values, mask),
        "squares": Ragged([row[:, None] * row for row in kept]),
        "text": ["é" * len(row) for row in kept],
        "found": [{"boxes": row[:, None].repeat(1, 4), "n": len(row), "tag": "t"} for row in kept],
    }


def check_everything(result):
    assert ferry.first_leaf(result["pair"]).tolist() == [sum(row) for row in ROWS]
    assert result["tokens"].tolist() == ROWS
    assert result["squares"].tolist() == [[[a * b for b in row] for a in row] for row in ROWS]
    assert result["text"] == ["é" * len(row) for row in ROWS]
    for found, row in zip(result["found"], ROWS, strict=True):
        assert (found["boxes"].shape, found["n"], found["tag"]) == ((len(row), 4), len(row), "t")
        assert found["boxes"][:, 0].tolist() == row
