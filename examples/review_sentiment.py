"""Add a sentiment label and its score to each row of a table of reviews."""

import argparse

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("reviews", help="CSV, TSV, JSON Lines or Parquet: a file, a folder or a glob")
parser.add_argument("--column", default="text")
parser.add_argument("--out", default="runs/sentiment.parquet")
parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
args = parser.parse_args()

classify = ferry.tasks.Classify(args.model)
reviews = ferry.read.table(args.reviews)
ferry.predict_table(
    classify, reviews, inputs=args.column, out=args.out, resume=True, max_errors=10, device="auto"
)
print(f"Saved {args.out}")
