import itertools
import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from torchferry import Batches, Chunks, predict

SIZES = st.lists(st.integers(0, 4), min_size=1, max_size=6)
BOUND = st.none() | st.integers(-30, 30)
SLICES = st.builds(slice, BOUND, BOUND, st.sampled_from([None, 1, 2, 3, -1, -2]))
KINDS = pytest.mark.parametrize("kind", [np.ndarray.tolist, np.asarray, torch.from_numpy])


def cut(sizes, kind):
    """The same rows as chunks, and as one array."""
    whole = np.arange(2 * sum(sizes), dtype="int16").reshape(-1, 2)
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return Chunks(kind(whole[start:stop]) for start, stop in bounds), whole


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, list):
        assert actual == expected
    else:
        np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


@KINDS
@given(sizes=SIZES, index=SLICES)
def test_slices_equal_those_of_the_joined_sequence(kind, sizes, index):
    chunks, whole = cut(sizes, kind)
    assert len(chunks) == len(whole)
    assert_same(chunks[index], kind(whole[index].copy()))


@KINDS
@given(sizes=SIZES.filter(sum), data=st.data())
def test_indices_equal_those_of_the_joined_sequence(kind, sizes, data):
    chunks, whole = cut(sizes, kind)
    picks = data.draw(st.lists(st.integers(-len(whole), len(whole) - 1)))
    index = np.array(picks, dtype="int64")
    for spelling in (index, picks, torch.from_numpy(index), index.astype("int8")):
        assert_same(chunks[spelling], kind(whole[index]))
    for pick in picks:
        assert_same(chunks[pick], kind(whole[pick]))


@given(sizes=SIZES)
def test_locate_and_iteration_walk_every_row(sizes):
    chunks, whole = cut(sizes, np.ndarray.tolist)
    places = [(number, offset) for number, size in enumerate(sizes) for offset in range(size)]
    assert [chunks.locate(row) for row in range(len(chunks))] == places
    assert [chunks.locate(row) for row in range(-len(chunks), 0)] == places
    assert list(chunks) == whole.tolist()


@pytest.mark.parametrize("index", [slice(4, 1), slice(-100, None), slice(None, None, 2)])
def test_awkward_slices(index):
    assert Chunks([("a", "b"), [], range(3), ["f"]])[index] == ["a", "b", 0, 1, 2, "f"][index]


def test_no_chunks_are_an_empty_list():
    chunks = Chunks([])
    assert (len(chunks), chunks[:], chunks[[]], list(chunks)) == (0, [], [], [])
    with pytest.raises(IndexError):
        chunks[0]


def test_arrays_on_disk(tmp_path):
    whole = np.arange(36, dtype="float32").reshape(12, 3)
    np.save(tmp_path / "first.npy", whole[:4])
    with h5py.File(tmp_path / "second.h5", "w") as file:
        file["data"] = whole[4:9]
        chunks = Chunks([np.load(tmp_path / "first.npy", mmap_mode="r"), file["data"], whole[9:]])
        for index in ([8, 0, 8, 11, 5, 4], [7, 5, 5], slice(2, 10), slice(5, 5), slice(9, 0, -2)):
            np.testing.assert_array_equal(chunks[index], whole[index], strict=True)
        np.testing.assert_array_equal(chunks[6], whole[6])


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_chunks_are_shared_but_the_rows_read_are_not(kind):
    first = np.zeros(3)
    chunks = Chunks([kind(first), kind(np.ones(3))])
    first[0] = 7
    for index in (slice(0, 2), slice(0, 5), [0, 1], [4, 0]):
        chunks[index][...] = -1
    assert chunks[:].tolist() == [7, 0, 0, 1, 1, 1]


def test_every_batch_has_the_joined_dtype():
    chunks = Chunks([np.array([1, 2], "int8"), np.array([]), np.array([0.5], "float32")])
    assert {chunks[index].dtype.name for index in (slice(0, 1), [0], slice(0, 0))} == {"float32"}
    assert Chunks([np.array(["a"]), np.array(["long"])])[::-1].tolist() == ["long", "a"]


