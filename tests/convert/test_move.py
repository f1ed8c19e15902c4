import numpy as np
import pytest
import torch
from awkward import CONTAINERS, nested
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


def test_casts_spare_integers():
    x, ids = torch.ones(1, requires_grad=True), torch.arange(1)
    assert ferry.to_half(ids).dtype == ferry.to_float(ids).dtype == torch.int64
    assert ferry.to_float(ferry.to_half([x]))[0].dtype == torch.float32


def test_to_cpu_keeps_the_graph_and_detach_drops_it():
    x = torch.ones(1, requires_grad=True)
    assert ferry.to_cpu([x])[0] is x
    assert not ferry.detach({"x": x * 2}, cpu=True)["x"].requires_grad
