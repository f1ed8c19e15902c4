"""Find the passages in a folder of documents that best answer a question.

The index is brought up to date first, which embeds only the passages that are new.
"""

import argparse
import textwrap

import numpy as np

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="PDF, Word, HTML, Markdown and text files")
parser.add_argument("question")
parser.add_argument("--index", default="runs/index.parquet")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--top", type=int, default=3)
args = parser.parse_args()

embed = ferry.tasks.Embed(args.model)
passages = ferry.read.documents(args.folder, chunk=1000)
index = ferry.predict_table(
    embed, passages, out=args.index, resume=True, max_errors=0.1, device="auto"
).to_arrow()
index = index.filter(index["error"].is_null())

vectors = np.stack(index["output"].to_numpy())
(question,) = ferry.predict(embed, [args.question])
scores = vectors @ question / np.linalg.norm(vectors, axis=1)  # In the order of their cosines.
best = index.take(np.argsort(-scores)[: args.top]).to_pylist()
for row in best:
    page = f", page {row['page']}" if row["page"] else ""
    print(f"{row['path']}{page}\n    {textwrap.shorten(row['text'], 200)}")
