import functools
import gc
import pickle
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from awkward import CONTAINERS, Frozen, Pair, nested, trees
from hypothesis import given
from hypothesis import strategies as st

from torchferry import tree


@pytest.mark.parametrize("name", CONTAINERS)
def test_each_container_comes_back_as_itself(name):
    make, read = CONTAINERS[name]
    box = make(1, 2)
    for mapped in (tree.map(lambda n: -n, box), tree.unflatten(tree.flatten(box)[1], [-1, -2])):
        assert type(mapped) is type(box)
        assert read(mapped) == (-1, -2)
        for attribute in ("tag", "maxlen", "default_factory"):
            assert getattr(mapped, attribute, None) == getattr(box, attribute, None)
    assert read(box) == (1, 2)


@given(trees(st.integers()))
def test_laws(case):
    data, leaves = case
    assert tree.leaves(data) == leaves
    flat, spec = tree.flatten(data)
    assert tree.flatten(tree.unflatten(spec, flat)) == (leaves, spec)
    assert tree.flatten(tree.map(str, data)) == ([str(leaf) for leaf in leaves], spec)
    assert tree.leaves(tree.map(lambda a, b: a - b, data, data)) == [0] * len(leaves)
    assert tree.leaves(tree.broadcast("x", data)) == ["x"] * len(leaves)


def test_post_init_does_not_run_again_and_cached_values_are_dropped():
    @dataclass
    class Doubles:
        x: int

        def __post_init__(self):
            self.x, self.note = self.x * 2, "kept"

        @functools.cached_property
        def square(self):
            return self.x**2

    record = Doubles(1)
    assert record.square == 4
    mapped = tree.map(lambda n: n + 1, record)
    assert (mapped.x, mapped.note, mapped.square) == (3, "kept", 9)


def test_named_tuples_of_torch_and_model_outputs():
    from transformers.modeling_outputs import SequenceClassifierOutput

    best = tree.map(torch.neg, torch.tensor([[1, 5]]).max(1))
    assert (best.values.item(), best.indices.item()) == (-5, -1)
    output = tree.map(torch.neg, SequenceClassifierOutput(logits=torch.ones(1)))
    assert output.logits is output["logits"] is output[0]
    assert (output.logits.item(), output.loss) == (-1, None)


def test_tensordict_follows_its_values():
    from tensordict import TensorDict

    table = TensorDict({"x": torch.ones(4, 2)}, batch_size=[4], device="cpu")
    mapped = tree.map(lambda leaf: leaf[:3].to("meta"), table)
    assert mapped.batch_size == (3,)
    assert mapped["x"].is_meta


def test_what_counts_as_a_leaf():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    items = ["ab", b"ab", range(2), torch.Size([1, 2]), packed, None, torch.nn.ModuleDict(), {1}]
    assert all(found is item for found, item in zip(tree.leaves(items), items, strict=True))
    assert tree.leaves([[1, 2], (3,)], is_leaf=lambda part: type(part) is tuple) == [1, 2, (3,)]


def test_paths_read_like_code():
    data = {"meta": Frozen(Pair(0, [0]), 0)}
    found = tree.leaves(tree.map_with_path(lambda path, leaf: str(path), data))
    assert found == ["['meta'].a.a", "['meta'].a.b[0]", "['meta'].b"]
    assert tree.map_with_path(lambda path, leaf: path == ("k", 0), {"k": [1]}) == {"k": [True]}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": [1]}, r"trees\[1\]\['x'\] has 1 but .* has 2 items"),
        ({"y": [1, 2]}, r"has \['y'\] but .* has keys \['x'\]"),
        ({"x": 1}, "is a int but .* is a list"),
        ({"x": [1, [2]]}, r"\['x'\]\[1\] is a list but .* is a leaf"),
        ({"x": {0: 1, 1: 2}}, "is a dict but .* is a list"),
    ],
)
def test_mismatched_trees(other, message):
    with pytest.raises(ValueError, match=message):
        tree.zip([{"x": [1, 2]}, other])


@pytest.mark.parametrize("walk", [tree.leaves, functools.partial(tree.map, str)])
def test_depth_and_cycles(walk):
    assert walk(nested(128, 1))
    with pytest.raises(ValueError, match="more than 128 levels"):
        walk(nested(129, 1))
    loop = {"x": []}
    loop["x"] += [loop, loop]
    with pytest.raises(ValueError, match=r"data\['x'\]\[0\] refers back"):
        walk(loop)


def test_user_errors_keep_their_type():
    with pytest.raises(ZeroDivisionError):
        tree.map(lambda n: 1 / n, {"x": [0]})


@pytest.mark.parametrize("name", sorted(CONTAINERS.keys() - {"ChainMap"}))
def test_a_spec_holds_no_leaf(name):
    leaf = np.ones(1)
    spec = tree.flatten(CONTAINERS[name][0](leaf, 2))[1]
    alive = weakref.ref(leaf)
    del leaf
    gc.collect(1)
    assert alive() is None
    assert spec.count == 2


def test_unflatten_counts_and_specs_pickle():
    _, spec = tree.flatten({"x": Pair(1, 2)})
    assert pickle.loads(pickle.dumps(spec)) == spec
    with pytest.raises(ValueError, match="2 leaves, but 3"):
        tree.unflatten(spec, [1, 2, 3])


def test_registration_reaches_a_class_that_was_seen_as_a_leaf():
    class Box:
        def __init__(self, item):
            self.item = item

    class Crate(Box):
        pass

    assert isinstance(tree.leaves([Box(1)])[0], Box)
    tree.register(Box, lambda box: ([box.item], None), lambda _, items: Box(*items))
    assert tree.map(str, [Box(1)])[0].item == "1"
    with pytest.raises(TypeError, match=r"data\[0\] is a Crate but was rebuilt as a Box"):
        tree.map(str, [Crate(1)])


def test_a_mapping_that_cannot_be_rebuilt_says_so(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones(1))
    with np.load(tmp_path / "a.npz") as archive, pytest.raises(TypeError, match=r"dict\(it\)"):
        tree.map(len, archive)
