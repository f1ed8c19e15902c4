import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from predicting import close, expected, t, x
from torch import nn
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry import Ragged, predict


def test_labels_keep_their_kind(net, size):
    samples = [(row, f"file {number}", float(number)) for number, row in enumerate(t)]
    result, names, numbers = predict(net, DataLoader(samples, 2), has_label=True, batch_size=size)
    close(result, expected(net))
    assert (names, numbers.dtype) == ([f"file {number}" for number in range(5)], np.float64)
    days, tags = np.arange(5).astype("datetime64[D]"), Ragged([[n] * n for n in range(5)])
    _, found_days, found_tags = predict(net, (x, days, tags), has_label=True, batch_size=size)
    np.testing.assert_array_equal(found_days, days, strict=True)
    assert found_tags.tolist() == tags.tolist()


CATEGORY_IDS = {
    "numbers": (lambda ids: pd.Series(ids, dtype="category"), [1007, 2**60 + 1, 1005]),
    "text": (lambda ids: pd.Series(ids, dtype="category"), ["c", "a", "b"]),
    "enum": (lambda ids: pl.Series(ids, dtype=pl.Enum(["a", "b", "c"])), ["c", "a", "b"]),
    "arrow": (lambda ids: pa.array(ids).dictionary_encode(), ["c", "a", "b"]),
}


@pytest.mark.parametrize("prepare", [None, ferry.prepare_batch(0, 1)])
@pytest.mark.parametrize("kind", CATEGORY_IDS)
def test_categories_are_codes_to_the_model_and_values_among_labels(kind, prepare, tmp_path):
    make, ids = CATEGORY_IDS[kind]
    data = (pd.Series(["y", "x", "z"], dtype="category"), make(ids))
    for out in (None, tmp_path / "out"):
        codes, found = ferry.predict(
            torch.neg, data, has_label=True, prepare=prepare, batch_size=2, out=out
        )
        assert (codes.tolist(), list(found)) == ([-1, 0, -2], ids)


def test_category_ids_in_a_frame_keep_their_values_or_are_refused():
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0], "id": pd.Categorical([7, 3, 5])})
    picked = ferry.predict(torch.neg, frame, prepare=ferry.prepare_batch("x", "id"), has_label=True)
    assert picked[1].tolist() == [7, 3, 5]
    with pytest.raises(ValueError, match=r"data\[1\] holds categories"):
        ferry.predict(torch.neg, (frame["x"], frame[["id"]]), has_label=True)


def test_has_label_takes_the_labels_of_a_mapping():
    data = {"labels": pd.Series(["c", "a", "b"], dtype="category"), "a": [5, 6, 7], "b": [1, 1, 2]}
    for source in (data, iter([data])):
        output, labels = ferry.predict(lambda a, b: a - b, source, has_label=True)
        assert (output.tolist(), labels) == ([4, 5, 5], ["c", "a", "b"])


def test_forgotten_has_label_gets_a_note():
    with pytest.raises(TypeError) as caught:
        ferry.predict(nn.Linear(2, 1), (np.ones((3, 2)), [0, 1, 0]))
    assert "has_label=True" in caught.value.__notes__[0]


def test_a_field_called_labels_leaves_other_ids_exact():
    ids = [2**60 + 1, None, 3]
    data = {"x": np.ones(3), "id": pd.Series(ids, dtype="Int64"), "labels": [0, 1, 0]}
    prepare = ferry.prepare_batch("x", "id", "labels")
    assert ferry.predict(torch.neg, data, prepare=prepare, has_label=True)[1] == ids


def test_category_ids_with_a_null_are_one_list():
    data = (np.ones(4), pd.Series([7, 3, None, 5], dtype="category"))
    options = {"prepare": ferry.prepare_batch(0, 1), "has_label": True, "batch_size": 2}
    assert ferry.predict(torch.neg, data, **options)[1] == [7, 3, None, 5]


def test_ids_are_never_rounded():
    x, big = np.ones((3, 1)), 2**60 + 1
    for ids in (pl.Series([big, 2, None]), pl.Series(["a", "b", "a"], dtype=pl.Categorical)):
        assert ferry.predict(abs, (x, ids), has_label=True, batch_size=2)[1] == ids.to_list()
    with pytest.raises(ValueError, match=r"data\[1\] holds .*integers .* apart"):
        ferry.predict(abs, (x, pd.DataFrame({"id": [big] * 3, "w": 0.5})), has_label=True)
