"""Pickles that earlier releases wrote. They name private modules as they were called then."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchferry as ferry

X = np.arange(12, dtype=np.float32).reshape(6, 2)
SAMPLES = Path(__file__).parent / "samples"


def loaded(path):
    """The sample, which must also survive being pickled again."""
    return pickle.loads(pickle.dumps(pickle.loads(path.read_bytes())))


@pytest.fixture(params=["pickles-v1", "second-release/pickles"])
def load(request):
    return lambda name: loaded(SAMPLES / request.param / f"{name}.pkl")


def test_ragged(load):
    assert load("ragged").padded().tolist() == [[1, 2, 3], [4, -1, -1]]


def test_chunks(load):
    assert load("chunks")[[4, 0]] == [4, 0]


def test_prepare_batch(load):
    (a, b), c = load("prepare_batch")({"a": [1.5], "b": [2.0]})
    assert (a.tolist(), b.dtype, c) == ([1.5], torch.int64, None)


def test_predictors(load):
    np.testing.assert_array_equal(load("predictor")(X), 2 * X)
    assert torch.equal(load("predictor-prepare")({"x": X}), torch.tensor(2 * X))


def test_an_optimized_module(load):
    fast, images = load("optimized"), torch.randn(3, 1, 4, 4)
    torch.testing.assert_close(fast(images), 2 * images)
    assert fast.steps == ("channels-last",)  # Its other steps no longer exist.


@pytest.mark.filterwarnings("ignore:Pickle.*itertools")  # Python 3.12 deprecates what it holds.
def test_loaders_go_on_where_they_were(load):
    assert [batch.tolist() for batch in load("batches")] == [[2, 1, 4, 0], [5, 3]]
    numbers = load("cycle")
    assert [next(numbers) for _ in range(3)] == [2, 3, 1]
    assert [batch.tolist() for batch in load("prefetch")] == [X.tolist()]


def test_a_cached_dataset(load):
    cached = load("cached")
    assert [cached[number] for number in range(3)] == [1, 2, 3]


def test_a_state(load):
    state = load("state")
    assert (state.steps_done, len(state.history), state.metrics["other_n"]) == (2, 2, 3)


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")  # Of any pickled scheduler.
def test_callbacks(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, optimizer, callbacks = load("callbacks")
    options = {"loss": nn.MSELoss(), "optimizer": optimizer, "callbacks": callbacks}
    state = ferry.fit(model, (X, 2 * X), valid=(X, X), epochs=2, **options)
    assert (state.metrics["other_n"], state.metrics["avg_loss"]) == (3, 0)
    assert Path("run/best.pt").exists() and Path("log.csv").read_text().count("\n") == 3


def test_rows_and_typed_tensors():
    assert list(loaded(SAMPLES / "second-release/pickles/rows.pkl")) == [1, 3]
    image = loaded(SAMPLES / "second-release/pickles/typed.pkl")
    assert (type(image), image.meta) == (ferry.typed.TensorImage, {"source": "scan"})


def test_an_optimized_model_of_another_library():
    from sentence_transformers import CrossEncoder

    pairs = [("word 1", "word 2"), ("word", "3"), ("4", "word word")]
    fast = loaded(SAMPLES / "second-release/pickles/optimized-library.pkl")
    wanted = CrossEncoder(str(SAMPLES / "second-release/classifier")).predict(pairs)
    np.testing.assert_allclose(ferry.predict(fast, pairs), wanted, atol=1e-5)


def test_a_log_and_the_function_of_a_schedule(capsys):
    """`Log(print)` and `Schedule(partial(StepLR, sgd, gamma=0.5))`, after an epoch at lr=0.25."""
    model, optimizer, callbacks = loaded(SAMPLES / "second-release/pickles/log-and-schedule.pkl")
    options = {"loss": nn.MSELoss(), "optimizer": optimizer, "callbacks": callbacks}
    ferry.fit(model, (0 * X, X), epochs=1, **options)
    assert "'lr': 0.125" in capsys.readouterr().out and optimizer.param_groups[0]["lr"] == 0.0625
