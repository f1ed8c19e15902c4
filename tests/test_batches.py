import pickle
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from awkward import CONTAINERS, Frozen, Pair, arrays
from hypothesis import given
from hypothesis import strategies as st

import torchferry as ferry
from torchferry import Field, Ragged, prepare_batch

t = torch.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize("name", CONTAINERS)
def test_join_and_split_keep_the_container(name):
    make, read = CONTAINERS[name]
    batch = make(t, ["a", "b", "c"])
    joined = ferry.concat([batch, batch])
    assert type(joined) is type(batch)
    assert torch.equal(read(joined)[0], torch.cat([t, t]))
    assert read(joined)[1] == list("abcabc")
    samples = ferry.unbatch(batch)
    assert [read(sample)[1] for sample in samples] == list("abc")
    assert torch.equal(read(ferry.stack(samples))[0], t)
    assert ferry.find_batch_size(batch) == 3


@given(arrays(rows=5), st.integers(0, 5))
def test_concat_undoes_a_cut(array, cut):
    np.testing.assert_array_equal(ferry.concat([(array[:cut],), (array[cut:],)])[0], array)
    np.testing.assert_array_equal(ferry.stack(ferry.unbatch({"x": array}))["x"], array)


def test_concat():
    assert ferry.concat([(1, 2), (), (3,)]) == (1, 2, 3)
    assert ferry.concat([[{"a": 1}], [{"a": 2}, {"a": 3}]]) == [{"a": 1}, {"a": 2}, {"a": 3}]
    assert ferry.concat([t, t], dim=-1).shape == (3, 4)
    assert ferry.concat([(t, None, "x"), (t.numpy(), None, "x")])[1:] == (None, "x")
    rows = ferry.concat([torch.ones(1, 2), torch.zeros(2, 1)], ragged=True)
    assert rows.tolist() == [[1, 1], [0], [0]]


@pytest.mark.parametrize(
    ("join", "parts", "message"),
    [
        (ferry.concat, [{"x": t}, {"x": t.T}], r"\['x'\] has shapes.*ragged=True"),
        (ferry.concat, [{"x": t[0, 0]}] * 2, r"\['x'\] has no axis 0.*stack"),
        (ferry.concat, [{"x": 1}, {"x": 2}], "differs between batches"),
        (ferry.concat, [{"x": t}, {"y": t}], r"batches\[1\] has \['y'\]"),
        (ferry.concat, [t, t.to("meta")], "cpu and meta"),
        (ferry.concat, [np.ones(1), np.array(["a"])], "mixes numbers"),
        (ferry.concat, [], "no batches"),
        (ferry.stack, [t, t.T], "Ragged"),
        (ferry.stack, [(t,), (None,)], "cannot be joined"),
        (ferry.unbatch, (t, t.T), r"batch\[1\] has 2 rows but batch\[0\] has 3"),
    ],
)
def test_misfits(join, parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        join(parts)


def test_unbatch_and_finders():
    assert len(ferry.unbatch(torch.ones(20))) == 20
    assert [type(sample) for sample in ferry.unbatch([t, t], limit=2)] == [list, list]
    images = [torch.ones(3, 4, 4), torch.ones(3, 5, 5)]
    assert ferry.find_batch_size(images) == ferry.find_batch_size({"x": images}) == 2
    assert ferry.find_batch_size([[t, t], t[:, 0]]) == 3
    assert ferry.unbatch((images, [{"n": 1}, {"n": 2}]))[1][1] == {"n": 2}
    assert ferry.find_device(("a", torch.nn.Linear(1, 1, device="meta"))).type == "meta"
    for find in (ferry.find_batch_size, ferry.find_device, ferry.first_leaf):
        with pytest.raises(ValueError, match="no "):
            find({"x": ()})


ROWS = st.lists(st.lists(st.integers(-9, 9), max_size=4), max_size=6)


@given(ROWS, st.data())
def test_ragged_acts_like_a_list(rows, data):
    ragged = Ragged(rows, pad=-99)
    assert ragged.tolist() == rows
    assert ragged.lengths.tolist() == [len(row) for row in rows]
    cut = data.draw(st.slices(len(rows)))
    assert ragged[cut].tolist() == rows[cut]
    picks = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1))) if rows else []
    assert ragged[picks].tolist() == [rows[pick] for pick in picks]
    width = max(map(len, rows), default=0)
    assert ragged.padded().tolist() == [row + [-99] * (width - len(row)) for row in rows]
    for kept in (ragged.lengths, ragged.mask().padded()):
        assert Ragged.from_padded(ragged.padded(), kept).tolist() == rows
    assert ferry.concat([ragged, ragged]).tolist() == rows + rows
    assert pickle.loads(pickle.dumps(ragged)).tolist() == rows


