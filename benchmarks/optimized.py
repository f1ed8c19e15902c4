"""Optimized MiniLM and ResNet-50 against their usual runners, and OpenVINO driven by hand."""

import os
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from embedding import NAME, embed, paragraphs
from harness import OURS, duration, fastest, race, report, verdict
from networks import Logits
from PIL import Image
from sentence_transformers import SentenceTransformer
from sklearn.datasets import load_sample_images
from transformers import AutoImageProcessor, AutoModelForImageClassification

import torchferry as ferry

# Both send telemetry unless they are told not to before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
import onnxruntime  # noqa: E402
import openvino  # noqa: E402

TOLERANCE = 0.03
HINTS = {"bfloat16": "bf16", "float16": "f16"}


def optimized(title, model, example, tolerance):
    """Print how long the search takes, and then the cache."""
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            start = time.perf_counter()
            fast = ferry.optimize_for_inference(
                model, example, backend="openvino", tolerance=tolerance, cache=cache, progress=False
            )
            seconds.append(time.perf_counter() - start)
    search, cached = seconds
    print(f"\n### Optimizing {title}\n\n{fast.report}\n")
    print(f"The search: {duration(search)}, {verdict(search, 30)}.")
    print(f"From the cache: {cached / search:.2f} of that, {verdict(cached / search, 0.25)}.")
    return fast


def by_hand(module, example, varying_axes, like):
    """The module in OpenVINO, in the float type that the optimized model `like` has."""
    shapes = [dict.fromkeys(varying_axes, torch.export.Dim.AUTO) for _ in example]
    converted = openvino.convert_model(torch.export.export(module, example, dynamic_shapes=shapes))
    precision = next((HINTS[step] for step in like.steps if step in HINTS), "f32")
    compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": precision})
    return lambda *arrays: compiled(list(arrays), share_inputs=True)[0]


def row_errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def agree(ours, theirs, tolerance):
    """Rows outside the example may move further than the tolerance, but not like a wrong graph."""
    assert row_errors(ours, theirs).max() < (5 * tolerance if tolerance else 1e-4)


class Embedder(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, ids, mask):
        return embed(self.network, {"input_ids": ids, "attention_mask": mask})


def sorted_loop(run, tokenizer, texts, tokens):
    encoded = tokenizer(texts, truncation=True, max_length=256).input_ids
    order = sorted(range(len(texts)), key=lambda row: len(encoded[row]), reverse=True)
    result = np.empty((len(texts), 384), np.float32)
    while order:
        size = tokens // len(encoded[order[0]])
        rows, order = order[:size], order[size:]
        batch = tokenizer.pad({"input_ids": [encoded[row] for row in rows]}, return_tensors="np")
        result[rows] = run(batch["input_ids"], batch["attention_mask"])
    return result


def minilm(tolerance, target):
    title = f"MiniLM, tolerance={tolerance}"
    model, texts = SentenceTransformer(NAME, device="cpu"), paragraphs(416)
    example, texts = texts[:16], texts[16:]
    fast = optimized(title, model, example, tolerance)
    ids = torch.ones(2, 9, dtype=torch.long)
    run = by_hand(Embedder(model[0].auto_model).eval(), (ids, ids.clone()), (0, 1), fast)
    loops = {
        f"OpenVINO, {tokens} tokens": partial(sorted_loop, run, model.tokenizer, texts, tokens)
        for tokens in (1024, 2048, 4096)
    }
    ours, encode = partial(ferry.predict, fast, texts, progress=False), partial(model.encode, texts)
    rivals = {OURS: ours, "SentenceTransformer.encode": encode, **loops}
    times = race(rivals, agree=partial(agree, tolerance=tolerance))
    targets = {"SentenceTransformer.encode": target, fastest(times, *loops): 1.05}
    report(f"{title}: 400 paragraphs", times, targets)
    print(f"\nLargest error outside the example: {row_errors(ours(), encode()).max():.2g}.")


def crops(name, count):
    """Random parts of scikit-learn's two photos, as the classifier takes them."""
    random, photos, parts = np.random.default_rng(0), load_sample_images().images, []
    for number in range(count):
        photo, side = photos[number % 2], random.integers(160, 420)
        top, left = (random.integers(size - side) for size in photo.shape[:2])
        parts.append(Image.fromarray(photo[top : top + side, left : left + side]))
    return AutoImageProcessor.from_pretrained(name)(parts, return_tensors="pt")["pixel_values"]


def in_onnx_runtime(model, example):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path, shapes = Path(folder, "model.onnx"), ({0: "rows"},)
        torch.onnx.export(
            model, (example,), path, input_names=["x"], dynamic_shapes=shapes, verbose=False
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, {"x": batch})[0]


def in_batches(run, images, size):
    return np.concatenate([run(images[i : i + size]) for i in range(0, len(images), size)])


def resnet50(tolerance, target):
    title, name = f"ResNet-50, tolerance={tolerance}", "microsoft/resnet-50"
    model = Logits(AutoModelForImageClassification.from_pretrained(name))
    pixels = crops(name, 8 + 128)
    example, others = pixels[:8], pixels[8:].numpy()
    fast, images = optimized(title, model, example, tolerance), others[:96]

    def at_each_size(runner, run):
        return {f"{runner}, {n} rows": partial(in_batches, run, images, n) for n in (1, 8)}

    onnx = at_each_size("ONNX Runtime", in_onnx_runtime(model, example))
    loops = at_each_size("OpenVINO", by_hand(model, (example,), (0,), fast))
    planned = {"a Predictor, which probes only once": partial(ferry.Predictor(fast), images)}
    rivals = {OURS: partial(ferry.predict, fast, images), **planned, **onnx, **loops}
    times = race(rivals, agree=partial(agree, tolerance=tolerance), rounds=5)
    targets = {fastest(times, *onnx): target, fastest(times, *loops): 1.05}
    report(f"{title}: {len(images)} images", times, targets)
    found, expected = (ferry.predict(net, others, progress=False) for net in (fast, model))
    changed = (found.argmax(1) != expected.argmax(1)).sum()
    print(f"\nLargest error outside the example: {row_errors(found, expected).max():.2g}.")
    print(f"Top classes changed: {changed} of {len(others)}.")


def main():
    minilm(None, 0.45)
    resnet50(None, 1.0)
    if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        minilm(TOLERANCE, 0.25)
        resnet50(TOLERANCE, 0.55)
    else:
        print("\nThis processor has no bfloat16, so a tolerance would change nothing.")


if __name__ == "__main__":
    main()
