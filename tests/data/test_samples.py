"""`Rows`, and the warnings for samples that would be taken for batches."""

import pickle
import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch
from jobs import columns, train
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import torchferry as ferry
from torchferry import Rows

PAIRS = [(np.full(2, float(number)), number) for number in range(11)]


class Samples(IterableDataset):
    def __init__(self, samples=PAIRS):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


KINDS = {
    "list": list,
    "tuple": tuple,
    "series": lambda items: pd.Series(items, index=range(len(items), 0, -1)),
    "generator": iter,
    "iterable dataset": Samples,
}


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("size", [None, 1, 2, 20])
@pytest.mark.parametrize("kind", KINDS)
def test_each_item_is_one_row(kind, size, workers):
    def rows():
        return Rows(KINDS[kind](PAIRS), load=lambda pair: (pair[0] + 1, pair[1]), workers=workers)

    sums, ids = ferry.predict(lambda x: x.sum(1), rows(), has_label=True, batch_size=size)
    assert (sums.tolist(), ids.tolist()) == ([2 * n + 2 for n in range(11)], [*range(11)])
    metrics = {"ids": lambda output, target: target}
    scores = ferry.evaluate(lambda x: x, rows(), metrics=metrics, batch_size=size)
    assert scores["ids"] == [*range(11)]


def test_prepare_gets_the_plain_list():
    items, seen = [("a", "b"), None, {"c": 1}, [1, 2]], []

    def prepare(rows):
        seen.append(rows)
        return torch.ones(len(rows), 1), torch.ones(len(rows), 1)

    ferry.predict(torch.add, Rows(items), prepare=prepare, batch_size=4)
    model = nn.Linear(1, 1)
    options = {"optimizer": torch.optim.SGD(model.parameters()), "shuffle": False, "epochs": 1}
    ferry.fit(model, Rows(items), prepare=prepare, loss=nn.MSELoss(), **options)
    assert seen[-2] == seen[-1] == items


def test_rows_are_a_dataset_and_a_column():
    rows = Rows(["1", "2", "3"], load=float)
    assert (len(rows), rows[1], list(rows)) == (3, 2, [1, 2, 3])
    assert [batch.tolist() for batch in DataLoader(rows, 2)] == [[1, 2], [3]]
    assert ferry.predict(torch.mul, (rows, [2, 2, 3])).tolist() == [2, 4, 9]
    loader = pickle.loads(pickle.dumps(ferry.Batches(rows, 2)))
    assert [batch.tolist() for batch in loader] == [[1, 2], [3]]


@pytest.mark.parametrize("kind", ["list", "generator"])
def test_loading_runs_ahead_on_threads_but_not_far(kind):
    loaded, ahead, threads = [], [], set()

    def load(number):
        threads.add(threading.current_thread())
        loaded.append(number)
        return number

    def model(rows):
        time.sleep(0.005)
        ahead.append(max(loaded) - int(rows[-1]))
        return rows

    data = Rows(KINDS[kind](range(40)), load=load, workers=2)
    assert ferry.predict(model, data, batch_size=1).tolist() == [*range(40)]
    assert 2 <= max(ahead) <= 4
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["list", "generator"])
def test_an_error_keeps_its_type_and_names_the_row(kind, workers):
    data = Rows(KINDS[kind](["1", "2", "3", "four"]), load=float, workers=workers)
    with pytest.raises(ValueError) as caught:
        ferry.predict(torch.neg, data, batch_size=2)
    assert caught.value.__notes__ == ["This came from loading row 3: 'four'"]


@pytest.mark.parametrize("length", [None, len])
def test_rows_are_sorted_by_length(length):
    texts, padded = ["x" * n for n in np.random.default_rng(0).integers(1, 200, 200)], []

    def prepare(rows):
        padded.append(len(rows) * max(map(len, rows)))
        return ferry.Ragged([np.ones(len(row)) for row in rows]).padded()

    data = Rows([list(text) for text in texts], length=len) if length else Rows(iter(texts))
    found = ferry.predict(lambda x: x.sum(1), data, prepare=prepare)
    assert found.tolist() == [len(text) for text in texts]
    assert sum(padded) < 1.4 * found.sum()


