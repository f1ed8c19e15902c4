"""The jobs behind `samples/second-release`, which holds one of every stored format.

A release that changes a format adds a folder: `python tests/sample_jobs.py FOLDER`.
"""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from jobs import augmented_loader, columns, network
from stored_results import ROWS, Failing, any_values, everything
from torch import nn
from torch.nn.functional import cross_entropy

import torchferry as ferry
from torchferry import callbacks

X = np.arange(12, dtype=np.float32).reshape(6, 2)
TEXTS = [f"{'word ' * (1 + number % 5)}{number}" for number in range(20)]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "word", *map(str, range(20))]


def doubling(inputs=2):
    layer = nn.Linear(inputs, inputs, bias=False)
    layer.load_state_dict({"weight": 2 * torch.eye(inputs)})
    return layer


def lengths(texts):
    return {"length": torch.tensor([len(text) for text in texts])}


def brightness(pixels):
    return pixels.sum((1, 2, 3))


class Stopping(nn.Module):
    """Doubles its rows, and is interrupted once it has seen `budget` of them."""

    def __init__(self, budget=10**9):
        super().__init__()
        self.layer, self.counter = doubling(), Failing(budget, lambda rows: rows)

    def forward(self, rows):
        return self.layer(self.counter(rows))


def write_inputs():
    from PIL import Image

    table = pa.table({"id": [f"{number:03}" for number in range(20)], "text": TEXTS})
    pq.write_table(table, "texts.parquet", row_group_size=8)
    rows = "".join(f"{number:03},{text}\n" for number, text in enumerate(TEXTS))
    Path("texts.csv").write_text(f"id,text\n{rows}")
    os.mkdir("photos")
    for number in range(20):
        Image.new("RGB", (2, 2), (number, 0, 0)).save(f"photos/{number:02}.png")


def table_job(data, fn, out, **options):
    def run(budget=10**9):
        model = Failing(budget, fn)
        result = ferry.predict_table(model, data(), out=out, resume=True, batch_size=4, **options)
        return model, result

    return run


def array_job(data, fn, out):
    def run(budget=10**9):
        model = Failing(budget, fn)
        return model, ferry.predict(model, data(), out=out, resume=True, batch_size=4)

    return run


def module_job(budget=10**9):
    model, rows = Stopping(budget), np.arange(40, dtype=np.float32).reshape(20, 2)
    return model.counter, ferry.predict(model, rows, out="module.npy", resume=True, batch_size=4)


def frame():
    return pa.table({"id": range(20), "text": [None if n == 2 else t for n, t in enumerate(TEXTS)]})


def ragged_rows():
    return ferry.Ragged(ROWS), ferry.Ragged(ROWS).mask()


def batches():
    return iter(torch.arange(20.0).split(4))


UNFINISHED = {
    "module.npy": module_job,
    "tree": array_job(ragged_rows, everything, "tree"),
    "stream.npy": array_job(batches, lambda rows: 2 * rows, "stream.npy"),
    "frame.parquet": table_job(frame, lengths, "frame.parquet", inputs="text", max_errors=1),
    "from-csv.csv": table_job(
        lambda: ferry.read.table("texts.csv"), lengths, "from-csv.csv", inputs="text"
    ),
    "from-parquet.jsonl": table_job(
        lambda: ferry.read.table("texts.parquet"), lengths, "from-parquet.jsonl", inputs="text"
    ),
    "photos.parquet": table_job(lambda: ferry.read.images("photos"), brightness, "photos.parquet"),
}

COMMAND = ["predict", "./classifier", "texts.csv", "task.csv", "--task", "text-classification"]
COMMAND += ["--inputs", "text", "--batch-size", "4"]
_INTERRUPTED_COMMAND = """
import sys, transformers
from torchferry._cli import main

forward, seen = transformers.BertForSequenceClassification.forward, []

def stopping(self, input_ids=None, attention_mask=None, token_type_ids=None, **named):
    seen.extend(input_ids)
    if len(seen) > 20:
        raise KeyboardInterrupt
    return forward(self, input_ids, attention_mask, token_type_ids, **named)

transformers.BertForSequenceClassification.forward = stopping
assert main(sys.argv[1:]) == 130
"""


def write_unfinished():
    import transformers

    for job in UNFINISHED.values():
        with contextlib.suppress(KeyboardInterrupt):
            job(budget=18)
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"intermediate_size": 4, "max_position_embeddings": 16, "initializer_range": 1.0}
    config = transformers.BertConfig(vocab_size=len(WORDS), **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained("classifier")
    vocab = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocab, model_max_length=16).save_pretrained("classifier")
    subprocess.run([sys.executable, "-c", _INTERRUPTED_COMMAND, *COMMAND], check=True)


