import math
from decimal import Decimal

import numpy as np
import pytest
import scipy.interpolate
import scipy.special
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchferry import ops

# Quarters are exact in binary and collide often, so points fall on knots and knots repeat.
QUARTERS = st.integers(-12, 12).map(lambda count: count / 4)
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2]


@given(size=st.integers(0, 8), data=st.data())
def test_split_at_equals_numpy(size, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, size))))
    expected = [piece.tolist() for piece in np.split(np.arange(size), cuts)]
    assert ops.split_at(list(range(size)), iter(cuts)) == expected
    assert [p.tolist() for p in ops.split_at(torch.arange(size), torch.tensor(cuts))] == expected


def test_split_at_counts_from_the_end_and_refuses_bad_cuts():
    assert ops.split_at("ferry", [1, -1]) == ["f", "err", "y"]
    with pytest.raises(ValueError, match="Sort the cuts"):
        ops.split_at("ferry", [-1, 1])
    with pytest.raises(IndexError, match="5 items"):
        ops.split_at("ferry", [6])


@given(indices=st.lists(st.integers(0, 4)), dtype=st.sampled_from(["uint8", "uint16", ">i4"]))
def test_one_hot_picks_rows_of_the_identity(indices, dtype):
    expected = np.eye(5, dtype="float32")[indices]
    from_array = ops.one_hot(np.array(indices, dtype)[::-1], 5)
    assert type(from_array) is np.ndarray
    np.testing.assert_array_equal(from_array, expected[::-1], strict=True)
    torch.testing.assert_close(ops.one_hot(indices, 5), torch.from_numpy(expected))


@pytest.mark.parametrize("shape", [(), (2, 3), (0, 2)])
def test_one_hot_adds_a_last_axis(shape):
    indices = torch.randint(4, shape)
    torch.testing.assert_close(ops.one_hot(indices, 4), torch.eye(4)[indices])


@pytest.mark.parametrize("encode", [ops.one_hot, ops.multi_hot])
def test_encoders_refuse_what_is_not_a_class(encode):
    for indices in ([0, 3], [-1], np.array([2**64 - 1], "uint64")):
        with pytest.raises(IndexError, match="from 0 to 2"):
            encode(indices, 3)
    for indices in ([0.5], [True], ["cat"], np.ma.array([1], mask=[True])):
        with pytest.raises(TypeError, match=r"integers|real numbers"):
            encode(indices, 3)


@given(indices=st.lists(st.integers(0, 4)))
def test_multi_hot_round_trips(indices):
    expected = [int(index in indices) for index in range(5)]
    for spelling in (indices, set(indices), np.array(indices), torch.tensor(indices).byte()):
        vector = ops.multi_hot(spelling, 5)
        assert vector.dtype == (np.uint8 if isinstance(spelling, np.ndarray) else torch.uint8)
        assert vector.tolist() == expected
        assert ops.multi_hot_decode(vector) == sorted(set(indices))
    assert ops.multi_hot_decode(expected, "abcde") == sorted({"abcde"[i] for i in indices})


def test_multi_hot_refuses_batches_scores_and_the_wrong_vocabulary():
    with pytest.raises(ValueError, match="one sample"):
        ops.multi_hot([[0], [1]], 2)
    with pytest.raises(ValueError, match="one axis"):
        ops.multi_hot_decode(torch.eye(2))
    with pytest.raises(ValueError, match="Threshold"):
        ops.multi_hot_decode(torch.tensor([0.1, 0.9], requires_grad=True))
    with pytest.raises(ValueError, match="vocab has 3"):
        ops.multi_hot_decode([0, 1], "abc")


@pytest.mark.parametrize(
    ("dim", "n", "shape"),
    [(-1, 2, (2, 3, 1, 1)), (0, 2, (1, 1, 2, 3)), (-2, 2, (2, 1, 1, 3)), (1, 0, (2, 3))],
)
def test_unsqueeze(dim, n, shape):
    x = torch.zeros(2, 3)
    assert (ops.unsqueeze(x, dim, n).shape, x.shape) == (shape, (2, 3))
    assert ops.unsqueeze_(x, dim, n) is x
    assert x.shape == shape


@given(
    x=st.lists(QUARTERS | st.sampled_from([math.inf, -math.inf])),
    knots=st.lists(
        st.tuples(QUARTERS, QUARTERS | st.sampled_from([math.inf, -math.inf, math.nan])), min_size=1
    ),
)
def test_interp_equals_numpy(x, knots):
    xp, fp = np.array(sorted(knots, key=lambda knot: knot[0])).T
    actual = ops.interp(np.array(x), xp, fp)
    assert type(actual) is np.ndarray
    np.testing.assert_allclose(actual, np.interp(x, xp, fp), atol=1e-12)


