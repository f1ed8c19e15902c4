import datetime

import numpy as np
import pytest
import scipy.sparse
import torch
from PIL import Image

import torchferry as ferry

t = torch.ones(2)


def test_awkward_layouts():
    assert ferry.to_tensor(np.arange(3.0)[::-1]).tolist() == [2, 1, 0]
    assert ferry.to_tensor(np.array([1, 2], ">f4")).tolist() == [1, 2]
    assert ferry.to_tensor(np.ones((1, 2))[::-1]).tolist() == [[1, 1]]
    masked = ferry.to_tensor(np.ma.array([1, 2], mask=[0, 1]))
    np.testing.assert_array_equal(masked, [1, np.nan])


def test_memory_is_shared_only_where_safe(tmp_path):
    array = np.zeros(2)
    ferry.to_tensor(array, copy=True).add_(5)
    ferry.to_tensor(array).add_(1)
    array.flags.writeable = False
    ferry.to_tensor(array).add_(5)
    assert array.tolist() == [1, 1]
    np.save(tmp_path / "a.npy", array)
    assert ferry.to_tensor(np.load(tmp_path / "a.npy", mmap_mode="r")).add_(1).tolist() == [2, 2]


def test_lists_scalars_and_text():
    data = {"n": 3, "s": np.float32(2), "l": [[1, 2], [3, 4]], "t": ["a", "b"], "f": (0.1, 2)}
    result = ferry.to_tensor(data)
    assert (type(result["n"]), result["t"]) == (int, ["a", "b"])
    assert [result[key].dtype for key in "slf"] == [torch.float32, torch.int64, torch.float32]
    assert result["l"].tolist() == data["l"]
    assert ferry.to_tensor([0.1], dtype="float64").item() == 0.1
    assert ferry.to_tensor(3).shape == ()
    x, y = ferry.to_tensor(([[1, 2], [3, 4]], [0, 1]))
    assert (x.shape, y.shape) == ((2, 2), (2,))


@pytest.mark.parametrize(
    ("leaf", "error", "fix"),
    [
        ([[1], [2, 3]], ValueError, "Ragged"),
        ([2**70], ValueError, "64 bits"),
        (np.array([datetime.date.today()]), TypeError, "objects"),
        (np.array(["2020"], "datetime64[Y]"), TypeError, "datetime64"),
    ],
)
def test_what_no_tensor_can_hold(leaf, error, fix):
    with pytest.raises(error, match=rf"data\['x'\] .*{fix}"):
        ferry.to_tensor({"x": leaf})


@pytest.mark.parametrize(
    "kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, scipy.sparse.lil_array]
)
def test_sparse(kind):
    dense = np.array([[0, 1.5], [2, 0]])
    converted = ferry.to_tensor(kind(dense))
    assert converted.is_sparse
    np.testing.assert_array_equal(ferry.to_numpy(converted), dense)


@pytest.mark.parametrize("mode", ["RGB", "L", "1", "I;16", "F"])
def test_images(mode):
    image = Image.new(mode, (3, 2), 1)
    np.testing.assert_array_equal(ferry.to_tensor(image).float(), np.asarray(image).astype(float))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((3,), torch.tensor(3)),
        ((1, 2.5), torch.tensor([1, 2.5])),
        ((range(2),), torch.arange(2)),
        ((iter([1, 2]),), torch.tensor([1, 2])),
        ((np.ones(1, "u2"),), torch.tensor([1])),
        ((np.ones(1, "u1"),), torch.ones(1, dtype=torch.uint8)),
        (([True],), torch.tensor([True])),
        ((np.ones(2), t), torch.ones(2, 2)),
    ],
)
def test_tensor(values, expected):
    torch.testing.assert_close(ferry.tensor(*values), expected)


def test_tensor_refuses_what_is_not_one_tensor():
    for value in ("a", ["a"], {"x": 1}, None):
        with pytest.raises(TypeError, match="one tensor"):
            ferry.tensor(value)
    with pytest.raises(ValueError, match="beyond int64"):
        ferry.tensor(np.array([2**63], "u8"))
