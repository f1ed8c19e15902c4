import jobs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from awkward import Spy
from stored_results import Failing, interrupt, x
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
    assert model.seen == 8 + 4  # Two rows check the first axis, and two the values.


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
    assert model.seen < 35


def test_resume_refuses_other_work_and_keeps_the_old(tmp_path):
    out, net = tmp_path / "y.npy", nn.Linear(2, 1)
    model = Failing(18, net)
    interrupt(model, x, out)
    for other, data, reason in [
        (nn.Linear(2, 1), x, "weights"),
        (net, x[:19], "20 rows"),
        (net, x[::-1], "row 0"),
        (net, iter([x[:8]]), "more rows"),
        (lambda rows: net(rows).repeat(1, 2), x, "shapes"),
    ]:
        with pytest.raises(ValueError, match=reason):
            predict(other, data, out=out, resume=True)
    spy = Spy(net)
    np.testing.assert_allclose(predict(spy, x, out=out, resume=True), predict(net, x), rtol=1e-6)
    assert max(spy.sizes) == 8


def test_without_resume_it_starts_again(tmp_path):
    interrupt(Failing(18), x, tmp_path / "y.npy")
    np.testing.assert_array_equal(predict(lambda v: -v, x, out=tmp_path / "y.npy"), -x)


def test_a_full_disk_is_an_error_and_can_be_resumed(tmp_path):
    assert jobs.finish(jobs.predict_until_the_disk_is_full, tmp_path / "y.npy") == 28
    model = Failing()
    result = predict(model, np.arange(1000.0), batch_size=100, out=tmp_path / "y.npy", resume=True)
    np.testing.assert_array_equal(result, 2 * np.arange(1000.0))
    assert model.seen == 500 + 4


def test_resume_refuses_another_prepare(tmp_path):
    interrupt(Failing(18), x, tmp_path / "y.npy", prepare=torch.neg)
    with pytest.raises(ValueError, match="prepared differently"):
        predict(Failing(), x, out=tmp_path / "y.npy", resume=True, prepare=torch.exp)


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: {"a": Ragged(v), "b": None}])
def test_resume_refuses_other_code_but_not_other_rounding(tmp_path, wrap):
    out = tmp_path / "out"
    interrupt(Failing(18, lambda v: wrap(v / 3)), x, out)
    with pytest.raises(ValueError, match="other values"):
        predict(lambda v: wrap(v / 4), x, out=out, resume=True)
    model = Failing(fn=lambda v: wrap((v / 3).bfloat16().double()))
    result = ferry.first_leaf(predict(model, x, out=out, resume=True, batch_size=4))
    np.testing.assert_allclose(result.tolist(), x / 3, rtol=0.01)
    assert model.seen < len(x)


def test_resume_refuses_other_detections(tmp_path):
    interrupt(Failing(18, lambda v: [{"boxes": row} for row in v]), x, tmp_path / "out")
    with pytest.raises(ValueError, match="other values"):
        predict(lambda v: [{"boxes": 9 * row} for row in v], x, out=tmp_path / "out", resume=True)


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
def test_resume_refuses_other_python_values(tmp_path, wrap):
    out, same = tmp_path / "out", Failing(fn=lambda v: [wrap(1)] * len(v))
    interrupt(Failing(18, same.fn), x, out)
    with pytest.raises(ValueError, match="other values"):
        predict(lambda v: [wrap(2)] * len(v), x, out=out, resume=True)
    assert len(predict(same, x, out=out, resume=True, batch_size=4)) == len(x) > same.seen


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
        predict(Caching(*form, scale=2.001), x, out=out, resume=True)
    model = Failing(fn=net if is_same_object else Caching(*form))
    np.testing.assert_array_equal(predict(model, x, out=out, resume=True, batch_size=4), 2 * x)
    assert model.seen < len(x)


def test_a_seeded_script_with_a_random_prepare_resumes(tmp_path):
    def run(stop):
        def model(rows):
            if stop in rows:
                raise KeyError
            return rows

        torch.manual_seed(0)
        options = {"prepare": lambda rows: rows + torch.rand(()) / 4, "batch_size": 2}
        return predict(
            lambda rows: model(rows.round()), np.arange(8.0), out=out, resume=True, **options
        )

    out = tmp_path / "y.npy"
    with pytest.raises(KeyError):
        run(stop=5)
    assert run(stop=-1).tolist() == [*range(8)]
