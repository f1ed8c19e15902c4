"""Peak memory of large results and long runs, and the speed of writing to disk. Linux only."""

import os
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from harness import OURS, race, report, same_arrays, verdict
from networks import mlp

import torchferry as ferry

MB = 2**20
WIDTH = 1024  # 4 KiB a row of the result.


def anonymous_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def peak_growth(work):
    """The most anonymous memory above the start, sampled each millisecond."""
    start = peak = anonymous_bytes()
    done = threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, anonymous_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    result = work()
    done.set()
    watcher.join()
    peak = max(peak, anonymous_bytes())
    del result
    return peak - start


def problem(megabytes):
    x = np.random.default_rng(0).random((megabytes * MB // (4 * WIDTH), 32), np.float32)
    return mlp(32, WIDTH).eval(), x


def peak_of(kind, megabytes):
    model, x = problem(megabytes)
    with tempfile.TemporaryDirectory(dir=".") as folder, torch.no_grad():
        work = {
            "columns": lambda: ferry.predict(model, x),
            "a stream of unknown length": lambda: ferry.predict(model, iter(np.split(x, 128))),
            "out=": lambda: ferry.predict(model, x, out=Path(folder, "y.npy")),
            "a hand loop with torch.cat": lambda: torch.cat(
                [model(part) for part in torch.from_numpy(x).split(2048)]
            ),
        }
        return peak_growth(work[kind])


def training_growth():
    """Memory at the last of 100,000 steps, less that at step 10,000."""
    model, marks = mlp(), {}

    class Mark:
        def on_batch_end(self, state):
            if state.steps_done in (10_000, 100_000):
                marks[state.steps_done] = anonymous_bytes()

    data = torch.randn(64_000, 32), torch.randint(10, (64_000,))
    options = {"optimizer": torch.optim.SGD(model.parameters(), lr=0.01), "callbacks": [Mark()]}
    ferry.fit(
        model, data, loss=torch.nn.CrossEntropyLoss(), steps=100_000, progress=False, **options
    )
    return marks[100_000] - marks[10_000]


def in_a_new_process(fn, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(fn, *arguments).result() / MB


def writing(folder):
    model, x = problem(4096)

    @torch.inference_mode()
    def by_hand():
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(x), WIDTH)}
        with (folder / "hand.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for part in torch.from_numpy(x).split(2048):
                file.write(model(part).numpy())
            file.flush()
            os.fsync(file.fileno())
        return np.load(folder / "hand.npy", mmap_mode="r")

    rivals = {
        OURS: lambda: ferry.predict(model, x, out=folder / "ours.npy", progress=False),
        "hand loop that writes and syncs": by_hand,
    }
    times = race(rivals, agree=lambda a, b: same_arrays(a[::101], b[::101]), rounds=3)
    report("Writing a 4 GB result", times, {"hand loop that writes and syncs": 1.25})


def main():
    print(
        "\n### Peak memory\n\n| result | from | peak above the start | target |\n|---|---|---|---|"
    )
    for kind, size, limit in [
        ("columns", 512, 512 * 1.15),
        ("columns", 5120, 5120 * 1.15),
        ("a stream of unknown length", 512, 512 * 1.15),
        ("a hand loop with torch.cat", 512, None),
        ("out=", 4096, 300),
    ]:
        peak = in_a_new_process(peak_of, kind, size)
        goal = verdict(peak, round(limit)) if limit else ""
        print(
            f"| {size} MB | {kind} | {peak:.0f} MB, {peak / size:.2f} of the result | {goal} |",
            flush=True,
        )
    print(f"\nfit grows by {in_a_new_process(training_growth):.1f} MB from step 10,000 to 100,000.")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        writing(Path(folder))


if __name__ == "__main__":
    main()
