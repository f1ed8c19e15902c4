"""The rows that the tests of `predict` feed in, and how they compare results."""

import numpy as np
import torch

x = np.random.default_rng(0).normal(size=(5, 3))
t = torch.tensor(x, dtype=torch.float32)


def expected(net):
    return net[0](t).detach().numpy()


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)
    assert np.shape(found) == np.shape(wanted)
