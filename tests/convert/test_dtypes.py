import numpy as np
import pytest
import torch

import torchferry as ferry


@pytest.mark.parametrize(
    "dtype", ["float32", "torch.float32", "float", np.float32, "f4", torch.float32]
)
def test_one_floating_dtype_spares_labels(dtype):
    x, y = ferry.to_tensor((np.ones(2), np.arange(2)), dtype=dtype)
    assert (x.dtype, y.dtype) == (torch.float32, torch.int64)
    assert ferry.to_tensor(np.arange(2), dtype=dtype).dtype == torch.float32
    assert ferry.to_device(y, None, dtype=dtype).dtype == torch.float32
    assert [a.dtype for a in ferry.to_numpy((x.double(), y), dtype=dtype)] == ["f4", "i8"]


def test_trees_of_dtypes_and_devices():
    data = {"x": (np.arange(2), np.arange(2)), "y": np.ones(2)}
    result = ferry.to_tensor(
        data, dtype={"y": None, "x": "float16"}, device={"x": None, "y": "meta"}
    )
    found = [(leaf.dtype, leaf.device.type) for leaf in ferry.tree.leaves(result)]
    assert found == [(torch.half, "cpu"), (torch.half, "cpu"), (torch.double, "meta")]
    with pytest.raises(ValueError, match=r"dtype has \['z'\]"):
        ferry.to_tensor(data, dtype={"z": "int8"})
