"""Parquet through an MLP to Parquet: time, peak memory, and the cost of a resume. Linux only."""

import argparse
import os
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import OURS, fastest, race, report, same_arrays, verdict
from memory import in_a_new_process, peak_growth
from networks import mlp

import torchferry as ferry

FEATURES = [f"x{number}" for number in range(16)]
SMALL, LARGE = (16, 64, 64, 4), (16, 1024, 1024, 1024, 4)
GROUP_ROWS = 2**20  # pyarrow's default.


def write_rows(path, rows):
    random = np.random.default_rng(0)
    schema = pa.schema({"id": pa.int64()} | dict.fromkeys(FEATURES, pa.float32()))
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, rows, GROUP_ROWS):
            ids = np.arange(start, min(start + GROUP_ROWS, rows))
            columns = random.random((len(FEATURES), len(ids)), np.float32)
            writer.write_table(pa.table([ids, *columns], schema=schema))
    return path


def ours(model, source, out, **options):
    ferry.predict_table(model, ferry.read.table(source), inputs=FEATURES, out=out, **options)
    return out


@torch.inference_mode()
def by_hand(model, source, out, batch_size):
    width = model[-1].out_features
    schema = pa.schema({"id": pa.int64(), "output": pa.list_(pa.float32(), width)})
    with (
        pq.ParquetFile(source) as file,
        pq.ParquetWriter(out, schema, use_dictionary=False) as writer,
    ):
        for batch in file.iter_batches(65_536):
            x = torch.from_numpy(np.stack([batch[name].to_numpy() for name in FEATURES])).T
            y = torch.cat([model(part) for part in x.split(batch_size)])
            output = pa.FixedSizeListArray.from_arrays(y.numpy().ravel(), width)
            writer.write_batch(pa.record_batch([batch["id"], output], schema=schema))
    return out


def agree(*paths):
    first, second = map(pq.read_table, paths)
    assert first["id"].equals(second["id"])
    same_arrays(*(table["output"].combine_chunks().flatten() for table in (first, second)))


def speed(source, rows):
    model = mlp(*SMALL).eval()
    rivals = {OURS: partial(ours, model, source, source.with_name("ours.parquet"))}
    for size in (4096, 65_536):
        loop = partial(by_hand, model, source, source.with_name("hand.parquet"), size)
        rivals[f"pyarrow loop, batches of {size:,}"] = loop
    times = race(rivals, agree=agree, rounds=3)
    report(f"{rows:,} rows of Parquet through a small MLP", times, {fastest(times): 1.25})


def stop_before(number, model, source, out):
    """Run the job, and press Ctrl-C at the batch that holds this row. Return the rows done."""
    table = pq.read_table(source, filters=[("id", "=", number)])
    row = torch.tensor([table[name][0].as_py() for name in FEATURES])
    places = []

    def interrupt(_, inputs):
        places.extend((inputs[0] == row).all(1).nonzero())
        if places:
            raise KeyboardInterrupt

    with model.register_forward_pre_hook(interrupt), suppress(KeyboardInterrupt):
        ours(model, source, out, resume=True)
    assert not out.exists()
    return number - int(places[0])


def resuming(name, widths, source, rows, rounds=2):
    model = mlp(*widths).eval()
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        stopped = Path(folder, "stopped")
        done = stop_before(rows * 99 // 100, model, source, stopped / "out.parquet")
        copies = [shutil.copytree(stopped, f"{stopped}-{n}") for n in range(rounds + 1)]
        os.sync()  # So that no resume pays for writing its copy.
        rivals = {
            OURS: lambda: ours(model, source, Path(copies.pop(), "out.parquet"), resume=True),
            "the whole job": partial(ours, model, source, Path(folder, "whole.parquet")),
        }
        times = race(rivals, agree=agree, rounds=rounds)
    title = f"A resume with {1 - done / rows:.1%} of {rows:,} rows left, {name}"
    report(title, times, {"the whole job": 0.1})


def peak_of(source):
    return peak_growth(partial(ours, mlp(*SMALL).eval(), source, source.with_name("ours.parquet")))


def peaks(sources):
    print("\n### Peak memory, Parquet to Parquet\n")
    print("| rows | peak above the start | target |\n|---|---|---|")
    for rows, source in sources.items():
        peak = in_a_new_process(peak_of, source)
        print(f"| {rows:,} | {peak:.0f} MB | {verdict(peak, 500)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument(
        "--tenfold", action="store_true", help="also the peak at ten times the rows: 13 GB of files"
    )
    args = parser.parse_args()
    rows, few = args.rows, args.rows // 100
    sizes = [rows // 10, rows, *([rows * 10] if args.tenfold else [])]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        sources = {n: write_rows(Path(folder, f"{n}.parquet"), n) for n in [few, *sizes]}
        speed(sources[rows], rows)
        peaks({size: sources[size] for size in sizes})
        resuming("small MLP", SMALL, sources[rows], rows)
        resuming("large MLP", LARGE, sources[few], few)


if __name__ == "__main__":
    main()
