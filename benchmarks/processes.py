"""Two ranks on loopback: `fit` against a hand-written DDP loop, and `predict` against one rank."""

import os
import subprocess
import sys

import numpy as np
import torch
from harness import OURS, race, report, verdict
from networks import mlp, resnet
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

import torchferry as ferry
from torchferry import dist


def training(title, widths, rows):
    torch.manual_seed(0)
    x, y = torch.randn(rows, widths[0]), torch.randint(10, (rows,))

    def ours():
        model = mlp(*widths)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        ferry.fit(
            model,
            (x, y),
            loss=cross_entropy,
            optimizer=optimizer,
            epochs=1,
            batch_size=128,
            shuffle=False,
        )
        return parameters_to_vector(model.parameters()).detach()

    def by_hand(**options):
        model = DistributedDataParallel(mlp(*widths), **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for index in torch.arange(rows).view(-1, 2, 64)[:, dist.rank()]:
            optimizer.zero_grad()
            cross_entropy(model(x[index]), y[index]).backward()
            optimizer.step()
        return parameters_to_vector(model.parameters()).detach()

    rivals = {
        OURS: ours,
        "hand-written DDP loop": by_hand,
        "the same with find_unused_parameters": lambda: by_hand(find_unused_parameters=True),
    }
    times = race(rivals, rounds=15)
    if dist.is_main():
        per_step = {name: seconds * 128 / rows for name, seconds in times.items()}
        report(f"A fit step on 2 ranks: {title}", per_step, {"hand-written DDP loop": 1.15})


def predicting():
    model, images = resnet(18), np.random.default_rng(0).random((96, 3, 224, 224), np.float32)

    def alone():
        result = ferry.predict(model, images) if dist.is_main() else None
        return dist.gather(result)

    times = race(
        {OURS: lambda: ferry.predict(model, images, distributed=True), "one rank": alone}, rounds=3
    )
    if dist.is_main():
        report("predict on 2 ranks of one thread: ResNet-18, 96 images", times)
        speed_up = times["one rank"] / times[OURS]
        print(
            f"\n{speed_up:.2f} times as fast; time ratio {verdict(1 / speed_up, round(1 / 1.7, 3))}"
        )


def main():
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [*launcher, "--nproc-per-node=2", __file__], env=os.environ | settings, check=True
    )


if __name__ == "__main__" and dist.world_size() == 1:
    main()
elif __name__ == "__main__":
    dist.init(timeout=300)
    training("MLP 32-128-128-10", (32, 128, 128, 10), 64_000)
    training("MLP 512-1024-1024-10", (512, 1024, 1024, 10), 6_400)
    predicting()
