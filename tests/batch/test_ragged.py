import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchferry as ferry
from torchferry import Ragged

t = torch.arange(6.0).reshape(3, 2)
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


def test_ragged_in_several_axes():
    images = Ragged([torch.ones(1, 1, 2), torch.full((1, 2, 1), 2.0)])
    assert images.padded().tolist() == [[[[1, 1], [0, 0]]], [[[2, 0], [2, 0]]]]
    assert images[[1]][0].shape == (1, 2, 1)


def test_ragged_moves_and_converts():
    images = Ragged([torch.ones(1, 1, 2), torch.full((1, 2, 1), 2.0)])
    assert ferry.to_device(images, "meta")[0].is_meta
    assert isinstance(ferry.to_numpy(images)[0], np.ndarray)


def test_from_padded_takes_a_mask_with_holes():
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
