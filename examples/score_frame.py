"""Score the rows of a Polars frame, and keep each row's id beside its score."""

import argparse
from pathlib import Path

import polars as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_wine
from torch import nn

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--out", type=Path, default="runs/scores.parquet")
args = parser.parse_args()

wine = load_wine()
features = wine.feature_names
frame = pl.DataFrame(wine.data, schema=features).with_columns(
    id=pl.format("wine-{}", pl.int_range(pl.len())), cultivar=wine.target
)
frame = frame.sample(fraction=1, shuffle=True, seed=0)
known, new = frame[:120], frame[120:].drop("cultivar")

ferry.rng.seed(0)
model = nn.Sequential(nn.BatchNorm1d(len(features), momentum=None), nn.Linear(len(features), 3))
ferry.fit(
    model,
    (known[features], known["cultivar"]),
    loss=F.cross_entropy,
    optimizer=torch.optim.Adam(model.parameters(), lr=0.02),
    epochs=args.epochs,
)

# With has_label, only the first item feeds the model. The rest comes back beside the output.
chances, ids = ferry.predict(
    lambda x: model(x).softmax(1), (new[features], new["id"]), has_label=True
)
scores = pl.DataFrame({"id": ids, "cultivar": chances.argmax(1), "confidence": chances.max(1)})

args.out.parent.mkdir(parents=True, exist_ok=True)
scores.write_parquet(args.out)
print(scores.head())
print(f"Saved {len(scores)} scores to {args.out}")
