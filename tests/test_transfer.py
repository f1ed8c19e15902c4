import datetime

import numpy as np
import pytest
import scipy.sparse
import torch
from awkward import CONTAINERS, arrays, nested, trees
from hypothesis import given
from PIL import Image
from torch.nn.utils.rnn import pack_sequence

import torchferry as ferry

t = torch.ones(2)


@pytest.mark.parametrize("name", CONTAINERS)
def test_tensors_move_and_the_original_stays(name):
    make, read = CONTAINERS[name]
    box = make(t, "id")
    moved = ferry.to_device(box, "meta")
    assert type(moved) is type(box)
    assert read(moved)[0].is_meta
    assert read(moved)[1] == "id"
    assert read(box)[0] is t


def test_other_leaves_pass_untouched():
    module, numbers = torch.nn.Linear(1, 1), [1, 2]
    moved = ferry.to_device(
        {"x": t, "id": "a", "n": 3, "m": None, "f": module, "l": numbers}, "meta"
    )
    assert moved.pop("x").is_meta
    assert moved == {"id": "a", "n": 3, "m": None, "f": module, "l": numbers}
    assert module.weight.is_cpu
    assert ferry.to_device(t, "cpu") is t
    assert ferry.to_device(t, None) is t


def test_detection_targets():
    targets = [{"boxes": torch.ones(n, 4)} for n in (1, 3)]
    assert all(target["boxes"].is_meta for target in ferry.to_device(targets, "meta"))


def test_batch_encoding_with_a_nested_dict():
    from transformers import BatchEncoding

    batch = BatchEncoding({"ids": t, "more": {"mask": t}}, n_sequences=1)
    moved = ferry.to_device(batch, "meta")
    assert type(moved) is BatchEncoding
    assert (moved.ids.is_meta, moved["more"]["mask"].is_meta, moved.n_sequences) == (True, True, 1)
    assert batch["more"]["mask"] is batch.ids is t


def test_packed_sequence():
    packed = pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    moved = ferry.to_device(packed, "meta", dtype="float16")
    assert (moved.data.is_meta, moved.data.dtype, moved.batch_sizes.is_cpu) == (
        True,
        torch.half,
        True,
    )
    assert (moved.sorted_indices.is_meta, moved.sorted_indices.dtype) == (True, torch.int64)


@pytest.mark.parametrize("returns", [True, False])
def test_an_object_moves_itself_on_a_copy(returns):
    class Graph:
        def __init__(self):
            self.x, self.store = t, {"y": t}

        def to(self, device):
            self.x, self.store["y"] = self.x.to(device), self.store["y"].to(device)
            return self if returns else None

    graph = Graph()
    (moved,) = ferry.to_device([graph], "meta")
    assert moved.x.is_meta and moved.store["y"].is_meta
    assert graph.x is graph.store["y"] is t


def test_strict():
    assert ferry.to_device(["a", b"b", ["c"]], "cpu", strict=True) == ["a", b"b", ["c"]]
    for leaf in (12345, None, np.ones(1), [1, 2]):
        with pytest.raises(TypeError, match=r"data\['x'\]\[1\] is a .* to_tensor"):
            ferry.to_device({"x": (t, leaf)}, "cpu", strict=True)


def test_depth_limit():
    assert ferry.first_leaf(ferry.to_device(nested(100, t), "meta")).is_meta
    loop = []
    loop += [loop, loop]
    for convert in (ferry.to_device, ferry.to_tensor, ferry.to_numpy, ferry.tensor):
        with pytest.raises(ValueError, match="cycle"):
            convert(loop)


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


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dtype": "flaot"}, TypeError),
        ({"dtype": "U3"}, TypeError),
        ({"device": "gpu"}, ValueError),
        ({"device": "cuda:99"}, ValueError),
        ({"device": 99}, ValueError),
        ({"device": -1}, ValueError),
        ({"device": True}, TypeError),
        ({"device": torch.float16}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        ferry.to_device(t, **options)


def test_default_device():
    ferry.set_default_device(None)
    before = ferry.default_device()
    try:
        ferry.set_default_device("meta")
        with pytest.raises(ValueError, match="absent"):
            ferry.set_default_device("cuda:99")
        assert ferry.to_device(t).is_meta
        assert torch.ones(1).is_cpu
    finally:
        ferry.set_default_device(None)
    assert ferry.default_device() == before


@given(trees(arrays()))
def test_round_trip(case):
    data, leaves = case
    back = ferry.to_numpy(ferry.to_tensor(data))
    assert ferry.tree.flatten(back)[1] == ferry.tree.flatten(data)[1]
    for found, leaf in zip(ferry.tree.leaves(back), leaves, strict=True):
        assert (found.dtype.name, found.shape) == (leaf.dtype.name, leaf.shape)
        np.testing.assert_array_equal(found, leaf)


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_to_numpy_widens(dtype):
    array = ferry.to_numpy(torch.ones(2, requires_grad=True).to(dtype))
    assert (array.dtype, array.tolist()) == (np.float32, [1, 1])


def test_to_numpy_resolves_views_and_refuses_meta():
    assert ferry.to_numpy(torch.tensor([1j]).conj()).tolist() == [-1j]
    with pytest.raises(ValueError, match=r"data\[0\] is on the meta"):
        ferry.to_numpy([t.to("meta")])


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


def test_tensor_refusals():
    for value in ("a", ["a"], {"x": 1}, None):
        with pytest.raises(TypeError, match="one tensor"):
            ferry.tensor(value)
    with pytest.raises(ValueError, match="beyond int64"):
        ferry.tensor(np.array([2**63], "u8"))


def test_casts_and_detach():
    x, ids = torch.ones(1, requires_grad=True), torch.arange(1)
    assert ferry.to_half(ids).dtype == ferry.to_float(ids).dtype == torch.int64
    assert ferry.to_float(ferry.to_half([x]))[0].dtype == torch.float32
    assert ferry.to_cpu([x])[0] is x
    assert not ferry.detach({"x": x * 2}, cpu=True)["x"].requires_grad
