import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import torchferry as ferry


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
