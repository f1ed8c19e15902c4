"""DistilBERT's sentiment of texts of mixed length, from CSV to Parquet, against its pipeline."""

import tempfile
from functools import partial
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from embedding import paragraphs
from harness import OURS, fastest, race, report, same_arrays
from transformers import pipeline

import torchferry as ferry

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROWS = 96


def agree(ours, theirs):
    assert ours["label"].to_pylist() == theirs["label"].to_pylist()
    same_arrays(ours["score"], theirs["score"])


def compare(folder):
    source, out = folder / "texts.csv", folder / "sentiment.parquet"
    texts = [text[:400] for text in paragraphs(ROWS)]
    pyarrow.csv.write_csv(pa.table({"id": range(ROWS), "text": texts}), source)
    pipe = partial(pipeline("sentiment-analysis", NAME, device="cpu"), truncation=True)

    classify = ferry.tasks.Classify(NAME)

    def ours(model=classify):
        return ferry.predict_table(
            model, ferry.read.table(source), inputs="text", out=out
        ).to_arrow()

    def by_pipeline(batch_size):
        table = pyarrow.csv.read_csv(source)
        results = pa.Table.from_pylist(pipe(table["text"].to_pylist(), batch_size=batch_size))
        pyarrow.parquet.write_table(results.add_column(0, "id", table["id"]), out)
        return pyarrow.parquet.read_table(out)

    def score(texts):
        return pa.Table.from_pylist(pipe(list(texts), batch_size=32)).to_pydict()

    def by_map():
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            rows = datasets.Dataset.from_csv(str(source), cache_dir=cache)
            # Given a fingerprint, it does not spend time on hashing the model.
            options = {"input_columns": "text", "remove_columns": "text", "new_fingerprint": "new"}
            rows.map(score, batched=True, **options).to_parquet(out)
        return pyarrow.parquet.read_table(out)

    pipelines = {f"pipeline, batches of {size}": partial(by_pipeline, size) for size in (1, 32)}
    rivals = {OURS: ours, "torchferry, given the pipeline": partial(ours, pipe)}
    rivals |= {**pipelines, "datasets.map, batches of 32": by_map}
    times = race(rivals, agree=agree, rounds=2)
    report(f"Sentiment of {ROWS} paragraphs", times, {fastest(times, *pipelines): 0.75})


def main():
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder))


if __name__ == "__main__":
    main()
