import copy
import dataclasses
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry import typed
from torchferry.typed import (
    TensorBase,
    TensorCategory,
    TensorImage,
    TensorImageBase,
    TensorImageBW,
    TensorMask,
    TensorMultiCategory,
)


class Depth(TensorImageBW):
    """A user's class, with a constructor of its own."""

    def __new__(cls, data, /, *, unit):
        return super().__new__(cls, data, unit=unit)


CLASSES = [TensorBase, TensorCategory, TensorMultiCategory, TensorImageBase, TensorImage]
CLASSES += [TensorImageBW, TensorMask, Depth]

OPERATIONS = {
    "arithmetic": lambda x: 1 - x * x / 2,
    "plain on the left": lambda x: torch.ones(3) * x,
    "in place": lambda x: x.clone().mul_(2),
    "keyword": lambda x: torch.sin(input=x),
    "reduction": lambda x: x.sum(),
    "named result": lambda x: x.max(0).values,
    "index": lambda x: x[1, ::2],
    "boolean index": lambda x: x[x > 0],
    "tuple of indices": lambda x: x[torch.tensor([0]), torch.tensor([1])],
    "iteration": lambda x: next(iter(x)),
    "attribute": lambda x: x.T,
    "cast": lambda x: x.to(torch.float64),
    "join": lambda x: torch.cat([x, x]),
    "functional": lambda x: F.interpolate(x[None], scale_factor=2),
}


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


COPIES = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]


def assert_typed(value, cls, meta, expected=None):
    assert (type(value), getattr(value, "meta", None)) == (cls, meta)
    if expected is not None:
        torch.testing.assert_close(value.as_subclass(Tensor), torch.as_tensor(expected))


def test_the_hierarchy():
    assert {cls: cls.__base__ for cls in CLASSES[:-1]} == {
        TensorBase: Tensor,
        TensorCategory: TensorBase,
        TensorMultiCategory: TensorCategory,
        TensorImageBase: TensorBase,
        TensorImage: TensorImageBase,
        TensorImageBW: TensorImage,
        TensorMask: TensorImageBase,
    }


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (3, 3),
        ([0.5], [0.5]),
        (range(2), [0, 1]),
        (np.array([1, 2], ">i2")[::-1], torch.tensor([2, 1], dtype=torch.int16)),
        ([torch.ones(1), torch.zeros(1)], [[1.0], [0.0]]),
        (Image.new("L", (1, 1), 9), torch.tensor([[9]], dtype=torch.uint8)),
    ],
)
def test_construction(data, expected):
    assert_typed(TensorImage(data, data="x"), TensorImage, {"data": "x"}, expected)


def test_construction_shares_memory_and_leaves_its_input_as_it_was():
    source = torch.zeros(2)
    first = TensorImage(source, a=1, b=1)
    second = TensorMask(first, b=2).add_(1)
    assert_typed(source, Tensor, None, [1.0, 1.0])
    assert_typed(first, TensorImage, {"a": 1, "b": 1})
    assert_typed(second, TensorMask, {"a": 1, "b": 2})


def test_construction_refuses_text_and_tensor_options():
    with pytest.raises(TypeError, match="str"):
        TensorCategory("cat")
    with pytest.raises(TypeError, match="dtype= would not change the tensor"):
        TensorImage([1], dtype=torch.float32)


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_keep_class_metadata_values_and_gradients(name):
    source = torch.randn(2, 3, requires_grad=True)
    expected = OPERATIONS[name](source)
    (gradient,) = torch.autograd.grad(expected.sum(), source)
    for cls in CLASSES:
        source.grad = None
        result = OPERATIONS[name](cls(source, unit="m"))
        assert_typed(result, cls, {"unit": "m"}, expected)
        result.sum().backward()
        assert_typed(source.grad, Tensor, None, gradient)


def test_moves_keep_the_type():
    image = TensorImage([1.0], id=1)
    for moved in (image.to("meta"), ferry.to_device([image], "meta")[0]):
        assert_typed(moved, TensorImage, {"id": 1})
        assert moved.is_meta
    for result in (ferry.to_half(image), ferry.detach(image), ferry.to_tensor(image, copy=True)):
        assert_typed(result, TensorImage, {"id": 1})


