"""Train a small network on handwritten digits, then predict, time and draw the held-out ones.

It ends by scoring them again as a folder of image files, one of them damaged, into a CSV.
"""

import argparse
import statistics
import timeit
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=100, help="the most to train for")
parser.add_argument("--timed-rows", type=int, default=100_000)
parser.add_argument("--picture", type=Path, default="runs/digits.png")
parser.add_argument("--scans", type=Path, default="runs/digit_scans", help="a folder to write")
parser.add_argument("--table", type=Path, default="runs/digits.csv")
args = parser.parse_args()

x, y = load_digits(return_X_y=True)
x = (x / 16).astype(np.float32)
x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, stratify=y, random_state=0)
x, x_valid, y, y_valid = train_test_split(x, y, test_size=0.2, stratify=y, random_state=0)

ferry.rng.seed(0)
model = nn.Sequential(
    nn.Linear(64, 128),
    nn.ReLU(),
    nn.Dropout(0.2),
    nn.Linear(128, 128),
    nn.ReLU(),
    nn.Linear(128, 10),
)
state = ferry.fit(
    model,
    (x, y),
    loss=F.cross_entropy,
    optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3),
    epochs=args.epochs,
    valid=(x_valid, y_valid),
    callbacks=[ferry.callbacks.EarlyStopping(patience=10)],
)
guesses = ferry.predict(model, x_test).argmax(1)
print(f"Trained for {state.epoch} epochs.")
print(f"Accuracy on {len(y_test)} held-out digits: {(guesses == y_test).mean():.1%}")


@torch.no_grad()
def plain_loop(model, rows):
    model.eval()
    device = next(model.parameters()).device
    loader = DataLoader(TensorDataset(torch.from_numpy(rows)), batch_size=256)
    return torch.cat([model(batch.to(device)).cpu() for (batch,) in loader]).numpy()


def rows_per_second(predict, rows):
    seconds = timeit.repeat(lambda: predict(model, rows), number=1, repeat=5)
    return len(rows) / statistics.median(seconds)


# The held-out rows are too few to time, so they are repeated. The check warms up both sides.
rows = np.resize(x_test, (args.timed_rows, 64))
np.testing.assert_allclose(ferry.predict(model, rows), plain_loop(model, rows), atol=1e-4)
print(f"Predicting {len(rows):,} rows, with equal results:")
print(f"  ferry.predict                {rows_per_second(ferry.predict, rows):12,.0f} rows/s")
print(f"  DataLoader, batches of 256   {rows_per_second(plain_loop, rows):12,.0f} rows/s")

titles = [str(g) if g == t else f"{g} (is {t})" for g, t in zip(guesses, y_test, strict=True)]
figure = plt.figure(figsize=(10, 3.8), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=(4, 3))
left.suptitle("held-out digits and their predictions", fontsize="medium")
ferry.plot.batch((x_test.reshape(-1, 8, 8), titles), items=18, cols=6, figure=left)
ferry.plot.history(state.history, figure=right)
args.picture.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(args.picture, dpi=90)
plt.close(figure)
print(f"Saved {args.picture}")

args.scans.mkdir(parents=True, exist_ok=True)
for row, (pixels, digit) in enumerate(zip(x_test, y_test, strict=True)):
    scan = Image.fromarray((pixels.reshape(8, 8) * 255).round().astype(np.uint8))
    scan.save(args.scans / f"{row:03}-is-{digit}.png")
damaged = args.scans / f"002-is-{y_test[2]}.png"
damaged.write_bytes(damaged.read_bytes()[:60])


def read_digits(images):
    confidence, digit = model(images[:, 0].flatten(1) / 255).softmax(1).max(1)
    return {"digit": digit, "confidence": confidence}


print(f"\nScoring the images in {args.scans}, one of them damaged:", flush=True)
scans = ferry.read.images(args.scans)
ferry.predict_table(read_digits, scans, out=args.table, max_errors=1)
print(f"Saved {args.table}, which begins:")
print(*args.table.read_text("utf-8").splitlines()[:6], sep="\n")
