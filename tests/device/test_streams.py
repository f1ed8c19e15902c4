"""Copies on side streams. Each wait and defensive copy has a test here that fails without it.

The simulated device sees a race at once. On a real one, slow kernels and large copies give it time.
"""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry._data.streams import on_stream

IS_SIMULATED = hasattr(torch, "sim")
WIDE = 64 if IS_SIMULATED else 2**22  # 16 MB a row of float32.


@pytest.fixture(params=["idle", "busy"])
def work(request, device):
    """Idle, the consumer would overtake a copy. Busy, a later copy would overtake the consumer."""

    def keep_busy():
        if request.param == "busy" and not IS_SIMULATED:
            square = torch.ones(4096, 4096, device=device)
            for _ in range(5):
                square = square @ square * 0

    return keep_busy


@pytest.fixture(params=["pinned", "pageable", "device"])
def buffer(request, device):
    where = {"pinned": {"pin_memory": True}, "pageable": {}, "device": {"device": device}}
    return torch.empty(4, WIDE, **where[request.param])


def refilled(buffer, count):
    return (buffer.fill_(number) for number in range(count))


def extremes(batch):
    return torch.stack([batch.amin(1), batch.amax(1)], 1)


def numbered(count):
    return [[number, number] for number in range(count) for _ in range(4)]


def test_results_on_the_host_are_complete(device, work):
    work()
    result = ferry.to_device(torch.ones(WIDE, device=device), "cpu", non_blocking=True)
    assert result.sum().item() == WIDE


def test_prefetch_of_a_reused_buffer(device, work, buffer):
    found = []
    for batch in ferry.prefetch(refilled(buffer, 20), device):
        work()
        found.append(extremes(batch))
    assert torch.cat(found).tolist() == numbered(20)


def test_predict_of_a_reused_buffer(device, work, buffer):
    def model(rows):
        work()
        return extremes(rows)

    assert ferry.predict(model, refilled(buffer, 12), device=device).tolist() == numbered(12)


def test_predict_with_a_prepare_that_reuses_a_buffer(device, work, buffer):
    def model(rows):
        work()
        return extremes(rows)

    options = {"batch_size": 4, "prepare": lambda rows: buffer[: len(rows)].copy_(rows[:, None])}
    found = ferry.predict(model, np.arange(12).repeat(4), device=device, **options)
    assert found.tolist() == numbered(12)


@pytest.mark.parametrize("reuser", ["loader", "prepare"])
def test_a_recipe_over_a_reused_buffer(device, work, buffer, reuser):
    found = []

    def step(batch):
        work()
        found.append(extremes(batch))

    data, prepare = (
        (refilled(buffer, 12), None) if reuser == "loader" else (range(12), buffer.fill_)
    )
    ferry.Recipe(step, data, device=device, prepare=prepare).run(1)
    assert torch.cat(found).tolist() == numbered(12)


def test_a_model_that_reuses_its_output(device, work, buffer):
    def model(rows):
        work()
        return buffer[: len(rows)].copy_(rows[:, None].expand(-1, WIDE))

    result = ferry.predict(model, np.arange(12.0).repeat(4), batch_size=4, device=device)
    assert extremes(torch.from_numpy(result)).tolist() == numbered(12)


def test_a_model_that_reuses_an_array(device):
    array = np.empty(2)

    def model(rows):
        array[: len(rows)] = rows.tolist()
        return array[: len(rows)]

    data = np.arange(6.0).repeat(2)
    np.testing.assert_array_equal(ferry.predict(model, data, batch_size=2, device=device), data)


@pytest.mark.parametrize("threads", [1, 2])
def test_predict_works_on_the_callers_stream(device, work, threads):
    with on_stream(torch.Stream(device)):
        work()
        rows = torch.arange(40.0, device=device)
        scale = torch.full((), 2.0, device=device)
        found = ferry.predict(scale.mul, rows, batch_size=4, threads=threads, device=device)
        torch.accelerator.synchronize()
    np.testing.assert_array_equal(found, 2 * np.arange(40))


def test_fit_works_on_the_callers_stream(device, work):
    seen = []

    def loss(output, target):
        seen.append(target)
        return output.mean()

    with on_stream(torch.Stream(device)):
        model = nn.Linear(1, 1).to(device)
        work()
        rows = torch.arange(12, device=device).half()[:, None]  # Cast by the upload thread.
        loader = DataLoader([*zip(rows, rows, strict=True)], 2)
        ferry.evaluate(model, loader, loss=loss, loss_weight=len)  # So the loss is not tried out.
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"batch_size": 2, "shuffle": False, "epochs": 1}
        ferry.fit(model, (rows, rows), loss=loss, optimizer=optimizer, **options)
        assert torch.cat(seen).flatten().tolist() == [*range(12)] * 2
        torch.accelerator.synchronize()


def test_prefetch_of_reused_lists(device):
    def batches():
        batch = {"ids": [], "names": []}
        for number in range(8):
            batch["ids"][:], batch["names"][:] = [number], [str(number)]
            yield batch

    found = [(b["ids"].item(), *b["names"]) for b in ferry.prefetch(batches(), device)]
    assert found == [(number, str(number)) for number in range(8)]