def test_each_result_has_metadata_of_its_own():
    image = TensorImage([1, 2], id=1)
    first, second = image.unbind()
    first.meta["id"] = 2
    assert image.meta == second.meta == {"id": 1}
    assert (torch.ones(1).as_subclass(TensorImage) + 1).meta == {}


def test_a_typed_leaf_gets_its_gradient():
    image = TensorImage([1.0, 2.0]).detach().requires_grad_()
    noise = torch.zeros_like(image, requires_grad=True)
    loss = (image * image + noise).sum()
    assert_typed(torch.autograd.grad(loss, image, retain_graph=True)[0], Tensor, None, [2.0, 4.0])
    loss.backward()
    assert_typed(image.grad, Tensor, None, [2.0, 4.0])
    assert_typed(noise.grad, Tensor, None, [1.0, 1.0])


def test_the_callers_plain_tensors_never_become_typed():
    source = torch.zeros(2)
    image = TensorImage(source)
    assert source.add_(image) is source
    assert torch.add(image, 1, out=source) is source
    assert torch.broadcast_tensors(image, source)[1] is source
    assert torch.atleast_1d([image, source])[1] is source
    assert image._base is source
    assert type(source) is Tensor


@pytest.mark.parametrize(
    "layer",
    [nn.Linear(2, 2), nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.LazyLinear(1), nn.GRU(2, 2)],
)
def test_types_stop_at_the_first_layer(layer):
    source = torch.randn(3, 2, 2)
    outputs = ferry.tree.leaves(layer(TensorImage(source, id=1)))
    for output, expected in zip(outputs, ferry.tree.leaves(layer(source)), strict=True):
        assert_typed(output, Tensor, None, expected)


def test_a_parameter_anywhere_gives_a_plain_tensor():
    ids, table = TensorCategory([0]), nn.Parameter(torch.ones(1, 1))
    results = [F.embedding(ids, table), table[ids], torch.cat([ids, table[0] * ids]) * table]
    results += [torch.cat([ids[None], table]), torch.add(ids, other=table)]
    assert {type(result) for result in results} == {Tensor}


def test_unrelated_classes_give_a_plain_tensor():
    scores, labels = torch.randn(2, 3), torch.tensor([0, 2])
    loss = F.cross_entropy(TensorImage(scores), TensorCategory(labels))
    assert_typed(loss, Tensor, None, F.cross_entropy(scores, labels))
    assert_typed(TensorImage([2]) * TensorMask([3]), Tensor, None, [6])


def test_related_classes_give_the_more_specific():
    general, specific = TensorImage([1], a=1, b=1), TensorImageBW([1], a=1, b=2)
    for result in (general + specific, specific + general):
        assert_typed(result, TensorImageBW, {"a": 1}, [2])


def test_an_index_or_a_template_lends_no_type():
    images, labels = TensorImage([5.0, 6.0], id=1), TensorCategory([1, 0], id=2)
    for picked in (images[labels == 1], images.index_select(0, labels), images.type_as(labels)):
        assert_typed(picked, TensorImage, {"id": 1})
    assert type(torch.ones(2)[labels]) is type(torch.ones(2).to(labels)) is Tensor


def test_another_librarys_subclass_applies_its_own_rules():
    class Foreign(Tensor):
        pass

    foreign, image = torch.ones(1).as_subclass(Foreign), TensorImage([2.0])
    for result in (image + foreign, foreign + image, torch.cat([image, foreign]).sum(0, True)):
        assert_typed(result, Foreign, None, [3.0])


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(0, 1)), min_size=1))
def test_a_join_keeps_the_metadata_that_all_share(metas):
    shared = dict(set.intersection(*(set(meta.items()) for meta in metas)))
    assert torch.stack([TensorImage(0, **meta) for meta in metas]).meta == shared


def test_a_plain_sample_shares_no_metadata():
    assert_typed(torch.cat([TensorImage([1], id=1), torch.tensor([2])]), TensorImage, {}, [1, 2])


@pytest.mark.parametrize(
    "make", [np.ones, torch.ones, lambda n: {"size": [np.ones(n)]}, lambda n: np.int64(n), str]
)
def test_metadata_of_any_kind_is_compared_by_value(make):
    first, same, other = (TensorImage(0, value=make(n)) for n in (2, 2, 3))
    assert (list((first + same).meta), list((first + other).meta)) == (["value"], [])