def train(folder, *, epochs=3, extra=(), trainable_only=False):
    """A run with every built-in callback that a checkpoint holds."""
    ferry.rng.seed(0)
    model = network()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    watching = [
        callbacks.Schedule(scheduler, every="step"),
        callbacks.EMA(model, 0.9),
        callbacks.Average(window=3),
        callbacks.Metrics({"accuracy": lambda output, y: (output.argmax(1) == y).float().mean()}),
        callbacks.EarlyStopping(patience=9),
        callbacks.CSVLogger(Path(folder, "log.csv"), every_steps=1),
        callbacks.Checkpoint(
            folder, every_steps=1, keep=1, best="valid_loss", trainable_only=trainable_only
        ),
    ]
    if not trainable_only:
        watching.append(callbacks.Unfreeze(model[0], epoch=2))
    options = {"loss": cross_entropy, "optimizer": optimizer, "device": "cpu", "epochs": epochs}
    state = ferry.fit(
        model, augmented_loader(), valid=columns(8), callbacks=[*watching, *extra], **options
    )
    return model, state


class Crash:
    def on_batch_start(self, state):
        if state.steps_done == 7:
            raise ArithmeticError


def write_checkpoints():
    for folder, trainable_only in (("checkpoints", False), ("trainable-only", True)):
        with contextlib.suppress(ArithmeticError):
            train(folder, extra=[Crash()], trainable_only=trainable_only)
    model, state = train("whole")
    torch.save({"weights": model.state_dict(), "history": state.history}, "whole.pt")
    shutil.rmtree("whole")


def objects_to_pickle():
    from sentence_transformers import CrossEncoder

    from torchferry._optimize import with_steps

    convolution = nn.Conv2d(1, 1, 1, bias=False)
    convolution.weight.data.fill_(2)
    images = nn.Sequential(convolution, nn.BatchNorm2d(1, eps=1e-12))
    steps = ("channels-last", "folded batch norm")
    pairs = [("word 1", "word 2"), ("word", "3")]
    numbers = ferry.cycle([1, 2, 3])
    next(numbers)
    shuffled = ferry.Batches(torch.utils.data.Subset(range(6), range(6)), 4, shuffle=True, seed=1)
    list(shuffled)
    model = doubling()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    other = callbacks.Evaluate(count, [torch.ones(3)], prefix="other_")
    options = {"loss": nn.MSELoss(), "optimizer": optimizer, "epochs": 2, "callbacks": [other]}
    watching = [
        callbacks.Evaluate(count, [torch.ones(3)], prefix="other_"),
        callbacks.Average(),
        callbacks.EarlyStopping(patience=3),
        callbacks.EMA(model),
        callbacks.Schedule(torch.optim.lr_scheduler.StepLR(optimizer, 1), every="epoch"),
        callbacks.CSVLogger("log.csv"),
        callbacks.Checkpoint("run", best="valid_loss"),
    ]
    fields = ferry.Field("b", dtype="int64"), ferry.Field("c", default=None)
    return {
        "ragged": ferry.Ragged([[1, 2, 3], [4]], pad=-1),
        "chunks": ferry.Chunks([[0, 1], [2, 3, 4]]),
        "prepare_batch": ferry.prepare_batch(("a", fields[0]), fields[1]),
        "predictor": ferry.Predictor(doubling(), batch_size=4, dtype="float32"),
        "predictor-prepare": ferry.Predictor(
            doubling(), prepare=ferry.prepare_batch("x"), tensors=True
        ),
        "optimized": with_steps(images, torch.randn(3, 1, 4, 4), steps, None),
        "optimized-library": ferry.optimize_for_inference(
            CrossEncoder("./classifier", device="cpu"), pairs, compile=False
        ),
        "typed": ferry.typed.TensorImage(torch.ones(1, 2, 2), source="scan"),
        "batches": shuffled,
        "cycle": numbers,
        "prefetch": ferry.prefetch([X], "cpu"),
        "cached": ferry.CachedDataset([1, 2, 3], device=None),
        "rows": ferry.Rows(["a", "abc"], load=len),
        "state": ferry.fit(model, (X, X), **options),
        "callbacks": (model, optimizer, watching),
    }


def count(batch):
    return {"n": len(batch)}


def write(folder):
    os.mkdir(folder)
    os.chdir(folder)
    write_inputs()
    write_unfinished()
    write_checkpoints()
    ferry.predict(everything, ragged_rows(), out="result")
    ferry.predict(any_values, np.arange(12), out="result-of-values")
    ferry.io.save_array("array.h5", X)
    os.mkdir("pickles")
    for name, value in objects_to_pickle().items():
        Path(f"pickles/{name}.pkl").write_bytes(pickle.dumps(value, protocol=4))


if __name__ == "__main__":
    import sample_jobs  # So that pickles name this module, and not __main__.

    sample_jobs.write(sys.argv[1])
