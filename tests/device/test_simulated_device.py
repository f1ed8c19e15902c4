"""The simulated device catches each kind of fault, and accepts the same code once it is fixed."""

import io
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import simulated_device
import torch
from simulated_device import configured, host_waits
from torch import nn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def no_cached_blocks():
    """These tests race on purpose, and a cached block would carry that into the next test."""
    torch.accelerator.empty_cache()
    yield
    torch.accelerator.synchronize()


def ones():
    return torch.ones(4, device="sim")


def test_reading_without_waiting_for_the_writer_is_a_race():
    with torch.Stream("sim") as side:
        x = ones()
    with pytest.raises(RuntimeError, match=r"RACE.*reads"):
        x.sum()
    torch.accelerator.current_stream().wait_event(side.record_event())
    assert x.sum() == 4


def test_reuse_without_record_stream_is_a_race():
    main, side = torch.accelerator.current_stream(), torch.Stream("sim")

    def use_and_free(record):
        with side:
            x = ones()
        main.wait_stream(side)
        x.sum()
        if record:
            x.record_stream(main)

    use_and_free(record=True)
    use_and_free(record=False)
    with side, pytest.raises(RuntimeError, match=r"RACE.*may still be reading"):
        ones()


def test_a_download_holds_junk_until_the_host_waits():
    host = ones().to("cpu", non_blocking=True)
    assert host.tolist() == [77] * 4
    torch.accelerator.current_stream().record_event().synchronize()
    assert host.tolist() == [1] * 4


def test_changing_a_pinned_buffer_during_its_upload_is_a_race():
    host = torch.ones(4).pin_memory()
    host.to("sim", non_blocking=True)
    torch.accelerator.synchronize()
    host += 1
    host.to("sim", non_blocking=True)
    host += 1
    with pytest.raises(RuntimeError, match="RACE: a pinned buffer"):
        torch.accelerator.synchronize()


def test_views_of_pinned_memory_are_pinned():
    host = torch.ones(1000).pin_memory()
    assert host[500:].is_pinned() and torch.from_numpy(host.numpy()[500:]).is_pinned()
    assert not host.clone().is_pinned()


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        pytest.param(lambda x: x.cpu(), 1, id="download"),
        pytest.param(lambda x: x.copy_(torch.ones(4)), 1, id="upload"),
        pytest.param(lambda x: x.sum().item(), 1, id="item"),
        pytest.param(lambda x: x[x > 0], 1, id="mask"),
        pytest.param(lambda x: torch.accelerator.synchronize(), 1, id="synchronize"),
        pytest.param(lambda x: 2 / x @ x, 0, id="kernels"),
        pytest.param(lambda x: x.to("cpu", non_blocking=True), 0, id="non_blocking"),
        pytest.param(lambda x: torch.Stream("sim").record_event().synchronize(), 0, id="event"),
    ],
)
def test_host_waits_are_counted(action, waits):
    x, before = ones(), host_waits()
    action(x)
    assert host_waits() - before == waits


def test_the_current_stream_is_per_thread_and_per_device():
    current = torch.accelerator.current_stream
    with configured(devices=2), torch.Stream("sim:0") as side, ThreadPoolExecutor() as pool:
        assert current(0) == side
        assert current(1).stream_id == pool.submit(current, 0).result().stream_id == 0


def test_running_out_of_memory():
    with configured(memory=torch.accelerator.memory_allocated() + 4096):
        held = torch.empty(1024, device="sim")
        with pytest.raises(torch.OutOfMemoryError):
            ones()
        del held
        ones()


def test_devices_do_not_mix():
    with configured(devices=2):
        assert torch.accelerator.device_count() == torch.sim.device_count() == 2
        for other in ("cpu", "sim:1"):
            with pytest.raises(RuntimeError, match="same device"):
                ones() + ones().to(other)
    with configured(devices=1), pytest.raises(RuntimeError, match="invalid device ordinal"):
        ones().to("sim:1")


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_without_float64(dtype):
    with configured(float64=False), pytest.raises(TypeError, match="float64"):
        ones().to(dtype)
    ones().to(dtype)


@pytest.mark.parametrize(
    "action",
    [lambda: torch.Stream("sim"), torch.ones(1).pin_memory, torch.accelerator.get_memory_info],
    ids=["stream", "pin_memory", "get_memory_info"],
)
def test_without_streams(action):
    with configured(streams=False), pytest.raises(NotImplementedError):
        action()
    action()


@pytest.mark.parametrize("keeps", [True, False])
def test_whether_moving_a_module_keeps_its_parameters(keeps):
    model = nn.Linear(1, 1)
    weight = model.weight
    with configured(keeps_parameters=keeps):
        assert (model.to("sim").weight is weight) == keeps


@pytest.mark.parametrize("keeps", [True, False])
def test_whether_the_infinity_norm_keeps_nan(keeps):
    x = torch.tensor([1, math.nan], device="sim")
    with configured(max_keeps_nan=keeps):
        norms = [torch.linalg.vector_norm(x, math.inf), *torch._foreach_norm([x], math.inf)]
        assert x.norm().isnan()
    assert [norm.isnan().item() for norm in norms] == [keeps, keeps]


def test_the_device_has_its_own_generator():
    def draw():
        return nn.functional.dropout(torch.rand(20, device="sim")).tolist()

    on_cpu, on_device = torch.get_rng_state(), torch.sim.get_rng_state()
    first = draw()
    assert draw() != first and torch.equal(torch.get_rng_state(), on_cpu)
    torch.sim.set_rng_state(on_device)
    assert draw() == first


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_agree_with_the_cpu(layer):
    model, x = layer(2, 3), torch.randn(4, 2, 2)

    def gradients(device):
        output, _ = model.to(device)(x.to(device))
        return torch.autograd.grad(output.square().sum(), list(model.parameters()))

    torch.testing.assert_close(gradients("sim"), gradients("cpu"), check_device=False)


def test_mixed_precision_training_from_a_loader_to_a_checkpoint():
    model = nn.Linear(4, 1).to("sim")
    optimizer, scaler = torch.optim.SGD(model.parameters(), foreach=True), torch.GradScaler("sim")
    for batch in DataLoader(torch.ones(4, 4), batch_size=2, num_workers=1, pin_memory=True):
        with torch.autocast("sim"):
            output = model(batch.to("sim", non_blocking=True))
        assert batch.is_pinned() and output.dtype == torch.float16
        scaler.scale(output.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**14  # Both steps overflowed.

    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file), model.state_dict())


TWO_RANKS = """
import datetime, torch, torch.distributed as dist

dist.init_process_group("cpu:gloo,sim:simccl", timeout=datetime.timedelta(seconds=60))
rank = dist.get_rank()
torch.accelerator.set_device_index(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to("sim"))
model(torch.full((1, 1), float(rank), device="sim")).backward()
weight = model.module.weight
assert weight.device.index == rank and weight.grad.item() == 0.5

weights = [None, None]
dist.all_gather_object(weights, weight.item())
assert weights[0] == weights[1]
dist.barrier()
dist.destroy_process_group()
"""


def test_two_ranks_average_their_gradients(tmp_path):
    (tmp_path / "job.py").write_text(TWO_RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", tmp_path / "job.py"]
    env = {**os.environ, **simulated_device.environment(devices=2), "GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
