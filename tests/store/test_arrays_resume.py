import os

import jobs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from stored_results import PROBED, Failing, interrupt, x
from torch import nn

import torchferry as ferry
from torchferry import Ragged, predict


def test_resume_computes_only_what_is_left(tmp_path):
    out = tmp_path / "y.npy"
    interrupt(Failing(18), x, out)
    with pytest.raises(FileNotFoundError, match="resume=True"):
        ferry.load_predictions(out)
    model = Failing()
    np.testing.assert_array_equal(predict(model, x, out=out, resume=True, batch_size=5), 2 * x)
    assert model.seen == 4 + PROBED


def test_resume_of_parquet_batches_of_another_size(tmp_path):
    texts = ["a" * (number * 7 % 23) for number in range(50)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "in.parquet")

    def run(model, size):
        return predict(
            model,
            pq.ParquetFile(tmp_path / "in.parquet").iter_batches(size),
            prepare=lambda batch: [len(text) for text in batch["text"].to_pylist()],
            out=tmp_path / "y.npy",
            resume=True,
        )

    with pytest.raises(KeyboardInterrupt):
        run(Failing(30), 16)
    model = Failing()
    assert run(model, 9).tolist() == [2 * len(text) for text in texts]
    assert model.seen <= 30 + PROBED


def test_resume_refuses_another_job_and_keeps_the_work(tmp_path):
    out, net = tmp_path / "y.npy", nn.Linear(2, 1)
    interrupt(Failing(18, net), x, out)
    for other, options, reason in [
        (Failing(fn=nn.Linear(2, 1)), {}, "weights"),
        (Failing(fn=net), {"prepare": torch.neg}, "prepare"),
        (Failing(fn=net), {"autocast": True}, "autocast"),
        (Failing(fn=lambda rows: net(rows) * 1.02), {}, "change in"),
        (lambda rows: net(rows).repeat(1, 2), {"resume": "force"}, "shapes"),
    ]:
        with pytest.raises(ValueError, match=reason):
            predict(other, x, out=out, **{"resume": True} | options)
    model = Failing(fn=net)
    np.testing.assert_allclose(predict(model, x, out=out, resume=True), predict(net, x), rtol=1e-6)
    assert model.seen == 4 + PROBED


@pytest.mark.parametrize("rows", [[*range(19)], [*range(20)][::-1], [19, *range(20)], [0, 0, 1]])
def test_resume_follows_the_rows_wherever_they_are_now(tmp_path, rows):
    interrupt(Failing(18), x, tmp_path / "y.npy")
    model = Failing()
    result = predict(model, x[rows], out=tmp_path / "y.npy", resume=True, batch_size=4)
    np.testing.assert_array_equal(result, 2 * x[rows])
    assert model.seen <= sum(row >= 16 for row in rows) + 1 + PROBED


def test_without_resume_it_starts_again(tmp_path):
    interrupt(Failing(18), x, tmp_path / "y.npy")
    np.testing.assert_array_equal(predict(lambda v: -v, x, out=tmp_path / "y.npy"), -x)


@pytest.mark.slow
def test_a_full_disk_is_an_error_and_can_be_resumed(tmp_path):
    assert jobs.finish(jobs.predict_until_the_disk_is_full, tmp_path / "y.npy") == 28
    model = Failing()
    result = predict(
        model, np.arange(1000.0), batch_size=100, out=tmp_path / "y.npy", resume="force"
    )
    np.testing.assert_array_equal(result, 2 * np.arange(1000.0))
    assert model.seen == 500 + PROBED


def setting():
    """A number that the code reads from its environment, where no identity shows it."""
    return float(os.environ["SETTING"])


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: {"a": Ragged(v), "b": None}])
def test_resume_refuses_other_values_but_not_other_rounding(tmp_path, monkeypatch, wrap):
    def divide(rows):
        return wrap(rows / setting())

    out = tmp_path / "out"
    monkeypatch.setenv("SETTING", "3")
    interrupt(Failing(18, divide), x, out)
    monkeypatch.setenv("SETTING", "3.06")
    with pytest.raises(ValueError, match="other values"):
        predict(Failing(fn=divide), x, out=out, resume=True)
    monkeypatch.setenv("SETTING", "3.003")
    model = Failing(fn=divide)
    result = ferry.first_leaf(predict(model, x, out=out, resume=True, batch_size=4))
    np.testing.assert_allclose(result.tolist(), x / 3, rtol=0.01)
    assert model.seen < len(x)


@pytest.mark.parametrize("draw", [torch.rand, np.random.default_rng(0).random])
def test_a_random_model_can_be_resumed(tmp_path, draw):
    def noisy(rows):
        return rows[:, 0] + torch.as_tensor(draw(len(rows)))

    interrupt(Failing(18, noisy), x, tmp_path / "y.npy")
    model = Failing(fn=noisy)
    result = predict(model, x, out=tmp_path / "y.npy", resume=True, batch_size=4)
    np.testing.assert_array_equal(np.floor(result), x[:, 0])
    assert model.seen < len(x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda n: f"label {n}",
        lambda n: {"labels": ["a", "b" * n], "score": 0.5},
        lambda n: {"score": n / 7},
        lambda n: {"k" * n: torch.ones(2)},
        lambda n: {"id": 10**9 + n},
        lambda n: n / 7,
    ],
)
def test_resume_refuses_other_python_values(tmp_path, monkeypatch, wrap):
    def values(rows):
        return [wrap(int(setting()))] * len(rows)

    out, model = tmp_path / "out", Failing(fn=values)
    monkeypatch.setenv("SETTING", "1")
    interrupt(Failing(18, values), x, out)
    monkeypatch.setenv("SETTING", "2")
    with pytest.raises(ValueError, match="other values"):
        predict(Failing(fn=values), x, out=out, resume=True)
    monkeypatch.setenv("SETTING", "1")
    assert len(predict(model, x, out=out, resume=True, batch_size=4)) == len(x) > model.seen


class Caching(nn.Module):
    """Its cache is filled at the first call, and grows with later rows."""

    def __init__(self, empty, persistent, scale=2.0):
        super().__init__()
        self.register_buffer("table", empty, persistent=persistent)
        self.register_buffer("scale", torch.tensor(scale), persistent=False)

    def forward(self, rows):
        if self.table is None or len(self.table) <= rows.max():
            self.table = torch.arange(rows.max() + 1)
        return self.scale * self.table[rows.long()]


@pytest.mark.parametrize("is_same_object", [False, True])
@pytest.mark.parametrize("form", [(None, False), (torch.zeros(0), True)])
def test_a_model_that_fills_a_cache_resumes(tmp_path, form, is_same_object):
    out, net = tmp_path / "y.npy", Caching(*form)
    interrupt(Failing(18, net), x, out)
    with pytest.raises(ValueError, match="weights"):
        predict(Failing(fn=Caching(*form, scale=2.001)), x, out=out, resume=True)
    model = Failing(fn=net if is_same_object else Caching(*form))
    np.testing.assert_array_equal(predict(model, x, out=out, resume=True, batch_size=4), 2 * x)
    assert model.seen < len(x)


def test_a_random_prepare_resumes(tmp_path):
    def jitter(rows):
        return (rows + torch.rand(()) / 4).round()

    interrupt(Failing(18), x, tmp_path / "y.npy", prepare=jitter)
    model = Failing()
    result = predict(model, x, out=tmp_path / "y.npy", resume=True, prepare=jitter)
    assert result.tolist() == (2 * x).tolist() and model.seen < len(x)
