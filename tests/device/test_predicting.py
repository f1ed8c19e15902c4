"""`predict` on an accelerator gives what the CPU gives."""

import copy
import subprocess
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry

X = np.random.default_rng(0).normal(size=(23, 8))
DATA = {
    "float64": lambda: X,
    "reversed": lambda: X[::-1],
    "big-endian": lambda: X.astype(">f4"),
    "read-only columns": lambda: np.broadcast_to(np.asfortranarray(X), X.shape),
    "frame": lambda: pytest.importorskip("pandas").DataFrame(X),
    "on the device": lambda: ferry.to_tensor(X, dtype="float32", device="auto"),
    "dataset": lambda: TensorDataset(torch.tensor(X)),
    "loader": lambda: DataLoader(list(X), 5),
    "pinning loader": lambda: DataLoader(list(X), 5, pin_memory=True, num_workers=1),
    "stream": lambda: iter([X[:9], X[9:]]),
    "ragged": lambda: ferry.Ragged(list(X)),
}


@pytest.mark.parametrize("size", [None, 1, 4])
@pytest.mark.parametrize("data", DATA)
def test_the_result_is_the_cpus(device, data, size):
    model = nn.Sequential(nn.Linear(8, 3), nn.Dropout())
    wanted = ferry.predict(model, DATA[data]())
    found = ferry.predict(model, DATA[data](), device=device, batch_size=size)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert ferry.find_device(model) == device


def test_many_rows(device):
    model, x = nn.Linear(8, 3), np.random.default_rng(0).normal(size=(100_000, 8))
    wanted = ferry.predict(model, x)
    found = ferry.predict(model, x, device=device, batch_size=999)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("out", [None, "result"])
def test_labels_text_and_ragged_outputs(device, out, tmp_path):
    rows = ferry.Ragged([np.arange(1.0, length + 1) for length in (3, 1, 9, 4, 2)])
    data = ((rows, rows.mask()), np.arange(5), list("abcde"))

    def model(values, mask):
        return {"twice": ferry.Ragged.from_padded(2 * values, mask), "sum": values.sum(1)}

    output, numbers, text = ferry.predict(
        model, data, device=device, has_label=True, out=out and tmp_path / out
    )
    assert output["twice"].tolist() == [(2 * row).tolist() for row in rows]
    assert output["sum"].tolist() == [6, 1, 45, 10, 3]
    assert (numbers.tolist(), list(text)) == ([*range(5)], list("abcde"))


def test_a_field_that_is_not_moved_stays_an_array(device):
    def model(rows, kept):
        assert type(kept) is np.ndarray and rows.device == device
        return rows

    prepare = ferry.prepare_batch(0, ferry.Field(1, move=False))
    found = ferry.predict(model, iter([(X, X)]), prepare=prepare, device=device, dtype="float32")
    np.testing.assert_allclose(found, X, rtol=1e-6)


def test_a_container_that_computes_sees_only_tensors_that_have_arrived(device):
    @dataclass
    class Checked:
        x: torch.Tensor

        def __post_init__(self):
            self.total = self.x.sum()

    (batch,) = ferry.prefetch([Checked(torch.ones(3))], device)
    assert (batch.x.device, batch.x.tolist(), batch.total.item()) == (device, [1, 1, 1], 3)


def test_the_model_cannot_write_into_data_on_the_device(device):
    rows = torch.ones(6, device=device)
    for data in (rows, iter([rows])):
        assert ferry.predict(torch.Tensor.neg_, data, device=device).tolist() == [-1] * 6
    assert rows.tolist() == [1] * 6


@pytest.mark.parametrize("kind", ["columns", "reused buffer"])
def test_out_of_memory_backs_off(device, kind):
    row, buffer = torch.accelerator.get_memory_info()[1] // 5, torch.empty(32)

    def model(rows):
        torch.empty(len(rows) * row, dtype=torch.uint8, device=device)
        return rows

    pieces = torch.arange(128.0).split(32)
    data = torch.cat(pieces) if kind == "columns" else map(buffer.copy_, pieces)
    assert ferry.predict(model, data, batch_size=32, device=device).tolist() == [*range(128)]
    parts = ferry.predict_iter(model, torch.cat(pieces), batch_size=32, device=device)
    assert np.concatenate(list(parts)).tolist() == [*range(128)]
    torch.accelerator.empty_cache()


def test_results_before_a_loaders_error_are_yielded(device):
    def failing():
        yield from torch.ones(6, 2)
        raise KeyError

    results = []
    with pytest.raises(KeyError):
        results.extend(ferry.predict_iter(torch.neg, failing(), device=device))
    assert len(results) == 6


def test_the_batch_size_fits_a_gpu(device):
    """Each row touches 8 MiB, which is a whole batch on the CPU."""
    sizes = []

    def model(rows):
        sizes.append(len(rows))
        return (rows * torch.ones(2**21, device=rows.device)).sum(1)

    ferry.predict(model, np.ones((40, 1), np.float32), device=device)
    assert max(sizes) >= 32


