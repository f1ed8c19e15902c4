import numpy as np
import pytest
import torch
from awkward import Frozen, Spy, arrays
from hypothesis import given
from hypothesis import strategies as st
from predicting import close, expected, t, x
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import torchferry as ferry
from torchferry import Ragged, predict


@given(arrays(rows=7), st.sampled_from([None, 1, 2, 3, 7, 100]), st.sampled_from([1, 2]))
def test_batch_size_never_changes_the_result(array, size, threads):
    result = predict(lambda rows: rows, array, batch_size=size, threads=threads)
    assert (result.dtype.name, result.shape) == (array.dtype.name, array.shape)
    np.testing.assert_array_equal(result, array)


@pytest.mark.parametrize(
    "make",
    [
        lambda: x,
        lambda: t.clone().requires_grad_(),
        lambda: x.tolist(),
        lambda: {"input": x},
        lambda: TensorDataset(t),
        lambda: Subset(TensorDataset(t.flip(0)), [4, 3, 2, 1, -5]),
        lambda: Subset(x, range(5)),
        lambda: DataLoader(TensorDataset(t), 2),
        lambda: DataLoader(TensorDataset(t), batch_sampler=[[0, 1], [2, 3, 4]]),
        lambda: DataLoader(list(x), 2, num_workers=1),
        lambda: DataLoader([x[:3], x[3:]], batch_size=None),
        lambda: ferry.Batches(x, 2),
        lambda: iter([x[:1], x[1:1], [t[1:]]]),
    ],
)
def test_every_kind_of_data(net, make, size):
    result = predict(net, make(), batch_size=size)
    close(result, expected(net))
    assert result.dtype == np.float32


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ((x[:2], x), {}, ValueError, r"data\[1\] has 5 rows but data\[0\] has 2"),
        (Frozen(x, x[:2]), {}, ValueError, r"data\.b has 2 rows"),
        ([x, x], {}, TypeError, r"tuple\(data\).*stack.*DataLoader"),
        ([{"x": 1}], {}, TypeError, "three things"),
        ("text", {}, TypeError, "list of strings"),
        (None, {}, TypeError, "no rows"),
        (["a", None], {}, ValueError, "missing"),
        (iter([]), {}, ValueError, "spent"),
        (x, {"has_label": True}, TypeError, "prepare_batch"),
        (x, {"batch_size": 0}, ValueError, "batch_size"),
        (x, {"batch_size": 2.0}, TypeError, "batch_size"),
        (x, {"threads": 0}, ValueError, "threads"),
        (x, {"autocast": "float32"}, ValueError, "autocast"),
        (x, {"resume": True}, ValueError, "out="),
    ],
)
def test_bad_input_fails_before_any_work(data, options, error, message):
    spy = Spy(nn.Identity())
    with pytest.raises(error, match=message):
        predict(spy, data, **options)
    assert spy.sizes == []


def test_zero_rows(net):
    assert predict(net, x[:0]).shape == (0, 4)
    assert predict(net, TensorDataset(t[:0])).shape == (0, 4)
    result, labels = predict(net, (x[:0], np.zeros(0, "i2")), has_label=True, tensors=True)
    assert (result.shape, labels.dtype) == ((0, 4), torch.int16)
    assert predict(net, [], prepare=lambda texts: torch.ones(len(texts), 3)).shape == (0, 4)
    assert len(predict(lambda v: Ragged(v), Ragged([]))) == 0


def test_dtype_casts_the_input():
    assert predict(lambda v: v, np.ones(3, "u1"), dtype="float16").dtype == np.float16


def test_autocast_sets_the_dtype_of_the_output(net):
    half = predict(net, x, autocast="bfloat16", tensors=True, batch_size=2)
    assert half.dtype == torch.bfloat16
    np.testing.assert_allclose(half.float(), expected(net), atol=0.05)


def test_predict_iter_is_lazy_and_leaks_no_mode(net):
    def endless():
        while True:
            yield x

    results = ferry.predict_iter(net, endless(), autocast=True)
    assert next(results).shape == (5, 4)
    assert net.training and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
