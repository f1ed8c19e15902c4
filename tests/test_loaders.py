import pickle
import random
import threading

import h5py
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils.data import DataLoader, Dataset

import torchferry as ferry
from torchferry import rng
from torchferry._data.ordered_map import Behind, ahead


def order(loader):
    return torch.cat(list(loader)).tolist()


def test_order_depends_on_seed_and_epoch_alone():
    one, other = (ferry.Batches(np.arange(10), size, shuffle=True, seed=5) for size in (3, 4))
    first, second = order(one), order(one)
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    other.epoch = 1
    assert order(other) == second
    torch.manual_seed(1)
    seed = ferry.Batches(np.arange(2), shuffle=True).seed
    torch.manual_seed(1)
    assert ferry.Batches(np.arange(2), shuffle=True).seed == seed


def test_lengths_and_devices():
    assert [len(b) for b in ferry.Batches(np.arange(5), 2)] == [2, 2, 1]
    assert len(ferry.Batches(np.arange(5), 2, drop_last=True)) == 2
    assert next(iter(ferry.Batches(np.arange(5), device="meta"))).is_meta
    with pytest.raises(ValueError, match="batch_size"):
        ferry.Batches(np.arange(5), 0)


def test_every_kind_of_column_stays_aligned(tmp_path):
    x = np.arange(14.0).reshape(7, 2)
    np.save(tmp_path / "x.npy", x)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"], file["text"] = x, [str(row) for row in range(7)]
        same = (
            x,
            torch.tensor(x),
            x.tolist(),
            np.load(tmp_path / "x.npy", mmap_mode="r"),
            file["x"],
            scipy.sparse.coo_matrix(x),
            torch.tensor(x).to_sparse(),
            ferry.Chunks([x[:3], x[3:]]),
            ferry.Ragged(x),
        )
        data = {"same": same, "row": range(7), "text": file["text"], "shared": "s"}
        for shuffle in (False, True):
            for batch in ferry.Batches(data, 3, shuffle=shuffle):
                for column in batch["same"]:
                    np.testing.assert_array_equal(column.numpy(), x[batch["row"].numpy()])
                    column.zero_()
                assert batch["text"] == [str(row) for row in batch["row"].tolist()]
                assert batch["shared"] == "s"
    assert x.sum() == 91


class Noisy(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return index + torch.rand(())


@pytest.mark.parametrize("stop", [0, 2, 3, 4])
def test_cycle_resumes_exactly(stop):
    def make():
        return ferry.cycle(DataLoader(Noisy(), 2, shuffle=True))

    batches = make()
    for _ in range(stop):
        next(batches)
    saved, random_state = batches.state_dict(), rng.state()
    expected = [next(batches).tolist() for _ in range(7)]
    resumed = make()
    resumed.load_state_dict(saved)
    rng.restore(random_state)
    assert [next(resumed).tolist() for _ in range(7)] == expected


def test_cycle_refuses_what_would_spin_or_run_dry():
    with pytest.raises(ValueError, match="no batches"):
        next(ferry.cycle([]))
    with pytest.raises(TypeError, match="open again"):
        ferry.cycle(iter([1]))


def test_prefetch_reopens():
    loader = ferry.prefetch([{"x": np.ones(1), "id": "a"}] * 3, "meta")
    assert len(loader) == len(list(loader)) == 3
    assert all(batch["x"].is_meta and batch["id"] == "a" for batch in loader)


@pytest.mark.parametrize("depth", [1, 3])
def test_reading_ahead_is_ordered_and_bounded(depth):
    read, threads = [], set()

    def source():
        for number in range(20):
            read.append(threading.current_thread())
            yield np.full(3, number)
        raise KeyError("the loader's own")

    def stage(array):
        threads.add(threading.current_thread())
        return array.copy()

    seen = []
    with pytest.raises(KeyError, match="own"):
        for _, staged in ahead(source(), stage, depth):
            assert len(read) - len(seen) == min(depth + 1, 20 - len(seen))
            seen.append(set(np.unique(staged.result())))
    assert seen == [{number} for number in range(20)]
    assert set(read) == {threading.current_thread()}
    assert threads.isdisjoint(read)
    assert not any(thread.is_alive() for thread in threads)


def test_finishing_lags_by_the_depth():
    finished = []
    behind = Behind(finished.append, 2)
    for number in range(5):
        behind.add(number)
        assert finished == list(range(max(number - 1, 0)))
    behind.drain()
    assert finished == list(range(5))


class Logged(Dataset):
    def __init__(self, log):
        self.log = log

    def __len__(self):
        return 6

    def __getitem__(self, index):
        with self.log.open("a") as file:
            file.write(f"{index}\n")
        return {"x": torch.full((2,), float(index)), "y": index}


def add_one(x):
    return x.add_(1)


@pytest.mark.parametrize("workers", [0, 2])
def test_cache_loads_once_and_survives_an_in_place_transform(tmp_path, workers):
    cached = ferry.CachedDataset(Logged(tmp_path / "log"), transform=add_one)
    for _ in range(3):
        for batch in DataLoader(cached, 2, shuffle=True, num_workers=workers):
            assert torch.equal(batch["x"][:, 0], batch["y"] + 1.0)
    assert cached[-1]["x"].tolist() == cached[5]["x"].tolist() == [6, 6]
    assert sorted((tmp_path / "log").read_text().split()) == list("012345")
    assert len(list(pickle.loads(pickle.dumps(cached)))) == 6


def test_a_device_cache_refuses_workers():
    cached = ferry.CachedDataset([(np.ones(1), "a")], device="meta")
    assert cached[0][0].is_meta
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(DataLoader(cached, num_workers=1))


def draw():
    return random.gauss(0, 1), np.random.randn(), torch.rand(()).item()


def test_random_state_survives_a_safe_load(tmp_path):
    rng.seed(2**40)
    first = draw()
    torch.save(rng.state(), tmp_path / "rng.pt")
    with pytest.raises(KeyError), rng.fork():
        second = draw()
        raise KeyError
    assert draw() == second != first
    rng.restore(torch.load(tmp_path / "rng.pt", weights_only=True))
    assert draw() == second
    rng.seed(2**40)
    assert draw() == first
