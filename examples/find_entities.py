"""List the people, places and organizations that each row of a table of texts names."""

import argparse

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", help="CSV, TSV, JSON Lines or Parquet: a file, a folder or a glob")
parser.add_argument("--column", default="text")
parser.add_argument("--out", default="runs/entities.jsonl")
parser.add_argument("--model", default="dslim/bert-base-NER")
args = parser.parse_args()

find = ferry.tasks.Entities(args.model)
texts = ferry.read.table(args.texts)
ferry.predict_table(
    find, texts, inputs=args.column, out=args.out, resume=True, max_errors=10, device="auto"
)
print(f"Saved {args.out}")
