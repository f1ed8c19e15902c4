import random

import pytest
import torch
from jobs import Augmented, columns, train
from resuming import DATA
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry._batch.digest import digest
from torchferry._data.open import open_loader
from torchferry._data.resume import ResumableIterator
from torchferry._data.source import Shard


def test_resuming_rows_reads_none_that_are_done(tmp_path):
    reads = []

    class Counted(Augmented):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    train(tmp_path, Counted, steps=3)
    train(tmp_path, Counted, epochs=1)
    assert sorted(reads) == list(range(20))


class HiddenEpoch:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(ferry.Batches(columns(), 4, shuffle=True, seed=self.passes))


class LazyShuffle:
    def __iter__(self):
        x, y = columns()
        for _ in range(5):
            rows = torch.randint(20, (4,))
            yield x[rows], y[rows]


@pytest.mark.parametrize(
    ("make", "stop", "reason"),
    [
        (lambda: DataLoader(Augmented(), 4, num_workers=1, in_order=False), 2, "in_order"),
        (HiddenEpoch, 7, "another batch"),
        (HiddenEpoch, 10, "another batch"),
        (LazyShuffle, 3, "global generators"),
    ],
)
def test_a_loader_that_may_skip_rows_resumes_only_by_force(tmp_path, make, stop, reason):
    train(tmp_path, make, **{"steps": stop} if stop % 5 else {"epochs": stop // 5})
    with pytest.raises(ValueError, match=reason):
        train(tmp_path, make, epochs=3)
    assert train(tmp_path, make, epochs=3, resume="force")[1].epoch == 3


@pytest.mark.parametrize("limit", [{"steps": 2}, {"epochs": 1}, {"steps": 7}])
def test_persistent_workers_resume_with_the_same_rows(tmp_path, limit):
    def make():
        return DataLoader([*zip(*columns(), strict=True)], 4, True, **workers)

    workers = {"num_workers": 1, "persistent_workers": True}
    train(tmp_path / "parts", make, **limit)
    resumed, whole = (train(tmp_path / name, make, epochs=3)[1] for name in ("parts", "whole"))
    assert resumed.history == whole.history


@pytest.mark.parametrize("data", [name for name in DATA if name != "cycle"])
def test_a_gpu_prefetches_only_where_that_draws_nothing(data):
    loader = DATA[data]()
    if data in ("columns", "dataset"):
        loader = ferry.Batches(loader, 4, shuffle=True)
    source = open_loader(loader)
    place = ResumableIterator(source, Shard())
    next(place.chunks()).read()
    before = digest((ferry.rng.state(), place.state_dict()))
    for chunk in place.chunks():
        chunk.read()
    draws = digest((ferry.rng.state(), place.state_dict())) != before
    # What is inside a prefetch is not looked at, so it is taken to draw.
    assert source.traits.is_prefetch_safe == (not draws and data != "prefetched")


class RandomRows:
    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        return self

    def __next__(self):
        return self.random.random()


def test_the_generator_of_an_iterator_of_rows_is_not_among_those_that_checkpoints_list():
    source = open_loader(ferry.Batches(ferry.Rows(RandomRows()), 4, seed=7))
    assert ResumableIterator(source, Shard()).state_dict()["own"] == [{"seed": 7, "epoch": 0}]
