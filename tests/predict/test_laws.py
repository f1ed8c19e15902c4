"""`predict` gives the same result, or the same refusal, however the work is cut and stored."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from outputs import models, outcome, plain
from torch.utils.data import DataLoader

import torchferry as ferry

small = st.integers(1, 5)


@pytest.mark.parametrize("name", models(1))
@settings(max_examples=40)
@given(
    k=small,
    size=st.none() | small,
    rows=st.integers(2, 9),
    threads=st.integers(1, 2),
    way=st.sampled_from(["memory", "disk", "loader", "predictor"]),
)
def test_a_size_that_equals_the_batch_size_changes_nothing(name, k, size, rows, threads, way):
    x = torch.arange(float(rows * k)).reshape(rows, k)
    model, reference = models(k)[name]
    if reference is None and size == 1 and (way == "loader" or name != "similarities"):
        return  # A function may be written for one row at a time, and give that row's own output.
    wanted = "refused" if reference is None else plain(reference(x))
    options = {"batch_size": size, "threads": threads}
    with tempfile.TemporaryDirectory() as folder:
        if way == "predictor" and reference is not None:
            predictor = ferry.Predictor(model, **options)
            assert plain(predictor(x[:1])) == plain(reference(x[:1]))
            assert plain(predictor(x)) == plain(predictor(x)) == wanted
        elif way == "loader":
            assert outcome(model, DataLoader(list(x), size or 4), threads=threads) == wanted
        else:
            out = Path(folder, "result") if way == "disk" else None
            assert outcome(model, x, out=out, **options) == wanted


@given(lengths=st.lists(small, min_size=2, max_size=5))
def test_padded_lengths_that_equal_the_batch_size_are_not_refused(lengths):
    rows = ferry.Ragged([np.ones(length) for length in lengths])
    found = ferry.predict(lambda x: 2 * x, rows.padded(), batch_size=len(rows))
    np.testing.assert_array_equal(found, 2 * rows.padded())
    if len(set(lengths)) > 1:  # Unpadded, the rows have several shapes.
        with pytest.raises(ValueError, match=r"Ragged\.from_padded"):
            ferry.predict(lambda x: 2 * x, rows, batch_size=len(rows))


def test_a_function_for_batches_of_one_keeps_its_rows():
    found = ferry.predict(lambda x: [{"v": x[0]}], torch.arange(3.0), batch_size=1)
    assert plain(found) == [{"v": 0}, {"v": 1}, {"v": 2}]


def test_a_doubtful_list_from_a_batch_that_cannot_be_cut_is_refused():
    batch = torch.ones(2, 2), torch.ones(5)
    with pytest.raises(ValueError, match=r"ferry\.Rows"):
        ferry.predict(lambda x, edges: [{"h": x}, {"h": x}], iter([batch]))
