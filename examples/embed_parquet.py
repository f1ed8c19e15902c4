"""Embed a Parquet text column to a .npy file. If the job is killed, run it again to finish it."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parquet", nargs="?", type=Path, help="by default, Python's built-in help")
parser.add_argument("--column", default="text")
parser.add_argument("--out", type=Path, default="runs/embeddings.npy")
parser.add_argument("--read-rows", type=int, default=4096, help="rows in each record batch")
args = parser.parse_args()

if args.parquet is None:
    args.parquet = Path("runs/paragraphs.parquet")
    args.parquet.parent.mkdir(exist_ok=True)
    paragraphs = [paragraph for topic in topics.values() for paragraph in topic.split("\n\n")]
    pq.write_table(pa.table({args.column: paragraphs}), args.parquet)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)


def tokenize(records):
    texts = records[args.column].to_pylist()
    return tokenizer(texts, padding=True, truncation=True, max_length=256)


def embed(**tokens):
    """The mean of the tokens' vectors, without the padding, scaled to length 1."""
    vectors = model(**tokens).last_hidden_state
    return F.normalize((vectors * tokens["attention_mask"][..., None]).sum(1))


with pq.ParquetFile(args.parquet) as file:
    records = file.iter_batches(args.read_rows, columns=[args.column])
    embeddings = ferry.predict(
        embed, records, prepare=tokenize, device="auto", out=args.out, resume=True
    )
print(f"{args.out} holds {len(embeddings):,} embeddings of {embeddings.shape[1]} numbers.")