def test_a_stream_may_reuse_its_buffer():
    buffer = torch.empty(2)
    data = Rows(buffer.fill_(number) for number in range(5))
    assert ferry.predict(lambda x: x[:, 0], data).tolist() == [*range(5)]


def test_a_stream_is_shuffled_anew_each_epoch():
    loader = ferry.Batches(Rows(Samples(range(50))), 8, shuffle=True, seed=0)
    first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == [*range(50)] != first != second
    assert [len(batch) for batch in loader] == [8] * 6 + [2]


@pytest.mark.parametrize("kind", ["list", "iterable dataset"])
def test_a_resume_is_exact_with_a_random_load(kind, tmp_path):
    def data():
        samples = KINDS[kind](list(zip(*columns(), strict=True)))
        return Rows(samples, load=lambda pair: (pair[0] + torch.randn(4), pair[1]), workers=2)

    wanted, _ = train(tmp_path / "whole", data, steps=12)
    for stop in (2, 5, 7, 12):
        found, _ = train(tmp_path / "parts", data, steps=stop)
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("items", ["text", {"a": 1}, {1, 2}, 3])
def test_what_is_not_a_sequence_of_rows_is_refused(items):
    with pytest.raises(TypeError, match="Put the rows in a list"):
        Rows(items)


def test_an_iterable_dataset_with_a_batch_size_is_refused():
    model, samples = nn.Linear(2, 2), Samples([(torch.ones(2), torch.ones(2))])
    options = {"loss": nn.MSELoss(), "optimizer": torch.optim.SGD(model.parameters()), "epochs": 1}
    ferry.fit(model, samples, **options)
    with pytest.raises(TypeError, match=r"ferry\.Rows"):
        ferry.fit(model, samples, batch_size=64, **options)
    with pytest.raises(TypeError, match=r"ferry\.Rows"):
        ferry.evaluate(model, samples, loss=nn.MSELoss(), batch_size=2)
    with pytest.raises(TypeError, match=r"ferry\.Rows"):
        ferry.predict(torch.add, samples, batch_size=2)


def test_items_that_cannot_be_batches_are_refused():
    def codes(text):
        return torch.tensor([*map(float, text.encode())])

    with pytest.raises(TypeError, match=r"ferry\.Rows"):
        ferry.predict(torch.neg, iter(["ab", "cd"]), prepare=codes)
    with pytest.raises(TypeError, match=r"ferry\.Rows"):
        options = {"loss": nn.MSELoss(), "prepare": lambda pair: (codes(pair[0]),) * 2}
        ferry.evaluate(torch.neg, iter([("ab", 1)]), **options)
    with pytest.raises(TypeError, match="single label"):
        ferry.evaluate(torch.neg, iter([(torch.ones(3), 1)]), loss=lambda y, t: y.mean())


@pytest.mark.parametrize("loader", [DataLoader, ferry.Batches])
def test_dropped_rows_are_refused_outside_training(loader):
    data = torch.utils.data.TensorDataset(torch.ones(5), torch.ones(5))
    assert len(ferry.predict(torch.add, loader(data, 5, drop_last=True))) == 5
    with pytest.raises(ValueError, match="drop_last"):
        ferry.predict(torch.add, loader(data, 2, drop_last=True))
    with pytest.raises(ValueError, match="drop_last"):
        ferry.evaluate(torch.neg, loader(data, 2, drop_last=True), loss=nn.MSELoss())


@pytest.mark.parametrize("empty", [([], []), (torch.ones(0), torch.ones(0))])
def test_an_empty_piece_counts_for_nothing(empty):
    pieces = iter([empty, (torch.ones(2), torch.zeros(2)), empty])
    assert ferry.evaluate(torch.abs, pieces, loss=nn.MSELoss()) == {"loss": 1}
