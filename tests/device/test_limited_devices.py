"""Accelerators that lack something: float64, streams, or a `Module.to` that works in place."""

import copy
import threading

import numpy as np
import pytest
import torch
from jobs import columns
from torch import nn
from torch.nn.functional import cross_entropy

import torchferry as ferry

pytestmark = pytest.mark.simulated

X = np.arange(12.0).reshape(6, 2)


def fit(model, optimizer=None, loss=cross_entropy, **options):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.1)
    options = {"epochs": 2, "batch_size": 4, "shuffle": False, **options}
    return ferry.fit(model, columns(), loss=loss, optimizer=optimizer, **options)


@pytest.mark.parametrize("streams", [True, False])
def test_float64_becomes_float32_where_there_is_none(simulate, device, streams):
    simulate(float64=False, streams=streams)
    seen = [
        *ferry.prefetch([X], device),
        *ferry.prefetch(ferry.Batches(X, 6), device),
        *ferry.Batches(X, 6, device=device),
        ferry.to_tensor(X, device=device),
        ferry.to_device(torch.tensor(X), device),
        ferry.to_device(ferry.to_tensor(ferry.Ragged([X])), device).values,
        ferry.CachedDataset([X], device=device)[0],
        ferry.predict(torch.abs, X, device=device, tensors=True),
    ]
    predictor = ferry.Predictor(torch.abs, device=device, tensors=True)
    seen += [predictor(X), predictor(X)]
    state = ferry.Recipe(lambda x: seen.append(x) or {"sum": x.sum()}, [X], device=device).run(1)
    assert [(x.dtype, x.tolist()) for x in seen] == [(torch.float32, X.tolist())] * 11
    assert state.metrics["sum"] == 66
    assert ferry.ops.interp(seen[0][0], [0.0, 2.0], [0.0, 4.0]).tolist() == [0, 2]
    assert np.isfinite(fit(nn.Linear(4, 3), valid=columns()).metrics["valid_loss"])


def test_float64_that_is_asked_for_is_refused_where_there_is_none(simulate, device):
    simulate(float64=False)
    with pytest.raises(TypeError, match="float64"):
        ferry.to_tensor(X, dtype="float64", device=device)


def test_float64_stays_where_there_is_some(device):
    assert ferry.predict(torch.abs, X + 1e-12, device=device).tolist() == (X + 1e-12).tolist()


def test_without_streams_copies_block_and_batches_fit_a_gpu(simulate, device):
    simulate(streams=False)
    sizes = []

    def model(rows):
        sizes.append(len(rows))
        return (rows * torch.ones(2**21, device=device)).mean(1)

    rows = np.arange(40, dtype=np.float32)
    np.testing.assert_allclose(ferry.predict(model, rows[:, None], device=device), rows, 1e-3)
    assert max(sizes) >= 32


def test_without_streams_one_thread_does_all_the_work(simulate, device):
    simulate(streams=False)
    threads = set()

    def model(rows):
        threads.add(threading.current_thread())
        return rows

    assert ferry.predict(model, X, device=device, batch_size=1, threads=2).tolist() == X.tolist()
    assert threads == {threading.current_thread()}


def test_the_nan_guard_does_not_rest_on_a_maximum(simulate, device):
    simulate(max_keeps_nan=False)
    model = nn.Linear(4, 3).to(device)
    model.bias.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(FloatingPointError, match="A gradient"):
        fit(model)


@pytest.mark.parametrize("first", ["fit", "predict", "wrap"])
def test_the_optimizer_trains_where_moving_replaces_parameters(simulate, device, first):
    simulate(keeps_parameters=False)

    def run(model, temperature, where):
        optimizer = torch.optim.Adam([*model.parameters(), temperature], lr=0.1)
        if first == "predict":
            ferry.predict(model, columns()[0], device=where)
        elif first == "wrap":
            ferry.dist.wrap(model, device=where)
        fit(model, optimizer, lambda y, t: cross_entropy(y / temperature, t), device=where)
        return model.state_dict(), temperature

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    wanted = run(copy.deepcopy(model), nn.Parameter(torch.ones(4)), "cpu")
    found = run(model, nn.Parameter(torch.ones(4)), device)
    torch.testing.assert_close(found, wanted, check_device=False)
    assert model[1].weight is model[0].weight
    assert ferry.find_device(model) == device


def test_recurrent_layers_and_live_graphs_move_where_that_replaces_parameters(simulate, device):
    simulate(keeps_parameters=False)
    model, x = nn.LSTM(2, 3, batch_first=True), torch.ones(4, 5, 2)
    wanted = model(x)[0]
    found = ferry.predict(model, x, device=device, call=lambda model, x: model(x)[0], tensors=True)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("devices", "rank", "wanted"),
    [(2, 0, "sim:0"), (2, 1, "sim:1"), (1, 0, "cpu"), (1, 1, "cpu")],
)
def test_auto_under_torchrun(simulate, monkeypatch, devices, rank, wanted):
    simulate(devices=devices)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    assert ferry.default_device() == torch.device(wanted)


@pytest.mark.parametrize(("devices", "wanted"), [(2, "sim:1"), (1, "sim:0")])
def test_a_device_without_an_index_is_the_ranks_own(simulate, monkeypatch, devices, wanted):
    simulate(devices=devices)
    monkeypatch.setenv("LOCAL_RANK", "1")
    model = nn.Linear(2, 2)
    ferry.predict(model, X, device="sim")
    assert model.weight.device == ferry.to_tensor(X, device="sim").device == torch.device(wanted)
    assert ferry.to_tensor(X, device="sim:0").device.index == 0


def test_a_device_that_the_script_chose_comes_before_the_ranks(simulate, monkeypatch):
    simulate(devices=2)
    monkeypatch.setenv("LOCAL_RANK", "0")
    with torch.accelerator.device_index(1):
        assert ferry.to_tensor(X, device="sim").device.index == 1
