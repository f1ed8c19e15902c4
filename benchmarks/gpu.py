"""`predict` and `fit` from host arrays, against the same model on data that is on the device."""

import copy
import sys

import numpy as np
import torch
from harness import OURS, race, report
from networks import mlp, resnet
from torch.nn.functional import cross_entropy

import torchferry as ferry

DEVICE = ferry.default_device()
IS_SIMULATED = DEVICE.type == "sim"
ROUNDS = 1 if IS_SIMULATED else 5


def device_name():
    if IS_SIMULATED:
        return "the simulated device, whose times mean nothing"
    module = torch.get_device_module(DEVICE)
    return module.get_device_name() if hasattr(module, "get_device_name") else DEVICE.type


def agree(ours, theirs):
    ours, theirs = ferry.to_numpy((ours, theirs))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.05 * np.abs(theirs).max())


def show(title, times, rows, targets=None):
    report(f"{title}, on {device_name()}", times, targets)
    print(f"\n{rows / times[OURS]:,.0f} rows a second.")


def predicting(title, model, x, sizes, call, autocast=None, target=None):
    model.to(DEVICE).eval()
    host = torch.from_numpy(x)
    resident = host.to(DEVICE)
    precision = torch.autocast(DEVICE.type, autocast, enabled=autocast is not None)

    @torch.inference_mode()
    @precision
    def on_device(size):
        result = torch.cat([call(model, part) for part in resident.split(size)])
        torch.accelerator.synchronize()
        return result

    @torch.inference_mode()
    @precision
    def plain_loop():
        return torch.cat([call(model, part.to(DEVICE)).cpu() for part in host.split(sizes[-1])])

    def ours():
        return ferry.predict(model, x, call=call, autocast=autocast, progress=False)

    loops = {f"on the device, {size} rows": lambda size=size: on_device(size) for size in sizes}
    times = race({OURS: ours, "plain loop": plain_loop, **loops}, agree=agree, rounds=ROUNDS)
    show(title, times, len(x), target and {min(loops, key=times.get): target})


def training(title, original, x, y, size, call, autocast=None):
    host = torch.from_numpy(x), torch.from_numpy(y)
    resident = ferry.to_device(host, DEVICE)
    original.to(DEVICE).train()

    def start():
        model = copy.deepcopy(original)
        return model, torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def ours():
        model, optimizer = start()
        options = {"batch_size": size, "shuffle": False, "autocast": autocast, "progress": False}
        ferry.fit(
            model, (x, y), loss=cross_entropy, optimizer=optimizer, epochs=1, call=call, **options
        )
        return [*model.parameters()][-2].detach().cpu()

    def loop(inputs, targets):
        model, optimizer = start()
        for batch, target in zip(inputs.split(size), targets.split(size), strict=True):
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
                loss = cross_entropy(call(model, batch.to(DEVICE)), target.to(DEVICE))
            loss.backward()
            optimizer.step()
        return [*model.parameters()][-2].detach().cpu()

    rivals = {
        OURS: ours,
        "plain loop": lambda: loop(*host),
        "on the device": lambda: loop(*resident),
    }
    show(title, race(rivals, agree=agree, rounds=ROUNDS), len(x))


def main():
    if DEVICE.type == "cpu":
        sys.exit("These benchmarks need an accelerator, and a build of torch for it.")
    random = np.random.default_rng(0)
    shape, count = ((8, 3, 32, 32), 2_000) if IS_SIMULATED else ((8192, 3, 224, 224), 8_000_000)
    images, rows = random.integers(0, 256, shape, np.uint8), random.random((count, 32), np.float32)
    labels = random.integers(0, 10, count)

    def scaled(model, pixels):
        return model(pixels / 255)

    def plain(model, features):
        return model(features)

    for name, autocast in {"float32": None, "bfloat16": torch.bfloat16}.items():
        title = f"predict, ResNet-50 from uint8, {name}"
        predicting(title, resnet(50), images, (128, 256, 512), scaled, autocast, round(1 / 0.9, 2))
    predicting("predict, MLP 32-128-128-10", mlp(), rows, (2**16, 2**20), plain)
    some = images[:2048], labels[: len(images[:2048])]
    training("fit, ResNet-50 from uint8, bfloat16", resnet(50), *some, 128, scaled, torch.bfloat16)
    training("fit, MLP 32-128-128-10", mlp(), rows[:32_000], labels[:32_000], 64, plain)


if __name__ == "__main__":
    main()
