import random

import numpy as np
import pytest
import torch

from torchferry import rng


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