def test_metadata_that_cannot_be_compared_is_dropped():
    box = dataclasses.make_dataclass("Box", ["corners"])
    pairs = [(box(np.ones(2)), box(np.ones(2))), (np.ones(2), 1.0), (torch.ones(1), 1.0)]
    for a, b in pairs:
        assert (TensorImage(0, value=a) + TensorImage(0, value=b)).meta == {}


@pytest.mark.parametrize("workers", [0, 1])
def test_collation_never_passes_off_a_samples_metadata(workers):
    samples = [
        (TensorImage([row], row=row, unit="m"), cls(row, row=row))
        for row, cls in enumerate([TensorCategory, TensorMask])
    ]
    ((images, mixed),) = DataLoader(samples, batch_size=2, num_workers=workers)
    assert_typed(images, TensorImage, {"unit": "m"}, [[0], [1]])
    assert_typed(mixed, Tensor, None, [0, 1])


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("cls", CLASSES)
def test_copies_keep_class_metadata_and_the_need_for_gradients(cls, duplicate):
    original = cls(torch.tensor([1.0, 2.0], requires_grad=True), unit="m")
    twin = duplicate(original)
    assert_typed(twin, cls, {"unit": "m"}, [1.0, 2.0])
    assert twin.meta is not original.meta
    (twin * twin).sum().backward()
    assert twin.grad.tolist() == [2, 4]
    assert_typed(duplicate(cls([], unit="m")), cls, {"unit": "m"}, [])


def test_a_deep_copy_shares_nothing_and_has_the_gradient():
    image = TensorImage([1.0], tags=["a"]).requires_grad_()
    (3 * image).backward()
    twin, again = copy.deepcopy([image, image])
    assert twin is again
    twin.detach().add_(1)
    twin.grad.add_(1)
    twin.meta["tags"].append("b")
    assert (image.item(), image.grad.item(), image.meta, twin.grad.item()) == (
        1,
        3,
        {"tags": ["a"]},
        4,
    )


@pytest.mark.slow
def test_a_new_process_loads_a_saved_file(tmp_path):
    torch.save({"mask": TensorMask([1], id=7)}, tmp_path / "mask.pt")
    code = "import torch, torchferry.typed; print(torch.load('mask.pt'))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.strip() == "{'mask': TensorMask([1], meta={'id': 7})}"


def test_a_damaged_file_cannot_rebuild_another_class():
    rebuild, (_, *arguments) = TensorImage([1]).__reduce_ex__(2)

    class Damaged:
        def __reduce__(self):
            return rebuild, (nn.Parameter, *arguments)

    with pytest.raises(TypeError, match="Cannot rebuild"):
        saved_and_loaded(Damaged())


def test_formatting():
    loss = TensorBase(torch.tensor(0.125, requires_grad=True))
    assert (f"{loss:.2f}", f"{loss}", f"{TensorCategory(3):03d}") == ("0.12", "0.125", "003")
    assert f"{TensorMask([1], id='a')}" == "TensorMask([1], meta={'id': 'a'})"
    assert repr(TensorMask([1])) == "TensorMask([1])"


def test_like_follows_the_structure():
    old = {"x": TensorImage([0], id=1), "y": TensorMask([0], id=2), "z": torch.zeros(1)}
    new = typed.like(
        {"x": [torch.ones(1), "name"], "y": TensorCategory(1), "z": torch.ones(1)}, old
    )
    assert_typed(new["x"][0], TensorImage, {"id": 1}, [1.0])
    assert (new["x"][1], type(new["y"]), type(new["z"])) == ("name", TensorCategory, Tensor)
    narrowed = typed.like(TensorImage([1], id=3), TensorImageBW([0], id=1, unit="m"))
    assert_typed(narrowed, TensorImageBW, {"id": 3, "unit": "m"})


def test_plain_shares_memory_and_autograd():
    image = TensorImage([1.0]).requires_grad_()
    stripped, name = typed.plain((image, "name"))
    assert (type(stripped), stripped.data_ptr(), name) == (Tensor, image.data_ptr(), "name")
    (2 * stripped).backward()
    assert image.grad.item() == 2


def test_a_compiled_model_takes_typed_tensors_in_one_graph():
    net, source = nn.Sequential(nn.Flatten(), nn.Linear(4, 2), nn.ReLU()), torch.randn(3, 2, 2)
    compiled = torch.compile(lambda x: net(x[:2] * x[1:] + 1), backend="eager", fullgraph=True)
    expected = net(source[:2] * source[1:] + 1)
    for number in range(2):
        assert_typed(compiled(TensorImage(source, id=number)), Tensor, None, expected)