def test_masks_survive():
    chunks = Chunks([np.array([1.0]), np.ma.array([2.0, 3.0], mask=[True, False])])
    assert chunks[:].tolist() == [1.0, None, 3.0]
    assert chunks[[2, 1, 0]].tolist() == [3.0, None, 1.0]


def test_gradients_reach_the_chunks():
    first, second = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    Chunks([first, second])[[3, 0, 3]].sum().backward()
    assert (first.grad.tolist(), second.grad.tolist()) == ([1, 0], [0, 2])


def test_chunks_nest_and_pickle():
    chunks = Chunks([Chunks([np.arange(2), np.arange(2, 3)]), np.arange(3, 5)])
    assert pickle.loads(pickle.dumps(chunks))[[4, 2, 0]].tolist() == [4, 2, 0]


def test_given_lengths_leave_other_chunks_unopened():
    opened = []

    class Shard:
        def __init__(self, number):
            self.number = number

        def __getitem__(self, index):
            opened.append(self.number)
            return np.arange(10 * self.number, 10 * self.number + 10)[index]

    chunks = Chunks(map(Shard, range(1000)), lengths=[10] * 1000)
    assert (len(chunks), chunks[7654], opened) == (10_000, 7654, [765])
    assert chunks[8:12].tolist() == [8, 9, 10, 11]
    opened.clear()
    assert (chunks[[31, 5, 30]].tolist(), opened) == ([31, 5, 30], [0, 3])


@pytest.mark.parametrize("index", [3, -4, [0, 3], np.array([-4]), np.array([2**64 - 1], "uint64")])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError, match="3 rows"):
        Chunks([[1], [2, 3]])[index]


@pytest.mark.parametrize("index", [1.0, (0, 1), [True, False, True], [0.0], np.zeros((1, 1), int)])
def test_other_indices_raise(index):
    with pytest.raises(TypeError, match="integer"):
        Chunks([[1], [2, 3]])[index]


@pytest.mark.parametrize(
    "chunk", [pd.Series([1, 2], index=[1, 0]), {0: 1}, "a.npy", 3, TensorDataset(torch.ones(2))]
)
def test_a_chunk_that_is_not_rows_raises(chunk):
    with pytest.raises(TypeError, match=r"chunks\[1\] is a"):
        Chunks([[1], chunk])


@pytest.mark.parametrize("other", [np.ones((1, 2)), torch.ones(1), [1.0], np.array(["a"])])
def test_chunks_that_do_not_join_raise(other):
    with pytest.raises(ValueError, match=r"chunks\[1\] is .* but chunks\[0\] is"):
        Chunks([np.ones(1), other])


def test_wrong_lengths_raise():
    with pytest.raises(ValueError, match="2 chunks but 1 lengths"):
        Chunks([[1], [2]], lengths=[1])
    with pytest.raises(ValueError, match="at least 0"):
        Chunks([[1]], lengths=[-1])
    with pytest.raises(ValueError, match=r"chunks\[0\] has fewer rows"):
        Chunks([[1], [2]], lengths=[2, 1])[:]


def test_chunks_are_a_column(tmp_path):
    whole, net = np.random.default_rng(0).random((7, 2), "float32"), torch.nn.Linear(2, 1)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["data"] = whole[3:]
        rows, names = Chunks([whole[:3], file["data"]]), Chunks([list("abcde"), list("fg")])
        expected = net(torch.from_numpy(whole)).detach()
        np.testing.assert_allclose(predict(net, rows, batch_size=2), expected, atol=1e-6)
        batches = list(Batches((rows, names), 3, shuffle=True))
    found = {
        name: row for x, labels in batches for row, name in zip(x.tolist(), labels, strict=True)
    }
    assert found == dict(zip("abcdefg", whole.tolist(), strict=True))
