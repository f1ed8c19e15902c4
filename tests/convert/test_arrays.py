import numpy as np
import pytest
import torch
from awkward import arrays, trees
from hypothesis import given

import torchferry as ferry

t = torch.ones(2)


@given(trees(arrays()))
def test_round_trip(case):
    data, leaves = case
    back = ferry.to_numpy(ferry.to_tensor(data))
    assert ferry.tree.flatten(back)[1] == ferry.tree.flatten(data)[1]
    for found, leaf in zip(ferry.tree.leaves(back), leaves, strict=True):
        assert (found.dtype.name, found.shape) == (leaf.dtype.name, leaf.shape)
        np.testing.assert_array_equal(found, leaf)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_to_numpy_widens(dtype):
    array = ferry.to_numpy(torch.ones(2, requires_grad=True).to(dtype))
    assert (array.dtype, array.tolist()) == (np.float32, [1, 1])


def test_to_numpy_resolves_conjugate_views():
    assert ferry.to_numpy(torch.tensor([1j]).conj()).tolist() == [-1j]


def test_to_numpy_refuses_meta():
    with pytest.raises(ValueError, match=r"data\[0\] is on the meta"):
        ferry.to_numpy([t.to("meta")])
