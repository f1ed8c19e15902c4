"""Find the digits in a scene with a tiny detector, whose output is one dict for each image."""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--scenes", type=int, default=200, help="how many to search")
args = parser.parse_args()

GRID, CELL, SIDE, EMPTY = 3, 12, 8, 10


def make_scenes(count, images, labels):
    """Put a digit somewhere in about a third of the cells of a grid."""
    scenes = np.zeros((count, 1, GRID * CELL, GRID * CELL), np.float32)
    classes = np.full((count, GRID, GRID), EMPTY)
    shifts = np.random.randint(CELL - SIDE + 1, size=(count, GRID, GRID, 2))
    for scene, row, col in np.argwhere(np.random.rand(count, GRID, GRID) < 1 / 3):
        pick = np.random.randint(len(images))
        left, top = shifts[scene, row, col] + (col * CELL, row * CELL)
        scenes[scene, 0, top : top + SIDE, left : left + SIDE] = images[pick] / 16
        classes[scene, row, col] = labels[pick]
    return scenes, (classes, shifts)


def loss(cells, target):
    classes, shifts = target
    errors = (cells[..., -2:] - shifts).square().mean(-1) * (classes != EMPTY)
    logits = cells[..., :-2].flatten(0, 2)
    return {"class": F.cross_entropy(logits, classes.flatten()), "box": errors.mean()}


def look(model, scenes):
    """For each cell: eleven logits, and where in it the digit starts."""
    return model(scenes).permute(0, 2, 3, 1)


def detect(model, scenes):
    return [decode(cells) for cells in look(model, scenes)]


def decode(cells):
    scores, labels = cells[..., :-2].softmax(-1).max(-1)
    found = labels != EMPTY
    corners = found.nonzero().flip(1) * CELL + cells[found][:, -2:]
    boxes = torch.cat([corners, corners + SIDE], 1)
    return {"boxes": boxes, "labels": labels[found], "scores": scores[found]}


ferry.rng.seed(0)
digits = load_digits()
train = make_scenes(1000, digits.images[:1400], digits.target[:1400])
scenes, truth = make_scenes(args.scenes, digits.images[1400:], digits.target[1400:])

model = nn.Sequential(
    nn.Conv2d(1, 32, 5, padding=2),
    nn.ReLU(),
    nn.MaxPool2d(3),
    nn.Conv2d(32, 128, CELL // 3, stride=CELL // 3),
    nn.ReLU(),
    nn.Conv2d(128, EMPTY + 3, 1),
)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
ferry.fit(
    model, train, call=look, loss=loss, optimizer=optimizer, epochs=args.epochs, batch_size=16
)

detections = ferry.predict(model, scenes, call=detect)

print(f"Found {sum(len(row['boxes']) for row in detections)} digits in {len(detections)} scenes.")
for number, row in enumerate(detections[:3]):
    for box, label, score in zip(row["boxes"], row["labels"], row["scores"], strict=True):
        print(f"scene {number}: {label} ({score:.0%}) at {box.round().astype(int).tolist()}")
