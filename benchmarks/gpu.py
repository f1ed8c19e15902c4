"""`predict` from host arrays, against the same model on resident data and against the link."""

import sys

import numpy as np
import torch
from harness import OURS, race, report
from networks import mlp, resnet

import torchferry as ferry


def compare(title, model, x, sizes, call):
    model.cuda().eval()
    resident, pinned = torch.from_numpy(x).cuda(), torch.from_numpy(x).pin_memory()

    @torch.inference_mode()
    def on_device(size):
        result = torch.cat([call(model, part) for part in resident.split(size)])
        torch.cuda.synchronize()
        return result

    @torch.inference_mode()
    def plain_loop():
        parts = torch.from_numpy(x).split(sizes[-1])
        return torch.cat([call(model, part.cuda()).cpu() for part in parts])

    def agree(ours, theirs):
        np.testing.assert_allclose(ours, theirs.cpu(), rtol=1e-2, atol=1e-2 * np.abs(ours).max())

    def link():
        resident.copy_(pinned, non_blocking=True)
        torch.cuda.synchronize()

    loops = {f"on the device, {size} rows": lambda size=size: on_device(size) for size in sizes}
    rivals = {OURS: lambda: ferry.predict(model, x, call=call), "plain loop": plain_loop, **loops}
    times = race(rivals, agree=agree) | race({"the link alone": link})
    limit = max((min(loops, key=times.get), "the link alone"), key=times.get)
    report(f"{title}, on {torch.cuda.get_device_name()}", times, {limit: round(1 / 0.9, 2)})


def main():
    if not torch.cuda.is_available():
        sys.exit("These benchmarks need a CUDA device and a CUDA build of torch.")
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (8192, 3, 224, 224), np.uint8)
    compare("ResNet-50 from uint8", resnet(50), images, (64, 128, 256), lambda net, x: net(x / 255))
    rows = random.random((8_000_000, 32), np.float32)
    compare("MLP 32-128-128-10", mlp(), rows, (2**16, 2**18, 2**20), lambda net, x: net(x))


if __name__ == "__main__":
    main()