@given(x=st.lists(QUARTERS), knots=st.dictionaries(QUARTERS, QUARTERS, min_size=2))
def test_extrapolation_equals_scipy(x, knots):
    xp, fp = np.array(sorted(knots.items())).T
    expected = scipy.interpolate.make_interp_spline(xp, fp, k=1)(x)
    np.testing.assert_allclose(ops.interp(x, xp, fp, extrapolate=True), expected, atol=1e-12)


@pytest.mark.parametrize("extrapolate", [False, True])
def test_interp_is_differentiable_in_everything(extrapolate):
    values = ([[-1, 0.3], [1.7, 9]], [0, 1, 2.5], [3, -1, 4])
    inputs = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in values]
    assert torch.autograd.gradcheck(lambda *a: ops.interp(*a, extrapolate=extrapolate), inputs)


def test_interp_has_finite_gradients_at_repeated_knots_and_infinity():
    values = ([0, 1, math.inf], [0, 1, 1], [0, 2.0, 5])
    x, xp, fp = (torch.tensor(each, dtype=torch.float32, requires_grad=True) for each in values)
    ops.interp(x, xp, fp).sum().backward()
    assert [each.grad.tolist() for each in (x, xp, fp)] == [[2, 0, 0], [-2, 0, 0], [1, 0, 2]]


def test_interp_keeps_shape_dtype_nan_and_large_positions():
    x = torch.tensor([[0.5, math.nan]], dtype=torch.bfloat16).T
    torch.testing.assert_close(ops.interp(x, np.array([0.0, 1]), [0, 4]), 4 * x, equal_nan=True)
    start = 1_700_000_000
    assert ops.interp(torch.tensor(start + 1), [start, start + 4], [0, 1]).item() == 0.25


def test_interp_takes_a_million_points_and_knots():
    knots = torch.arange(1e6, dtype=torch.float64)
    torch.testing.assert_close(ops.interp(knots / 2, knots, 2 * knots), knots)


@pytest.mark.parametrize(
    ("xp", "fp", "message"),
    [
        ([1, 0], [0, 1], "never decrease"),
        ([0, math.nan], [0, 1], "finite"),
        ([0, 1], [0], "one length"),
        ([], [], "at least one knot"),
        ([0, 1, 1], [0, 1, 2], "must differ"),
        ([0], [0], "must differ"),
    ],
)
def test_interp_refuses_bad_knots(xp, fp, message):
    with pytest.raises(ValueError, match=message):
        ops.interp(0.5, xp, fp, extrapolate=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_logit_is_finite_at_the_ends(dtype):
    x = torch.tensor([0, 0.5, 1]).to(dtype).requires_grad_()
    y = ops.logit(x)
    y.backward(torch.ones_like(y))
    low, middle, high = y.tolist()
    assert y.dtype == dtype
    assert -math.inf < low < middle == 0 < high < math.inf
    assert x.grad.tolist() == [0, 4, 0]


def test_logit_does_not_distort_small_probabilities():
    x = torch.tensor([1e-30, 1e-9, 0.2, 1 - 2**-24, math.nan])
    np.testing.assert_allclose(ops.logit(x), scipy.special.logit(x.double().numpy()), rtol=1e-6)
    torch.testing.assert_close(ops.logit(torch.tensor([0, 1])), ops.logit(torch.tensor([0.0, 1])))


def test_flatten_pair():
    a, b = ops.flatten_pair(torch.arange(4).view(2, 2).T, torch.arange(4).view(4, 1))
    assert (a.tolist(), b.tolist()) == ([0, 2, 1, 3], [0, 1, 2, 3])
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2,\)"):
        ops.flatten_pair(torch.zeros(2, 3), torch.zeros(2))


@given(first=st.integers(0, 100), tenths=st.integers(0, 30), n=st.integers(0, 8))
def test_geometric_sum_equals_the_terms_added_up(first, tenths, n):
    ratio = Decimal(tenths) / 10
    terms = [first * math.prod([ratio] * power) for power in range(n)]
    assert ops.geometric_sum(first, tenths / 10, n) == math.ceil(sum(terms))


def test_geometric_sum_is_not_rounded_up_by_float_error():
    assert ops.geometric_sum(10, 1.1, 2) == 21


def test_noop():
    assert ops.noop(1, key=2) is None
