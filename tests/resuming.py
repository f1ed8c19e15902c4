"""Each kind of training data that resumes exactly, and ways to crash and inspect a run."""

from pathlib import Path

import numpy as np
import torch
from jobs import Augmented, augmented_loader, columns
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry


class OwnNoise(Augmented):
    def __init__(self):
        super().__init__()
        self.noise = np.random.default_rng(1)

    def __getitem__(self, index):
        return self.x[index] + float(self.noise.random()), self.y[index]


DATA = {
    "columns": columns,
    "dataset": Augmented,
    "loader": augmented_loader,
    "workers": lambda: augmented_loader(2),
    "tensor loader": lambda: DataLoader(TensorDataset(*columns()), 4, shuffle=True),
    "own generators": lambda: DataLoader(
        OwnNoise(), 4, True, generator=torch.Generator().manual_seed(3)
    ),
    "prefetched": lambda: ferry.prefetch(ferry.Batches(columns(), 4, shuffle=True), "cpu"),
    "cycle": lambda: ferry.cycle(augmented_loader()),
}


def crash(state):
    raise KeyError


def checkpoints(folder):
    return sorted(path.name for path in Path(folder).glob("step-*"))
