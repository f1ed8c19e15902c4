"""A prediction gives the same result, or the same error, at every batch size."""

import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry

SIZES = [None, 1, 2, 3, 50]


def padded(side):
    def pad(rows):
        rows = rows["values"] if isinstance(rows, pd.DataFrame) else rows
        tensors = [
            torch.tensor([*row.encode()] if type(row) is str else row).float() for row in rows
        ]
        return pad_sequence(tensors, batch_first=True, padding_side=side)

    return pad


FORMS = {
    "ragged": lambda rows, side: (ferry.Ragged(rows), None),
    "rows": lambda rows, side: (ferry.Rows(rows), padded(side)),
    "stream": lambda rows, side: (ferry.Rows(iter(rows)), padded(side)),
    "text": lambda rows, side: ([bytes(map(int, row)).decode() for row in rows], padded(side)),
    "frame": lambda rows, side: (pd.DataFrame({"values": rows}), padded(side)),
}
MODELS = {
    "sum": lambda x: x.sum(1),
    "mean": lambda x: x.mean(1),
    "ends": lambda x: {"first": x[:, 0], "last": x[:, -1]},
    "softmax": lambda x: (x / 100).softmax(1).amax(1),
    "words": lambda x: [f"{len(row)} values" for row in x],
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("seed", range(4))
def test_a_row_has_its_own_result_whatever_its_neighbours_lengths(seed, form, model):
    draw = random.Random(seed)
    # The rows may start out equally long, or nearly so.
    lengths = [40] * draw.choice([0, 7]) + [
        draw.randint(draw.choice([1, 38]), 40) for _ in range(12)
    ]
    rows = [[float(draw.randint(65, 90)) for _ in range(length)] for length in lengths]
    side = draw.choice(["left", "right"])
    wanted = ferry.concat([model(torch.tensor([row])) for row in rows])
    for size in SIZES:
        data, prepare = form(rows, side)
        found = ferry.predict(model, data, prepare=prepare, batch_size=size, tensors=True)
        if isinstance(wanted, list):
            assert found == wanted
        else:
            torch.testing.assert_close(found, wanted, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_padding_that_does_not_leak_costs_one_probe():
    sizes = []
    rows = ferry.Ragged([[1.0] * (1 + n % 9) for n in range(400)])
    ferry.predict(lambda x: sizes.append(len(x)) or x.sum(1), rows, batch_size=50)
    assert [size for size in sizes if size > 2] == [50] * 8 and sum(sizes) <= 400 + 8


MIXING = {
    "time first": lambda: lambda x, gru=nn.GRU(3, 2): gru(x)[0],  # noqa: B008
    "centred": lambda: lambda x: x - x.mean(0),
    "similarities": lambda: lambda x: x.flatten(1) @ x.flatten(1).T,
    "batch statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "ranks": lambda: lambda x: x.sum((1, 2)).softmax(0),
    "count": lambda: lambda x: [str(len(x))] * len(x),
}


@pytest.mark.parametrize("make", MIXING.values(), ids=MIXING)
def test_rows_that_mix_are_refused(make, size):
    with pytest.raises(ValueError, match="depends on the other rows"):
        ferry.predict(make(), torch.randn(9, 4, 3), batch_size=size)


@pytest.mark.parametrize("first", [[2.0, 2.0], [-1.0, 2.0]], ids=["equal", "failing"])
def test_the_first_rows_do_not_hide_that_rows_mix(first, size):
    def centred(x):
        assert x.min() > 0
        return x - x.mean()

    with pytest.raises(ValueError, match="depends on the other rows"):
        ferry.predict_table(centred, np.array([*first, 3, 4, 5]), batch_size=size, max_errors=1)


def test_a_loaders_batches_stay_whole_where_rows_mix(size, tmp_path):
    def shares(x):
        return x.softmax(0)

    def run(x):
        options = {"batch_size": size, "out": tmp_path / "out.parquet", "resume": True}
        table = ferry.predict_table(shares, DataLoader(TensorDataset(x), 4), **options).to_arrow()
        np.testing.assert_allclose(table["output"], x.view(-1, 4).softmax(1).flatten(), rtol=1e-5)

    x = torch.randn(20)
    run(x)
    x[9] += 1
    run(x)


@pytest.mark.parametrize("draw", [torch.rand, np.random.default_rng(0).random])
def test_a_model_that_samples_is_not_taken_to_mix(draw, size):
    assert len(set(ferry.predict(lambda x: draw(len(x)), np.zeros(9), batch_size=size))) == 9


def test_a_model_for_one_row_at_a_time_runs():
    assert ferry.predict(lambda x: [x.item()], [1, 2, 3], batch_size=1).tolist() == [1, 2, 3]


def test_a_module_that_a_function_loads_does_not_run_in_train_mode(size):
    loaded = []

    def model(x):
        loaded[:] = loaded or [nn.BatchNorm1d(3)]
        return loaded[0](x)

    with pytest.raises(ValueError, match=r"call \.eval\(\)"):
        ferry.predict(model, torch.randn(8, 3) + 5, batch_size=size)
    assert not loaded[0].running_mean.any()


def test_returned_frames_go_by_their_names(size):
    def describe(x):
        return pd.DataFrame({"low": x.numpy() - 1, "word": [str(n) for n in x.tolist()]})

    table = ferry.predict_table(describe, np.arange(5), batch_size=size)
    assert table.to_pydict() == {"low": [-1, 0, 1, 2, 3], "word": list("01234")}
    with pytest.raises(ValueError, match="has the columns"):
        ferry.predict(
            lambda x: pd.DataFrame({"a": x, "b": x})[["a", "b"][:: -1 if x[0] > 1 else 1]],
            iter(np.arange(4).reshape(2, 2)),
        )


def test_a_predictor_holds_later_frames_to_the_first():
    def frame(kinds):
        return pd.DataFrame({"a": [1], "kind": pd.Categorical(["y"], kinds)})

    predictor = ferry.Predictor(lambda x: x[:, 1])
    assert predictor(frame(["x", "y"])).tolist() == [1]
    for other in (frame(["y"]), frame(["x", "y"])[["kind", "a"]]):
        with pytest.raises(ValueError, match="other columns or categories"):
            predictor(other)


def test_rows_stay_beside_their_ids(tmp_path):
    frame = pd.DataFrame({"x": [1, 2]}, pd.Index(["ann", "bob"], name="customer"))
    table = ferry.predict_table(torch.neg, frame, inputs="x", out=tmp_path / "out.csv")
    assert table.to_arrow().to_pydict() == {"customer": ["ann", "bob"], "output": [-1, -2]}
    with pytest.raises(ValueError, match="index in another order"):
        ferry.predict_table(torch.neg, frame, inputs="x", keep=frame[::-1])
    for options, cause in [({"shuffle": True}, "shuffles"), ({"drop_last": True}, "drop_last")]:
        with pytest.raises(ValueError, match=cause):
            loader = DataLoader(torch.arange(9), 4, **options)
            ferry.predict_table(torch.neg, loader, keep=pa.table({"id": range(9)}))


def test_missing_text_among_named_inputs_does_not_reach_prepare():
    def prompts(rows):
        return [f"{a}: {b}" for a, b in zip(rows["a"], rows["b"], strict=True)]

    frame = pd.DataFrame({"a": ["x", None], "b": ["y", "z"]})
    with pytest.raises(ValueError, match="'a' is missing"):
        ferry.predict_table(list, frame, inputs=["a", "b"], prepare=prompts)
