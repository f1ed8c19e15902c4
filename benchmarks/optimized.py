"""An optimized ResNet-18 against ONNX Runtime, with compile time apart from run time."""

import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import OURS, duration, fastest, race, report, same_arrays
from networks import resnet

import torchferry as ferry

IMAGES = 48


def onnx_session(model, example, folder):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read when the library loads.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    path = Path(folder, "model.onnx")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        shapes = ({0: "rows"},)
        torch.onnx.export(
            model, (example,), path, input_names=["x"], dynamic_shapes=shapes, verbose=False
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def timed(title, work):
    start = time.perf_counter()
    result = work()
    print(f"| {title} | {duration(time.perf_counter() - start)} |", flush=True)
    return result


def set_up(images, folder):
    """Build the rivals, each a function of one batch, and print how long that takes."""
    model, example = resnet(18), torch.from_numpy(images[:4])
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder  # An empty cache, as on a first run.
    optimize = partial(ferry.optimize_for_inference, model, example)
    print("\n### Setting up ResNet-18\n\n| | time |\n|---|---|")
    fast = timed("optimize_for_inference, empty cache", optimize)
    timed("optimize_for_inference, again", optimize)
    uncompiled = timed("optimize_for_inference(compile=False)", partial(optimize, compile=False))
    session = timed("ONNX export and session", partial(onnx_session, model, example, folder))
    print(f"\nKept: {', '.join(fast.steps)}.\nWith compile=False: {', '.join(uncompiled.steps)}.")
    return model, fast, uncompiled, lambda batch: session.run(None, {"x": batch})[0]


def in_batches(run, images, size):
    return np.concatenate([run(images[i : i + size]) for i in range(0, len(images), size)])


def measure(images, model, fast, uncompiled, onnx):
    agree = partial(same_arrays, tolerance=1e-5)
    rivals = {
        OURS: partial(ferry.predict, fast, images),
        "torchferry, compile=False": partial(ferry.predict, uncompiled, images),
        "torchferry, not optimized": partial(ferry.predict, model, images),
    }
    theirs = {
        f"ONNX Runtime, batches of {n}": partial(in_batches, onnx, images, n) for n in (4, 16)
    }
    times = race(rivals | theirs, agree=agree, rounds=5)
    report(f"ResNet-18, {len(images)} images of 224 px", times, {fastest(times, *theirs): 1.15})

    one = torch.from_numpy(images[:1])
    rivals = {
        OURS: partial(fast, one),
        "torchferry, compile=False": partial(uncompiled, one),
        "eager": partial(torch.no_grad()(model), one),
        "ONNX Runtime": partial(onnx, images[:1]),
    }
    report("ResNet-18, one image", race(rivals, agree=agree, calls=8), {"ONNX Runtime": 1.15})


def main():
    images = np.random.default_rng(0).standard_normal((IMAGES, 3, 224, 224), dtype=np.float32)
    with tempfile.TemporaryDirectory() as folder:
        measure(images, *set_up(images, folder))


if __name__ == "__main__":
    main()
