import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import torchferry as ferry
from torchferry import rng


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
