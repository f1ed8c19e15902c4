"""Two ranks on the accelerator: each on its own device if there are two, and else sharing one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import simulated_device
import torch
from jobs import columns, train
from torch import nn

import torchferry as ferry


def fitted(device, wrap=False):
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    wrapped = nn.parallel.DistributedDataParallel(model.to(device)) if wrap else model
    options = {"epochs": 2, "batch_size": 4, "valid": columns(5), "device": device}
    state = ferry.fit(
        wrapped, columns(13), loss=nn.CrossEntropyLoss(), optimizer=optimizer, **options
    )
    scores = ferry.predict(model, columns(7)[0], distributed=True)
    return ferry.to_cpu(model.state_dict()), state.history, torch.from_numpy(scores)


def on_each_rank(folder):
    ferry.dist.init(timeout=60)
    where = ferry.dist.gather([str(ferry.default_device())])
    result = fitted("auto")
    wanted, _ = train(folder / "whole", steps=6, device="auto")
    for stop in (2, 6):
        found, _ = train(folder / "parts", steps=stop, device="auto")
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    if ferry.dist.is_main():
        torch.save((where, str(torch.distributed.get_backend()), result), folder / "found.pt")


def launch(folder, **variables):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", __file__, folder]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(Path(__file__).parents[1]), environment.get("PYTHONPATH", "")]
    )
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    where, backend, result = torch.load(folder / "found.pt")
    torch.testing.assert_close(result, fitted("cpu"), rtol=1e-4, atol=1e-5)
    return where, backend


def test_two_ranks_with_one_device(device, tmp_path):
    where, backend = launch(tmp_path, CUDA_VISIBLE_DEVICES="0", ZE_AFFINITY_MASK="0")
    assert (where, backend) == (["cuda:0" if device.type == "cuda" else "cpu"] * 2, "gloo")


def test_two_ranks_with_a_device_each(device, tmp_path):
    if device.type != "sim" and torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    variables = simulated_device.environment(devices=2) if device.type == "sim" else {}
    where, backend = launch(tmp_path, **variables)
    assert where == [f"{device.type}:0", f"{device.type}:1"]
    assert backend.startswith(f"cpu:gloo,{device.type}:")


@pytest.mark.cuda
def test_a_group_of_nccl_alone_is_adopted(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    wanted = fitted("cpu")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        torch.testing.assert_close(fitted(device, wrap=True), wanted, rtol=1e-4, atol=1e-5)
    finally:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]))
