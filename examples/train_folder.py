"""Train a classifier from a folder that has a subfolder of images for each class."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", nargs="?", help="by default, digits are written under runs/")
parser.add_argument("valid", nargs="?", help="held-out images of the same classes")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--digits", type=int, default=1797, help="how many of them to write")
args = parser.parse_args()

if args.train is None:
    args.train, args.valid = "runs/digit_images/train", "runs/digit_images/valid"
    digits = load_digits()
    for row, pixels in enumerate(digits.images[: args.digits]):
        folder = Path(args.train if row % 5 else args.valid, str(digits.target[row]))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype("uint8")).save(folder / f"{row}.png")
elif args.valid is None:
    parser.error("give a folder of held-out images too")

train = ferry.read.images(args.train, size=(16, 16), labels=True)
valid = ferry.read.images(args.valid, size=(16, 16), labels=train.classes)

ferry.rng.seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 16, 4, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(784, len(train.classes))
)
state = ferry.fit(
    model,
    train,
    call=lambda model, images: model(images / 255),  # They reach the device as uint8.
    loss=F.cross_entropy,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
    epochs=args.epochs,
    valid=valid,
    metrics={"accuracy": lambda logits, labels: (logits.argmax(1) == labels).float().mean()},
)
print(f"Accuracy on {len(valid)} held-out images: {state.history[-1]['valid_accuracy']:.1%}")
