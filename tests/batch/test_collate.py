import numpy as np
import pytest
import torch
from awkward import CONTAINERS, arrays
from hypothesis import given
from hypothesis import strategies as st

import torchferry as ferry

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
def test_batches_that_do_not_fit_are_refused(join, parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        join(parts)


def test_unbatch():
    assert len(ferry.unbatch(torch.ones(20))) == 20
    assert [type(sample) for sample in ferry.unbatch([t, t], limit=2)] == [list, list]
    images = [torch.ones(3, 4, 4), torch.ones(3, 5, 5)]
    assert ferry.unbatch((images, [{"n": 1}, {"n": 2}]))[1][1] == {"n": 2}
