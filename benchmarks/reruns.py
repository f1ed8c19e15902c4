"""Results that stay up to date: what a rerun saves, and what its keys cost a first run."""

import random
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from embedding import NAME, paragraphs
from harness import OURS, duration, race, report, same_arrays, verdict
from photos import crop_and_normalize, write_photos
from PIL import Image
from sentence_transformers import SentenceTransformer
from torch import nn

import torchferry as ferry


def distinct_paragraphs(count):
    """Sentences of Python's language reference, drawn in twos."""
    sentences = [sentence for text in paragraphs(1000) for sentence in text.split(". ")]
    draw = random.Random(0)
    return [". ".join(draw.sample(sentences, 2)) for _ in range(count)]


def write_texts(path, texts):
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), path)


def vectors_in(path):
    return np.stack(pq.read_table(path).columns[-1].to_numpy(zero_copy_only=False))


def embed(model, source, out, resume=True):
    table = ferry.read.table(source)
    ferry.predict_table(model, table, inputs="text", out=out, resume=resume, progress=False)
    return out


def embed_with_datasets(model, source, out):
    """`map` caches its result, so it does no work while the file is unchanged."""
    dataset = datasets.Dataset.from_parquet(str(source), cache_dir=source.parent / "cache")
    mapped = dataset.map(lambda batch: {"output": model.encode(batch["text"])}, batched=True)
    mapped.to_parquet(out)
    return out


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def changed_texts(model, folder, count=20_000):
    texts, source = distinct_paragraphs(count), folder / "texts.parquet"
    runs = {
        OURS: partial(embed, model, source, folder / "ours.parquet"),
        "datasets.map": partial(embed_with_datasets, model, source, folder / "theirs.parquet"),
    }
    write_texts(source, texts)
    first = {name: seconds_of(run) for name, run in runs.items()}
    for row in random.Random(0).sample(range(count), count // 100):
        texts[row] += " Corrected."
    write_texts(source, texts)
    again = {name: seconds_of(run) for name, run in reversed(runs.items())}
    same_arrays(*(vectors_in(folder / f"{name}.parquet") for name in ("ours", "theirs")))
    again |= {f"the first run of {name}": seconds for name, seconds in first.items()}
    title = f"Embedding {count:,} paragraphs again, after 1% changed"
    report(title, again, {f"the first run of {OURS}": 0.03})


def cost_of_keys(model, folder, count=2000):
    source = folder / "few.parquet"
    write_texts(source, distinct_paragraphs(count))

    def afresh(resume):
        return embed(model, source, Path(tempfile.mkdtemp(dir=folder), "out.parquet"), resume)

    rivals = {OURS: partial(afresh, True), "without resume": partial(afresh, False)}
    times = race(rivals, agree=lambda *paths: same_arrays(*map(vectors_in, paths)), rounds=3)
    report(f"MiniLM over {count:,} paragraphs, with keys", times, {"without resume": 1.02})


def unchanged_photos(folder, count=10_000):
    """Decoding is counted in Pillow, since a counter in `transform` would be part of the job."""
    photos, model = folder / "photos", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    photos.mkdir()
    write_photos(photos, (500, 375), 2)
    for number in range(2, count):  # Bytes after its end make each file differ.
        with open(
            shutil.copy(photos / f"00{number % 2}.jpg", photos / f"p{number}.jpg"), "ab"
        ) as f:
            f.write(str(number).encode())
    decoded, decoder = [], Image._getdecoder
    Image._getdecoder = lambda *arguments: decoded.append(1) or decoder(*arguments)

    def label():
        decoded.clear()
        files = ferry.read.images(photos, size=256, transform=crop_and_normalize)
        ferry.predict_table(
            model, files, out=folder / "labels.parquet", resume=True, progress=False
        )

    print(
        f"\n### The mean colour of {count:,} photos, twice\n\n| | time | decoded |\n|---|---|---|"
    )
    for name in ("first run", "rerun"):
        print(f"| {name} | {duration(seconds_of(label))} | {len(decoded):,} |", flush=True)
    print(f"\nA rerun checks 2 rows. Decoded {verdict(len(decoded), 2)}.")


def main():
    datasets.disable_progress_bars()
    model = SentenceTransformer(NAME, device="cpu")
    model.encode(paragraphs(32))
    with tempfile.TemporaryDirectory(dir=".") as folder:
        cost_of_keys(model, Path(folder))
        changed_texts(model, Path(folder))
        unchanged_photos(Path(folder))


if __name__ == "__main__":
    main()
