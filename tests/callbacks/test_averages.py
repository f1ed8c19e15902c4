import pytest

from torchferry import Recipe
from torchferry.callbacks import Average, Throughput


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