@pytest.mark.parametrize("run", [ferry.predict, ferry.predict_table])
def test_the_next_batch_is_prepared_while_the_model_runs(device, run):
    prepared, overlaps = [threading.Event() for _ in range(20)], []

    def prepare(rows):
        prepared[int(rows[0])].set()
        return rows

    def model(rows):
        if 5 <= (row := int(rows[0])) < 19:
            overlaps.append(prepared[row + 1].wait(10))
        return rows

    run(model, np.arange(20), prepare=prepare, batch_size=1, device=device)
    assert overlaps == [True] * 14


def test_a_predictor(device):
    model = nn.Linear(8, 3)
    wanted, predictor = (
        ferry.predict(copy.deepcopy(model), X),
        ferry.Predictor(model, device="auto"),
    )
    for rows in (23, 4, 4, 1):
        np.testing.assert_allclose(predictor(X[:rows]), wanted[:rows], atol=1e-5)


def convolution():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)).eval()


# torch's compiler warns of its own deprecations, and that TF32 is off.
compiles = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:TensorFloat32")


@compiles
@pytest.mark.cuda
def test_cuda_graphs_do_not_overwrite_earlier_results(monkeypatch):
    # So small a model gains too little from each step for the clock to keep them all.
    monkeypatch.setattr("torchferry._optimize.search.Search.time_ratio", lambda *_: 0.5)
    model = convolution().cuda()
    fast = ferry.optimize_for_inference(model, np.ones((4, 3, 6, 6)))
    assert fast.steps == ("channels-last", "torch.compile", "CUDA graphs")
    batches = [torch.randn(rows, 3, 6, 6).cuda() for rows in (4, 1, 7) * 4]
    for found, x in zip([fast(x) for x in batches], batches, strict=True):
        torch.testing.assert_close(found, model(x), rtol=1e-2, atol=1e-2)
    x = torch.randn(50, 3, 6, 6)
    found = ferry.predict(fast, x, batch_size=8)
    np.testing.assert_allclose(found, model(x.cuda()).detach().cpu(), rtol=1e-2, atol=1e-2)


@compiles
def test_an_optimized_model_under_predict(device):
    model, x = convolution().to(device), torch.randn(50, 3, 6, 6)
    fast = ferry.optimize_for_inference(model, x[:8], compile=False)
    wanted = model(x.to(device)).detach().cpu()
    np.testing.assert_allclose(ferry.predict(fast, x, batch_size=8), wanted, rtol=1e-2, atol=1e-2)


@compiles
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_a_tolerance_lets_half_precision_compete(device, compile, monkeypatch):
    monkeypatch.setattr("torchferry._optimize.search.Search.time_ratio", lambda *_: 0.5)
    model, x = convolution().to(device), torch.randn(50, 3, 6, 6)
    fast = ferry.optimize_for_inference(model, x[:8], compile=compile, tolerance=0.05)
    found, wanted = ferry.predict(fast, x, batch_size=8), model(x.to(device)).detach().cpu()
    assert "float16" in fast.steps and found.dtype == np.float32, fast.report
    np.testing.assert_allclose(found, wanted, rtol=2e-2, atol=2e-2)


@pytest.mark.filterwarnings("ignore:.*rows failed:RuntimeWarning")
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("out", [None, "out.parquet"])
def test_a_table_with_rows_that_fail(device, threads, out, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def model(n):
        assert n.device == device
        if (n % 13 == 5).any():
            raise ValueError("five")
        return {"twice": 2 * n, "vector": n[:, None].expand(-1, 3).float()}

    pq.write_table(pa.table({"id": range(100), "n": range(100)}), tmp_path / "in.parquet", 10)
    options = {"device": device, "batch_size": 4, "threads": threads, "out": out and tmp_path / out}
    data = ferry.read.table(tmp_path / "in.parquet")
    result = ferry.predict_table(model, data, inputs="n", max_errors=0.1, **options)
    assert (result.to_arrow() if out else result).to_pylist() == [
        {"id": n, "twice": None, "vector": None, "error": "ValueError: five"}
        if n % 13 == 5
        else {"id": n, "twice": 2 * n, "vector": [n] * 3, "error": None}
        for n in range(100)
    ]


@pytest.mark.cuda
def test_a_failed_kernel_is_not_a_rows_error():
    pytest.importorskip("pyarrow")
    code = """
import numpy as np, torch, torchferry as ferry
rows = np.arange(64) % 8
rows[20] = 99
ferry.predict_table(torch.nn.Embedding(8, 2), rows, device="cuda", batch_size=4, max_errors=64)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode and "device-side assert" in run.stderr and "rows failed" not in run.stderr
