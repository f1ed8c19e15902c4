"""Parquet through an MLP to Parquet: time, the cost of keys, and peak memory. Linux only."""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import OURS, fastest, race, report, same_arrays, verdict
from memory import MB, in_a_new_process, peak_growth
from networks import mlp

import torchferry as ferry

FEATURES = [f"x{number}" for number in range(16)]
WIDTHS = (16, 64, 64, 4)
GROUP_ROWS = 2**20  # pyarrow's default.


def write_rows(path, rows, missing=0.0, group_rows=GROUP_ROWS):
    """A fraction `missing` of the rows lack their first value."""
    random = np.random.default_rng(0)
    schema = pa.schema({"id": pa.int64()} | dict.fromkeys(FEATURES, pa.float32()))
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, rows, group_rows):
            ids = np.arange(start, min(start + group_rows, rows))
            first, *others = random.random((len(FEATURES), len(ids)), np.float32)
            columns = [ids, pa.array(first, mask=first < missing), *others]
            writer.write_table(pa.table(columns, schema=schema))
    return path


def ours(model, source, out, **options):
    table = ferry.read.table(source)
    ferry.predict_table(model, table, inputs=FEATURES, out=out, progress=False, **options)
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
    model, out = mlp(*WIDTHS).eval(), source.with_name("keyed.parquet")

    def with_keys():
        for path in source.parent.glob(f"*{out.name}*"):
            path.unlink()
        return ours(model, source, out, resume=True)

    loops = {
        f"pyarrow loop, batches of {size:,}": partial(
            by_hand, model, source, source.with_name("hand.parquet"), size
        )
        for size in (4096, 65_536)
    }
    rivals = {
        OURS: partial(ours, model, source, source.with_name("ours.parquet")),
        "with resume=True": with_keys,
        "a rerun": partial(ours, model, source, source.with_name("again.parquet"), resume=True),
    }
    times = race(rivals | loops, agree=agree, rounds=5)
    report(f"{rows:,} rows of Parquet through a small MLP", times, {fastest(times, *loops): 1.2})
    added = (times["with resume=True"] - times[OURS]) / rows * 1e6
    print(f"\nKeys add {added:.2f} µs a row, {verdict(added, 0.5)}.")


def peak_of(source, options):
    warnings.filterwarnings("ignore", ".*rows failed")
    out = source.with_suffix(".out.parquet")
    return peak_growth(partial(ours, mlp(*WIDTHS).eval(), source, out, **options))


def peaks(clean, faulty):
    """Each maps two numbers of rows to a file."""
    few, many = clean
    print(f"\n### Peak memory above the start\n\n| | {few:,} rows | {many:,} | a row | target |")
    print("|---|---|---|---|---|")
    for name, sources, options in [
        ("without resume", clean, {}),
        ("with resume=True", clean, {"resume": True}),
        ("a rerun", clean, {"resume": True}),
        ("1% of the rows fail", faulty, {"resume": True, "max_errors": 0.02}),
        ("a rerun of that", faulty, {"resume": True, "max_errors": 0.02}),
    ]:
        low, high = (in_a_new_process(peak_of, source, options) for source in sources.values())
        growth = (high - low) * MB / (many - few)
        figures = f"{low:.0f} MB | {high:.0f} MB | {growth:.0f} bytes"
        print(f"| {name} | {figures} | {verdict(growth, 64)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory(dir=".") as folder:
        clean, faulty = (
            {
                n: write_rows(Path(folder, f"{n}-{missing}.parquet"), n, missing)
                for n in (rows // 10, rows)
            }
            for missing in (0, 0.01)
        )
        speed(clean[rows], rows)
        peaks(clean, faulty)


if __name__ == "__main__":
    main()