def test_ragged_in_several_axes_and_on_devices():
    images = Ragged([torch.ones(1, 1, 2), torch.full((1, 2, 1), 2.0)])
    assert images.padded().tolist() == [[[[1, 1], [0, 0]]], [[[2, 0], [2, 0]]]]
    assert images[[1]][0].shape == (1, 2, 1)
    assert ferry.to_device(images, "meta")[0].is_meta
    assert isinstance(ferry.to_numpy(images)[0], np.ndarray)
    assert Ragged.from_padded(t, torch.tensor([[0, 1], [1, 1], [0, 0]])).tolist() == [
        [1],
        [2, 3],
        [],
    ]


@pytest.mark.parametrize(
    "build",
    [
        lambda: Ragged(["ab", "c"]),
        lambda: Ragged([1, 2]),
        lambda: Ragged([[1], [[2]]]),
        lambda: Ragged([[1], [1, 2]], pad=0.5).padded(),
        lambda: Ragged([np.ones(1, "u1")], pad=-100).padded(),
        lambda: Ragged.from_padded(t, [1, 2, 3]),
        lambda: Ragged.from_padded(t, t),
        lambda: Ragged.from_offsets([1, 2], [0, 1]),
    ],
)
def test_bad_ragged(build):
    with pytest.raises((TypeError, ValueError)):
        build()


@pytest.mark.parametrize(
    ("prepare", "batch", "expected"),
    [
        (prepare_batch("b", "a"), {"a": "A", "b": "B"}, ("B", "A")),
        (prepare_batch("b"), Frozen("A", "B"), "B"),
        (prepare_batch("b", 0), Pair("A", "B"), ("B", "A")),
        (prepare_batch(-1), "AB", "B"),
        (prepare_batch(Field()), {"a": "A"}, {"a": "A"}),
        (prepare_batch(1, Field(slice(2, None))), ["A", "B", "C", "D"], ("B", "C", "D")),
        (prepare_batch(0, Field(slice(1, None))), ["A"], ("A",)),
        (prepare_batch(("a", "b"), "a"), SimpleNamespace(a="A", b="B"), (("A", "B"), "A")),
        (prepare_batch(x=0, y={"z": 1}), ["A", "B"], {"x": "A", "y": {"z": "B"}}),
        (prepare_batch(Field(0, "data", then=str.lower)), [{"data": "A"}], "a"),
        (prepare_batch(Field("a", dtype="int64", default=None)), defaultdict(list), None),
    ],
)
def test_prepare_batch_layouts(prepare, batch, expected):
    assert pickle.loads(pickle.dumps(prepare))(batch) == expected


def test_prepare_batch_casts_and_moves():
    prepare = prepare_batch(
        0, Field(1, then=torch.flatten, dtype="int64"), Field(slice(2, None), move=False)
    )
    x, y, rest = prepare([t.numpy(), t, t], device="meta", non_blocking=True)
    assert (x.is_meta, y.is_meta, y.dtype, y.shape) == (True, True, torch.int64, (6,))
    assert rest is t


def test_missing_fields():
    with pytest.raises(KeyError, match=r"batch\[0\] is a dict with keys \['a'\], which has no 'b'"):
        prepare_batch(Field(0, "b"))([{"a": 1}])
    with pytest.raises(IndexError, match="tuple of 1 items"):
        prepare_batch(0, 1)((t,))
    with pytest.raises(TypeError, match="by position or by name"):
        prepare_batch(0, y=1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")  # ignite uses it on import.
def test_prepare_batch_in_an_ignite_trainer():
    from ignite.engine import create_supervised_trainer

    model = torch.nn.Linear(2, 1)
    batches = [{"x": t / 5, "y": t[:, :1].double() / 5}] * 100
    prepare = prepare_batch("x", Field("y", dtype="float32"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    trainer = create_supervised_trainer(
        model, optimizer, torch.nn.MSELoss(), "cpu", prepare_batch=prepare
    )
    assert trainer.run(batches, max_epochs=3).output < 1e-2