def test_batch_functions_keep_types_shared_metadata_and_gradients():
    source = torch.arange(6.0).view(3, 2).requires_grad_()
    samples = [
        {"x": TensorImage(source[row], row=row, unit="m"), "y": TensorCategory(row)}
        for row in range(3)
    ]
    batch = ferry.stack(samples)
    assert_typed(batch["x"], TensorImage, {"unit": "m"}, source)
    assert_typed(batch["y"], TensorCategory, {}, [0, 1, 2])
    joined = ferry.concat([batch, batch])
    assert_typed(joined["x"], TensorImage, {"unit": "m"}, source.repeat(2, 1))
    sample = ferry.unbatch(joined)[4]
    assert_typed(sample["x"], TensorImage, {"unit": "m"}, [2.0, 3.0])
    sample["x"].sum().backward()
    assert source.grad.tolist() == [[0, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_keep_types(shuffle):
    images, labels = TensorImage(torch.randn(5, 2), unit="m"), TensorCategory(range(5))
    chunked = ferry.Chunks([labels[:2], labels[2:]])
    batches = list(ferry.Batches((images, chunked), 2, shuffle=shuffle))
    assert len(batches) == 3
    for x, y in batches:
        assert_typed(x, TensorImage, {"unit": "m"}, typed.plain(images)[y.tolist()])
        assert type(y) is TensorCategory


class PlainOnly(nn.Linear):
    def forward(self, x):
        assert type(x) is Tensor
        return super().forward(x)


@pytest.mark.parametrize("as_loader", [False, True])
def test_predict_and_fit_feed_a_compiled_model_plain_tensors(as_loader):
    x, y = torch.randn(6, 3), torch.randint(2, (6,))
    images, labels = TensorImage(x, unit="m"), TensorCategory(y)
    net = PlainOnly(3, 2)
    reference = copy.deepcopy(net)
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)

    data = DataLoader(list(zip(images, labels, strict=True)), 6) if as_loader else (images, labels)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    ferry.fit(compiled, data, loss=F.cross_entropy, optimizer=optimizer, epochs=2, device="cpu")
    by_hand = torch.optim.SGD(reference.parameters(), lr=0.1)
    for _ in range(2):
        by_hand.zero_grad()
        F.cross_entropy(reference(x), y).backward()
        by_hand.step()

    scores = ferry.predict(compiled, DataLoader(images, 6) if as_loader else images, tensors=True)
    assert_typed(scores, Tensor, None, reference(x))


METHODS = {
    "view": (-1,),
    "reshape": ((3, 2),),
    "flatten": (),
    "permute": (1, 0),
    "transpose": (0, 1),
    "squeeze": (),
    "unsqueeze": (0,),
    "sum": (1,),
    "mean": (),
    "argmax": (0,),
    "clone": (),
    "float": (),
    "long": (),
    "__getitem__": (0,),
    "__mul__": (2,),
}


@pytest.mark.parametrize("name", METHODS)
def test_quick_methods_agree_with_torchs_dispatch(name):
    image = TensorImage(torch.rand(2, 3, dtype=torch.float64, requires_grad=True), source="a")
    found = getattr(image, name)(*METHODS[name])
    wanted = getattr(torch.Tensor, name)(image, *METHODS[name])
    assert (type(found), found.meta) == (type(wanted), wanted.meta) == (TensorImage, image.meta)
    assert found.meta is not image.meta
    assert torch.equal(found, wanted) and found.requires_grad == wanted.requires_grad


def test_a_subclass_with_its_own_rule_sees_quick_methods_too():
    seen = []

    class Watching:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    class Watched(Watching, TensorImage):
        def sum(self, dim):
            return super().sum(dim)

    assert pickle.loads(pickle.dumps(TensorImage.float)) is TensorImage.float
    assert type(Watched(torch.ones(2, 2)).view(-1)[:2].sum(dim=0)) is Watched
    assert seen == ["view", "__getitem__", "sum"]


def test_a_stored_typed_tensor_opens():
    image = torch.load(Path(__file__).parents[1] / "samples/typed-v1.pt")
    assert (type(image), image.meta, image.tolist()) == (TensorImage, {"patient": 17}, [[1, 2]])
