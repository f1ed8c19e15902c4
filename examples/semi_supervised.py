"""Learn digits from a few labels, with a consistency loss over a second, unlabelled loader."""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--labels", type=int, default=50)
parser.add_argument("--epochs", type=int, default=500)
parser.add_argument("--weight", type=float, default=5.0, help="0 ignores the unlabelled digits")
args = parser.parse_args()

x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")
x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, stratify=y, random_state=0)
x, x_unlabelled, y, _ = train_test_split(x, y, train_size=args.labels, stratify=y, random_state=0)

ferry.rng.seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
labelled = ferry.Batches((x, y), 25, shuffle=True)
unlabelled = ferry.cycle(ferry.Batches(x_unlabelled, 256, shuffle=True, device="auto"))


def noisy(images):
    return images + 0.3 * torch.randn_like(images)


def losses(images, labels):
    supervised = F.cross_entropy(model(noisy(images)), labels)
    # Noise should not change what the model takes a digit for, whether or not that is right.
    others = next(unlabelled)
    target = model(others).detach().softmax(1)
    consistency = F.kl_div(model(noisy(others)).log_softmax(1), target, reduction="batchmean")
    total = supervised + args.weight * consistency
    return {"loss": total, "supervised": supervised, "consistency": consistency}


def step(batch):
    return ferry.optimizer_step(optimizer, lambda: losses(*batch))


parts = {"model": model, "optimizer": optimizer, "unlabelled": unlabelled}
state = ferry.Recipe(step, labelled, device="auto", parts=parts).run(args.epochs)

accuracy = (ferry.predict(model, x_test).argmax(1) == y_test).mean()
print(", ".join(f"{name} {value:.3f}" for name, value in state.history[-1].items()))
print(f"Accuracy from {len(x)} labelled and {len(x_unlabelled)} unlabelled digits: {accuracy:.1%}")
