"""Waits, copies and memory: what decides the speed on an accelerator, counted and not timed."""

import gc

import device_counts as counts
import numpy as np
import pytest
import simulated_device
import torch
from fitting import fit
from jobs import columns
from torch import nn

import torchferry as ferry


@pytest.fixture
def counted(device):
    if device.type not in counts.CAN_COUNT_WAITS:
        pytest.skip("torch does not report this device's waits")
    return device


@pytest.mark.parametrize("options", [{}, {"prepare": torch.neg}, {"tensors": True}])
def test_predict_never_waits_for_the_whole_stream(counted, options):
    assert counts.predict_waits(counted, **options) == 0


@pytest.mark.parametrize("data", counts.TRAINING_DATA)
def test_a_step_does_not_wait(counted, data):
    assert counts.fit_waits_a_step(counted, data) == 0


@pytest.mark.parametrize(
    "options", [{"accumulate": 2, "clip_norm": 1}, {"micro_batch_size": 1}, {"valid": columns()}]
)
def test_nor_does_one_of_several_passes(counted, options):
    assert counts.fit_waits_a_step(counted, "prepare", **options) == 0


WAITING = {
    "loss scaling": {"autocast": "float16", "accumulate": 2, "clip_norm": 1},
    "a mean of each step": {"callbacks": [ferry.callbacks.Average()]},
    "labels that are made on the device": {"augment": tuple},
}


@pytest.mark.parametrize("name", WAITING)
def test_a_step_whose_numbers_are_needed_waits_once(counted, name):
    assert counts.fit_waits_a_step(counted, "columns", **WAITING[name]) == 1


@pytest.mark.simulated
@pytest.mark.parametrize("options", [{}, {"autocast": "float16"}])
def test_prepare_runs_while_the_device_is_busy_with_the_step_before(device, options):
    def prepare(batch):
        waits_at_prepare.append(simulated_device.host_waits())
        return batch

    model, waits_at_prepare, waits_at_backward = nn.Linear(4, 3).to(device), [], []
    model.bias.register_hook(lambda _: waits_at_backward.append(simulated_device.host_waits()))
    fit(model, columns(20), prepare=prepare, batch_size=2, device=device, **options)
    assert len(waits_at_prepare) == 10
    assert waits_at_prepare[1:] == waits_at_backward[:-1]


def test_evaluate_waits_only_for_its_probes_and_its_result(counted):
    def waits(rows):
        model, options = nn.Linear(4, 3).to(counted), {"loss": nn.CrossEntropyLoss()}
        return counts.waits_in(
            lambda: ferry.evaluate(model, columns(rows), batch_size=2, **options)
        )

    assert waits(80) == waits(4)


def test_a_checkpoint_waits_only_to_write_each_tensor(counted, tmp_path):
    def waits(layers):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))).to(counted)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        saving = [ferry.callbacks.Checkpoint(tmp_path / str(layers))]
        options = {"loss": nn.CrossEntropyLoss(), "steps": 1, "callbacks": saving}
        writing = counts.waits_in(lambda: torch.save(model.state_dict(), tmp_path / "plain.pt"))
        fitting = counts.waits_in(
            lambda: ferry.fit(model, columns(), optimizer=optimizer, **options)
        )
        return fitting - writing

    assert waits(20) == waits(1)


ROWS = np.ones((8, 2**17), np.float32)
READ_ONLY = np.broadcast_to(ROWS, ROWS.shape)
HOSTS = {
    "array": lambda: ROWS,
    "read-only array": lambda: READ_ONLY,
    "float64": lambda doubles=ROWS.astype(np.float64): doubles,  # noqa: B008
    "tensor": lambda tensor=torch.from_numpy(ROWS): tensor,  # noqa: B008
}


@pytest.mark.parametrize("kind", [*HOSTS, "stream"])
def test_predict_copies_a_batch_once_on_the_host(device, kind):
    def run():
        data = iter([ROWS]) if kind == "stream" else HOSTS[kind]()
        ferry.predict(lambda x: x[:, :1], data, device=device, dtype="float32", batch_size=8)

    assert counts.host_copies(run, ROWS) == 1


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", HOSTS)
def test_training_copies_a_batch_once_on_the_host(device, kind, shuffle):
    def run():
        loader = ferry.Batches(HOSTS[kind](), 8, shuffle=shuffle)
        ferry.Recipe(lambda batch: None, loader, device=device).run(1)

    assert counts.host_copies(run, ROWS) == 1


def test_a_frame_is_copied_once_on_the_host(device):
    matrix = np.ones((2**17, 8), np.float32)
    loader = ferry.Batches(pytest.importorskip("pandas").DataFrame(matrix), len(matrix))
    assert counts.host_copies(lambda: list(ferry.prefetch(loader, device)), matrix) == 1


def test_reserved_memory_is_flat_over_calls(device):
    reserved = counts.reserved_after_each_call(device)
    # How many batches are in flight at once depends on timing, so a few more blocks may be taken.
    assert reserved[-1] - reserved[0] <= 24 * 2**20


def test_batches_in_flight_are_bounded(device):
    batch = torch.ones(4, 2**18)
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    ferry.predict(lambda rows: rows[:, :1], iter([batch] * 50), device=device)
    assert torch.accelerator.max_memory_allocated() - before < 8 * batch.nbytes


def test_pixels_travel_as_bytes_and_are_widened_on_the_device(device):
    pixels = np.ones((4, 2**18), np.uint8)
    gc.collect()
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    ferry.predict(lambda x: x[:, :1], pixels, device=device, dtype="float32", batch_size=4)
    assert torch.accelerator.max_memory_allocated() - before >= (1 + 4) * pixels.nbytes
