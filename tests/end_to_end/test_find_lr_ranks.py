"""`find_lr` under a real torchrun launch on loopback. The ranks run this file."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import torchferry as ferry


def script(searches, dropout):
    ferry.rng.seed(0)
    x, model = torch.randn(300, 4), nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout))
    loader = ferry.Batches((x, x.repeat(1, 2)), 31, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    options = {"loss": nn.MSELoss(), "optimizer": optimizer, "device": "cpu"}
    span = {"start": 1e-4, "end": 1e4, "steps": 50}
    found = ferry.find_lr(model, loader, **span, **options) if searches else None
    ferry.fit(model, loader, steps=12, **options)
    return found, model[0].weight


def test_ranks_see_the_losses_of_one_process_and_are_left_as_they_were(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", __file__, str(tmp_path)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=250)
    assert run.returncode == 0, run.stderr
    alone = script(True, 0.0)[0]
    assert alone.suggestion and len(alone.losses) < 50
    for rank in range(2):
        suggestion, losses = torch.load(tmp_path / str(rank))
        assert (suggestion, losses) == (alone.suggestion, pytest.approx(alone.losses, rel=1e-3))


if __name__ == "__main__":
    assert torch.equal(script(True, 0.2)[1], script(False, 0.2)[1])
    found = script(True, 0.0)[0]
    torch.save((found.suggestion, found.losses), os.path.join(sys.argv[1], os.environ["RANK"]))
