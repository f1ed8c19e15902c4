"""A model that sleeps, from Parquet to a folder of parts, on 1 to 8 ranks. Linux only.

It stands for a model on a GPU, which leaves the host's cores free. The clock starts once every
rank has imported torch.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
from harness import verdict
from parquet_tables import FEATURES, write_rows

import torchferry as ferry
from torchferry import dist

GROUPS, GROUP_ROWS, SECONDS_A_ROW = 64, 2**14, 40e-6


def sleeping(x):
    time.sleep(len(x) * SECONDS_A_ROW)
    return x.sum(1)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def run_rank(folder):
    def job(name):
        table, out = ferry.read.table(folder / f"{name}.parquet"), f"{folder}/{name}-out/"
        options = {"batch_size": 4096, "distributed": True, "progress": False}
        ferry.predict_table(sleeping, table, inputs=FEATURES, out=out, resume=True, **options)

    job("warm-up")
    dist.barrier()
    before, start = bytes_read(), time.perf_counter()
    job("rows")
    figures = {"seconds": time.perf_counter() - start, "read": bytes_read() - before}
    (folder / f"rank-{dist.rank()}.json").write_text(json.dumps(figures))


def launch(folder, ranks):
    """The result, the seconds of the slowest rank, and the most bytes that one read."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", __file__, folder]
    subprocess.run(command, env=os.environ | settings, check=True)
    figures = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    table = pq.read_table(folder / "rows-out")
    for path in folder.glob("*-out*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return table, max(f["seconds"] for f in figures), max(f["read"] for f in figures)


def main():
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name)
        write_rows(folder / "warm-up.parquet", 64)
        write_rows(folder / "rows.parquet", GROUPS * GROUP_ROWS, group_rows=GROUP_ROWS)
        runs = {n: launch(folder, n) for n in random.Random(0).sample([1, 2, 4, 8], 4)}
    expected, alone, whole = runs.pop(1)
    print(
        f"\n### {len(expected):,} rows through a model that sleeps: one rank takes {alone:.1f} s\n"
    )
    print("| ranks | time | of linear | target | read / share | target |\n" + "|---" * 6 + "|")
    for ranks, (table, seconds, read) in sorted(runs.items()):
        assert table.equals(expected)
        linear, share = alone / ranks / seconds, read * ranks / whole
        speed = f"{seconds:.1f} s | {linear:.2f} | ≥ 0.9: {'met' if linear >= 0.9 else 'MISSED'}"
        print(f"| {ranks} | {speed} | {share:.2f} | {verdict(share, 1.2)} |")


if __name__ == "__main__":
    run_rank(Path(sys.argv[1])) if sys.argv[1:] else main()
