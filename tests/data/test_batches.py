import numpy as np
import pytest
import torch

import torchferry as ferry


def order(loader):
    return torch.cat(list(loader)).tolist()


def test_order_depends_on_seed_and_epoch_alone():
    one, other = (ferry.Batches(np.arange(10), size, shuffle=True, seed=5) for size in (3, 4))
    first, second = order(one), order(one)
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    other.epoch = 1
    assert order(other) == second


def test_the_default_seed_comes_from_torch():
    torch.manual_seed(1)
    seed = ferry.Batches(np.arange(2), shuffle=True).seed
    torch.manual_seed(1)
    assert ferry.Batches(np.arange(2), shuffle=True).seed == seed


def test_the_last_batch_is_short_or_dropped():
    assert [len(b) for b in ferry.Batches(np.arange(5), 2)] == [2, 2, 1]
    assert len(ferry.Batches(np.arange(5), 2, drop_last=True)) == 2


def test_batches_arrive_on_the_device():
    assert next(iter(ferry.Batches(np.arange(5), device="meta"))).is_meta


def test_a_batch_size_of_zero_is_refused():
    with pytest.raises(ValueError, match="batch_size"):
        ferry.Batches(np.arange(5), 0)
