"""Reading text tables beside pyarrow, and the growth of time and memory with size. Linux only."""

import importlib
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics

import av
import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.json
from harness import OURS, duration, race, report, verdict
from memory import MB, peak_growth

import torchferry as ferry

ROWS, RATE = 400_000, 44_100


def numbers(rows):
    draw = np.random.default_rng(0)
    floats = {f"x{n}": draw.normal(size=rows).round(5) for n in range(6)}
    return pd.DataFrame(floats | {f"n{n}": draw.integers(10**5, size=rows) for n in range(2)})


def texts(rows):
    """Paragraphs of Python's help, with their commas, quotes and accents."""
    paragraphs = [" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")]
    chosen = random.Random(0).choices([p for p in paragraphs if p], k=rows)
    return pd.DataFrame({"id": range(rows), "text": chosen, "label": "some"})


def write_table(frame, path):
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_json(path, orient="records", lines=True, force_ascii=False)
    return path


def write_sound(minutes, path):
    second = np.float32(np.sin(np.arange(RATE) * 2 * np.pi * 441 / RATE) / 2)
    with av.open(path, "w") as container:
        stream = container.add_stream("flac", RATE, layout="stereo")
        for number in range(60 * minutes):
            frame = av.AudioFrame.from_ndarray(np.stack([second, second]), "fltp", "stereo")
            frame.sample_rate, frame.pts = RATE, number * RATE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def agree(ours, theirs):
    assert ours.equals(theirs)


def speed(path, cores):
    """pyarrow reads the file once. We read it twice, first for its types and its length."""
    os.sched_setaffinity(0, cores)
    pyarrow.set_cpu_count(len(cores))
    theirs = pyarrow.csv.read_csv if path.suffix == ".csv" else pyarrow.json.read_json
    rivals = {OURS: lambda: ferry.read.table(path).to_arrow(), "pyarrow": partial(theirs, path)}
    title = f"{path.name}, {path.stat().st_size / MB:.0f} MB, cores: {len(cores)}"
    report(title, race(rivals, agree=agree), {"pyarrow": 3})


def read(path):
    if path.suffix == ".flac":
        return ferry.read.audio(path)[0]
    data = (
        ferry.read.documents(path, chunk=1000) if path.suffix == ".md" else ferry.read.table(path)
    )
    return sum(len(batch) for batch in data)


def cost_of(path):
    for name in ("read._table", "_formats.documents", "_formats.sound"):  # No part of the cost.
        importlib.import_module(f"torchferry.{name}")
    start = time.process_time()
    peak = peak_growth(partial(read, path))
    return time.process_time() - start, peak / MB


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def growth(folder):
    def write_prose(rows, path):
        path.write_text("\n\n".join(texts(rows)["text"]), "utf-8")
        return path

    jobs = {
        "numbers.csv": (ROWS // 2, lambda rows, path: write_table(numbers(rows), path)),
        "texts.jsonl": (ROWS // 4, lambda rows, path: write_table(texts(rows), path)),
        "prose.md": (ROWS // 10, write_prose),
        "stereo.flac": (6, write_sound),
    }
    print("\n### Ten times the size\n\n| | CPU time | peak | ten times | peak | target |")
    print("|---|---|---|---|---|---|")
    for name, (size, write) in jobs.items():
        (seconds, peak), (more_seconds, more_peak) = (
            in_a_new_process(cost_of, write(size * factor, folder / name)) for factor in (1, 10)
        )
        goal = f"growth {verdict(max(more_seconds / seconds, more_peak / peak), 12)}"
        if name == "stereo.flac":
            goal += f", an hour's peak {verdict(more_peak, 400)}"
        times = f"{duration(seconds)} | {peak:.0f} MB | {duration(more_seconds)}"
        print(f"| {name} | {times} | {more_peak:.0f} MB | {goal} |", flush=True)


def main():
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for make in (numbers, texts):
            for suffix in ("csv", "jsonl"):
                path = write_table(make(ROWS), Path(folder, f"{make.__name__}.{suffix}"))
                in_a_new_process(speed, path, {min(os.sched_getaffinity(0))})
                in_a_new_process(speed, path, os.sched_getaffinity(0))
        growth(Path(folder))


if __name__ == "__main__":
    main()
